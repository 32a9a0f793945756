"""`python child.py FOLDER PATH` runs races.py with the launcher in FOLDER, and with pytest from the import path PATH.

A torch for this interpreter would take gigabytes, and the runtime uses so little of it that a stand-in does.
"""

import os
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace

ROOT = Path(__file__).parents[2]


class DType:
    itemsize = property(lambda self: 1)


class Tensor:
    """A contiguous matrix of bytes on device 0."""

    def __init__(self, address, rows, columns):
        self._address, self._shape = address, (rows, columns)

    shape = property(attrgetter("_shape"))
    dtype = property(lambda self: torch.uint8)
    device = property(lambda self: "cuda:0")
    requires_grad = is_meta = property(lambda self: False)

    def data_ptr(self):
        return self._address

    def stride(self):
        return self._shape[1], 1

    def get_device(self):
        return 0

    def storage_offset(self):
        return 0

    def is_neg(self):
        return False


def allocate(shape, strides, dtype):
    return Tensor(0x7E00_0000_0000, 1, *shape)


def module(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


if __name__ == "__main__":
    launcher, packages = sys.argv[1:]
    sys.path += [str(ROOT), *(folder for folder in packages.split(os.pathsep) if folder.endswith("-packages"))]
    torch = module(
        "torch",
        Tensor=Tensor,
        dtype=DType,
        uint8=DType(),
        nn=SimpleNamespace(Parameter=Tensor),
        cuda=SimpleNamespace(is_initialized=lambda: False, current_device=lambda: 0),
        _C=SimpleNamespace(_get_deterministic_algorithms=lambda: False),
    )
    module("torch._C._dynamo.guards", _empty_strided_cpu=allocate, _empty_strided_cuda=allocate)
    # The package's `__init__` registers operators with torch, so it is left out.
    module("deep_gemm", __path__=[launcher, str(ROOT / "deep_gemm")])

    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.exit(pytest.main(["--noconftest", "-p", "no:cacheprovider", str(Path(__file__).with_name("races.py"))]))
