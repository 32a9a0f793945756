"""The start of every child process of these tests: `python child.py PROGRAM` runs PROGRAM with the names below."""

import ctypes
import enum
import importlib.util
import os
import sys
import time
import types
from pathlib import Path

# The JIT needs no torch, but the package's `__init__` imports it, which takes seconds. So leave that one file out.
sys.modules["deep_gemm"] = importlib.util.module_from_spec(importlib.util.find_spec("deep_gemm"))

from deep_gemm import jit  # noqa: E402
from deep_gemm.jit import choice, layout, places, toolchain  # noqa: E402, F401

STATE = Path(os.environ["FAKE_NVCC_STATE"])
HEADER = str(Path(__file__).with_name("fill.cuh"))
FIELDS = {
    "count": layout.INT32,
    "out": layout.Struct.of(step=layout.INT32, values=layout.POINTER),
    "nothing": layout.Struct.of(),
    "order": layout.Enum(enum.IntEnum("Order", {"FORWARD": 0, "BACK_TO_FRONT": 1})),
    "scale": layout.FLOAT32,
    "total": layout.INT64,
}


def spec(value, name=None, headers=(HEADER,), **fields):
    params = layout.Struct.of(**FIELDS | fields)
    return jit.KernelSpec(name or f"fill_{value}", headers, "Fill", (("kValue", value),), params, threads=32)


def load(kernel):
    """Loads a kernel of the fake compiler, checks that it is the right one, and returns the compiler's version."""
    kernel = spec(kernel) if isinstance(kernel, int) else kernel
    version, _, source = jit.load(kernel).decode().partition("\n")
    assert source == kernel.source()
    return version


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def compiles_started():
    return len((STATE / "compiles").read_text().splitlines())


def hide_nvcc():
    places.nvcc_candidates = lambda: [("PATH", None)]


def pretend_nvrtc(*version):
    """It is found and chosen as a real one is, but compiles nothing."""
    places.nvrtc_candidates = lambda: [("NVIDIA's wheels", STATE / "libnvrtc.so")]
    toolchain._nvrtc = lambda path: toolchain.Toolchain("nvrtc", path, version)


def pretend_driver(major, minor):
    toolchain.driver_version = lambda: (major, minor)


def obey_file_permissions():
    """Root ignores them only by its capabilities, so give those up."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def command(*arguments):
    """Runs the command line with a catalog of a few tiny kernels, named for the shapes that they were asked for."""
    catalog = types.ModuleType("deep_gemm.configs.catalog")
    catalog.all_specs = lambda: [spec(value) for value in range(3)]
    catalog.dense_specs = lambda n, k, max_m: [spec(0), spec(1, f"dense_{n}_{k}_{max_m}")]
    catalog.FAMILIES = {name: [spec(2, name)] for name in ("casts", "fp8", "fp8_32x32", "experts", "logits")}
    sys.modules[catalog.__name__] = importlib.import_module("deep_gemm.configs").catalog = catalog
    sys.exit(importlib.import_module("deep_gemm.cli").main(arguments))


if __name__ == "__main__":
    if not os.environ.get("REAL_COMPILERS"):
        places.SYSTEM_TOOLKIT = STATE / "system"
        sys.prefix = str(STATE / "prefix")
        wheels = [folder for folder in places.wheel_folders() if STATE in folder.parents]
        places.wheel_folders = lambda: wheels
    exec(sys.argv[1])
