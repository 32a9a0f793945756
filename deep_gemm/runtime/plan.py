"""Plans: launches that Python decides once and C++ repeats with new addresses and sizes."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from deep_gemm import _C, jit
from deep_gemm._C import Plan
from deep_gemm.configs.launch import Arg, TensorMap
from deep_gemm.errors import InputError
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.runtime import settings

__all__ = ["Arg", "Plan", "TensorMap", "make_plan"]


_kernels: dict[KernelSpec, _C.Kernel] = {}

# For each kind of scalar: how to pack a constant, and how to have it filled in at launch.
_SCALARS = {
    "int32": (struct.Struct("i"), _C.Parameters.add_int32),
    "int64": (struct.Struct("q"), _C.Parameters.add_int64),
    "pointer": (struct.Struct("Q"), _C.Parameters.add_int64),
    "float32": (struct.Struct("f"), _C.Parameters.add_float32),
}


def make_plan(
    spec: KernelSpec,
    device: int,
    values: Mapping[str, int | float | Arg | TensorMap],
    *,
    grid: tuple[int | Arg, ...],
    shared_bytes: int | None = None,
    cluster: int = 1,
    pdl: bool | None = None,
) -> Plan:
    """Loads the kernel, compiling it if need be, and fixes everything about its launch that is not an `Arg`.

    `values` is keyed by the dotted paths of `spec.params`; fields left out are zero. `grid` counts blocks, and clusters
    lie along its first dimension. `shared_bytes` defaults to the spec's, and `pdl` to the current setting.
    """
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"{spec.name}: the grid has {len(grid)} dimensions, but needs 1 to 3")
    parameters = _parameters(spec, values)
    return Plan(
        _kernel(spec),
        device,
        parameters,
        (*grid, 1, 1)[:3],
        spec.threads,
        spec.shared_bytes if shared_bytes is None else shared_bytes,
        cluster,
        settings.get_pdl() if pdl is None else pdl,
    )


def _kernel(spec: KernelSpec) -> _C.Kernel:
    # A `Kernel` reaches the driver only through a plan, so the loser of a race between threads costs nothing.
    return _kernels.get(spec) or _kernels.setdefault(spec, _C.Kernel(jit.load(spec), spec.name))


def _parameters(spec: KernelSpec, values: Mapping[str, int | float | Arg | TensorMap]) -> _C.Parameters:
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
            parameters.add_tensor_map(path, offset, *value)
        elif isinstance(value, tuple):
            _SCALARS[field.kind][1](parameters, path, offset, value)
    return parameters
