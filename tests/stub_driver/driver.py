"""Builds and loads the stub driver, and reads its log."""

import ctypes
import functools
import json
import os
import shlex
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from deep_gemm.configs.launch import TensorMap
from deep_gemm.jit.spec import KernelSpec

SONAME = "libcuda.so.1"
GREEN_CONTEXT, GREEN_STREAM, GREEN_SMS = 3, 0x7000_0000_6EE0, 24


@dataclass(frozen=True)
class Launch:
    """What the driver was asked to run. `launch["a.b"]` decodes a parameter, giving a `TensorMap` for a descriptor."""

    spec: KernelSpec = field(repr=False)
    name: str
    device: int
    context: int
    stream: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    carveout: int  # Percent, or -1 for the default.
    cluster: int
    pdl: bool
    attribute_count: int
    block: bytes = field(repr=False)

    def __getitem__(self, path):
        offset, leaf = self.spec.params.leaves[path]
        if leaf.kind == "tensor_map":
            return _decode_tensor_map(self.block, offset)
        code = {"int32": "i", "int64": "q", "pointer": "Q", "float32": "f"}[leaf.kind]
        return struct.unpack_from(code, self.block, offset)[0]

    @property
    def values(self):
        return {path: self[path] for path in self.spec.params.leaves}


def _decode_tensor_map(block, offset):
    address, *numbers, rank, dtype, swizzle, l2_promotion = struct.unpack_from("10Q9I", block, offset)
    if rank == 0:
        return None
    sizes, strides, box = tuple(numbers[:5]), tuple(numbers[5:9]), tuple(numbers[9:])
    return TensorMap(
        {0: "uint8", 6: "float16", 7: "float32", 9: "bfloat16"}[dtype],
        address,
        sizes[:rank],
        strides[: rank - 1],
        box[:rank],
        (0, 32, 64, 128)[swizzle],
        (0, 64, 128, 256)[l2_promotion],
    )


class StubDriver:
    """The loaded stub. It has two devices; contexts 0 and 1 are their primary ones.

    Contexts 2 and 3 are on device 0. The last is a green context, which runs clusters of at most 2.
    """

    def __init__(self):
        self._library = _load()
        self._library.stub_take_events()
        self._events = []
        self._specs = []

    def image(self, spec, static_shared_bytes=0):
        """What the stub takes for the cubin of `spec`."""
        self._specs.append(spec)
        return f"stub {spec.name} {spec.params.size} {static_shared_bytes} {len(self._specs) - 1}".encode()

    @property
    def launches(self):
        return [self._launch(**event) for event in self._logged("launch")]

    @property
    def loads(self):
        """The name of each kernel that was loaded."""
        return [event["name"] for event in self._logged("load")]

    @property
    def encodings(self):
        """How many tensor maps were encoded."""
        return len(self._logged("encode"))

    @property
    def refusals(self):
        """The rule behind each error that the stub returned."""
        return [event["rule"] for event in self._logged("refusal")]

    def clear(self):
        self._library.stub_take_events()
        self._events.clear()

    @property
    def is_initialised(self):
        return bool(self._library.stub_is_initialised())

    @property
    def context(self):
        """This thread's current context, or None."""
        index = self._library.stub_get_context()
        return None if index < 0 else index

    @context.setter
    def context(self, index):
        self._library.stub_set_context(-1 if index is None else index)

    @contextmanager
    def capturing(self):
        """As in a graph capture in global mode, only threads in relaxed mode may load code."""
        self._library.stub_set_capturing(True)
        try:
            yield
        finally:
            self._library.stub_set_capturing(False)

    @contextmanager
    def unlogged(self):
        """For timing the host: a line of the log costs more than a call."""
        self._library.stub_set_logging(False)
        try:
            yield
        finally:
            self._library.stub_set_logging(True)

    def _logged(self, kind):
        self._events += map(json.loads, self._library.stub_take_events().splitlines())
        return [event for event in self._events if event["event"] == kind]

    def _launch(self, event, tag, grid, block, **rest):
        return Launch(spec=self._specs[tag], grid=tuple(grid), block=bytes.fromhex(block), **rest)


@functools.cache
def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL(SONAME), "stub_take_events")
    except OSError:
        return False


def _load():
    if has_real_driver():
        pytest.skip("a process has room for one libcuda.so.1, and this machine has the real one")
    return _build()


@functools.cache
def _build():
    # Once a library with this soname is loaded, the launcher's `dlopen` gets it, even after the file has gone.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, SONAME)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{SONAME}"]
        subprocess.run([*compiler, *flags, Path(__file__).with_name("libcuda.cpp"), "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.stub_take_events.restype = ctypes.c_char_p
    return library
