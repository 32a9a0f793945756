"""Plans: launches that Python decides once and C++ repeats with new addresses and sizes."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any, TypeVar

from deep_gemm import _C, jit
from deep_gemm._C import Plan
from deep_gemm.configs.launch import Arg, Launch, Scratch, Size, Step, TensorMap, Values
from deep_gemm.errors import InputError
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.runtime import memory

T = TypeVar("T")

MAX_PLANS = 8192

cache: dict[Hashable, Any] = {}  # The plans of all operations. Keys hold every setting, so none goes stale.
_kernels: dict[KernelSpec, _C.Kernel] = {}

# For each kind of scalar: how to pack a constant, and how to have it filled in at launch.
_SCALARS = {
    "int32": (struct.Struct("i"), _C.Parameters.add_int32),
    "int64": (struct.Struct("q"), _C.Parameters.add_int64),
    "pointer": (struct.Struct("Q"), _C.Parameters.add_int64),
    "float32": (struct.Struct("f"), _C.Parameters.add_float32),
}


def make_plan(steps: Iterable[Step], device: int, pdl: bool) -> Plan:
    """Loads the kernels, compiling them if need be, and fixes everything about their launches that is not an `Arg`."""
    steps = list(steps)
    scratch = {step.name: step.bytes for step in steps if isinstance(step, Scratch)}
    slots = _Slots(scratch)
    launches = [_native(step, device, pdl, slots) for step in steps if isinstance(step, Launch)]
    sizes = [slots.resolve(size) for size in scratch.values()]
    return Plan(launches, [*slots.indices][len(sizes) :], sizes, partial(memory.scratch, device))


def remember(key: Hashable, plan: T) -> T:
    """Caches a plan. Shapes may change without end, and plans are cheap to make again, so a full cache starts anew."""
    if len(cache) >= MAX_PLANS:
        cache.clear()
    cache[key] = plan
    return plan


class _Slots:
    """Numbers the names of a plan's arguments, in the order in which it meets them."""

    def __init__(self, first: Iterable[str]) -> None:
        self.indices = {name: index for index, name in enumerate(first)}

    def resolve(self, size: Size) -> Any:
        if isinstance(size, Arg):
            return self.indices.setdefault(size.name, len(self.indices)), *size[1:]
        return size


def _native(launch: Launch, device: int, pdl: bool, slots: _Slots) -> _C.Launch:
    spec, values, grid, shared_bytes, cluster = launch
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"{spec.name}: the grid has {len(grid)} dimensions, but needs 1 to 3")
    parameters, sizes = _parameters(spec, values, slots), [*map(slots.resolve, grid), 1, 1][:3]
    shared_bytes = spec.shared_bytes if shared_bytes is None else shared_bytes
    return _C.Launch(_kernel(spec), device, parameters, sizes, spec.threads, shared_bytes, cluster, pdl)


def _kernel(spec: KernelSpec) -> _C.Kernel:
    # A `Kernel` reaches the driver only through a plan, so the loser of a race between threads costs nothing.
    return _kernels.get(spec) or _kernels.setdefault(spec, _C.Kernel(jit.load(spec), spec.name))


def _parameters(spec: KernelSpec, values: Values, slots: _Slots) -> _C.Parameters:
    leaves = spec.params.leaves
    constants = bytearray(spec.params.size)
    for path, value in values.items():
        if path not in leaves:
            raise ValueError(f"{spec.name} has no parameter `{path}`; it has {', '.join(leaves)}")
        offset, field = leaves[path]
        if (field.kind == "tensor_map") != isinstance(value, TensorMap):
            raise TypeError(f"{spec.name}: `{path}` is of kind {field.kind}, but was given {value!r}")
        if not isinstance(value, tuple):
            try:
                _SCALARS[field.kind][0].pack_into(constants, offset, value)
            except (struct.error, OverflowError):
                raise InputError(f"{spec.name}: `{path}` is {value!r}, which does not fit in {field.kind}") from None

    parameters = _C.Parameters(bytes(constants))
    for path, value in values.items():
        offset, field = leaves[path]
        if isinstance(value, TensorMap):
            sizes, strides = [*map(slots.resolve, value.sizes)], [*map(slots.resolve, value.strides)]
            address, (box, swizzle, l2_promotion) = slots.resolve(value.address), value[4:]
            parameters.add_tensor_map(path, offset, value.dtype, address, sizes, strides, box, swizzle, l2_promotion)
        elif isinstance(value, Arg):
            _SCALARS[field.kind][1](parameters, path, offset, slots.resolve(value))
    return parameters
