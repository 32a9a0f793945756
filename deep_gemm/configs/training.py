"""The kernels between the products of a training step of experts: a mirror of `training/`."""

from __future__ import annotations

from deep_gemm.configs import quantize
from deep_gemm.configs.epilogues import ACTIVATION
from deep_gemm.configs.params import GROUP_LAYOUT, MATRIX, SCALES
from deep_gemm.configs.schedulers import CHOICES
from deep_gemm.configs.tiles import DESTINATION, SOURCE, TILE_SIZE, patches_across
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

_ROUTING = ("deep_gemm/training/routing.cuh",)
_TILING = Struct.of(blocks=POINTER, columns=INT32)
_ROWS = Struct.of(data=POINTER, scales=POINTER, width=INT32, scale_pitch=INT32)
_COLUMNS = Struct.of(data=POINTER, scales=POINTER, width=INT32, length=INT32)
_STRIDES = Struct.of(expert=INT64, part=INT64)


def _cast(
    name: str, header: str, template: str, params: Struct, element: str = "bf16", more: int = 0, **config: bool | str
) -> KernelSpec:
    """It has the threads of the plain cast of `element`, and `more` bytes of shared memory than that."""
    plain, headers = quantize.spec(element), (f"deep_gemm/training/{header}.cuh",)
    members, shared_bytes = tuple(config.items()), plain.shared_bytes + more
    return KernelSpec(name, headers, f"training::{template}", members, params, plain.threads, shared_bytes)


SORT = KernelSpec(
    name="experts_sort",
    headers=_ROUTING,
    template="training::Sort",
    config=(),
    params=Struct.of(choices=CHOICES, rows=POINTER, sources=POINTER, factors=POINTER, ends=POINTER),
    threads=1024,
    shared_bytes=4 * (2 * 1024 + 32),
)
DIVIDE = KernelSpec(
    name="experts_divide",
    headers=_ROUTING,
    template="training::Divide",
    config=(),
    params=Struct.of(layout=GROUP_LAYOUT, ends=POINTER, blocks=POINTER, count=INT32),
    threads=32,
)
ROUTING_GRADIENT = KernelSpec(
    name="experts_routing_gradient",
    headers=_ROUTING,
    template="training::RoutingGradient",
    config=(),
    params=Struct.of(dots=POINTER, rows=POINTER, result=MATRIX, pairs=INT32, parts=INT32),
    threads=256,
)
ZERO_TAIL = KernelSpec(
    name="experts_zero_tail",
    headers=_ROUTING,
    template="training::ZeroTail",
    config=(),
    params=Struct.of(ends=POINTER, data=POINTER, groups=INT32, rows=INT32, vectors=INT32),
    threads=1024,
)
GATHER = _cast(
    "experts_gather",
    "gather",
    "Gather",
    Struct.of(
        tiling=_TILING,
        x=POINTER,
        row_bytes=INT64,
        sources=POINTER,
        factors=POINTER,
        rows=_ROWS,
        columns=_COLUMNS,
    ),
)

# By whether the activation has a gate.
_FORWARD = Struct.of(tiling=_TILING, pre=POINTER, activation=ACTIVATION, rows=_ROWS)
_BACKWARD = Struct.of(
    tiling=_TILING,
    **dict.fromkeys(("pre", "grad", "factors", "dots"), POINTER),
    activation=ACTIVATION,
    rows=_ROWS,
    columns=_COLUMNS,
    activated=_COLUMNS,
)
_BACKWARD_BYTES = 2 * TILE_SIZE**2 + 4 * patches_across(2) * (TILE_SIZE + 1)  # A BF16 tile, and the dot products.
ACTIVATE, ACTIVATE_BACKWARD = (
    {
        gated: _cast(name + "_gated" * gated, "activation", template, params, more=more, kGated=gated)
        for gated in (False, True)
    }
    for name, template, params, more in (
        ("experts_activate", "Activate", _FORWARD, 0),
        ("experts_activate_backward", "ActivateBackward", _BACKWARD, _BACKWARD_BYTES),
    )
)

_WEIGHTS = Struct.of(
    source=SOURCE,
    data=DESTINATION,
    scales=POINTER,
    **dict.fromkeys(("source_strides", "data_strides", "scale_strides"), _STRIDES),
    row_scales=SCALES,
    block_scales=SCALES,
    **dict.fromkeys(("scale_down", "scale_across", "transposes", "pads"), INT32),
)
# By the dtype of the data.
CAST_WEIGHTS = {
    dtype: _cast(f"experts_cast_{name}_weights", "weights", "CastWeights", _WEIGHTS, element, Format=format)
    for dtype, name, element, format in (
        ("bfloat16", "bf16", "bf16", "training::Floats<quantize::Bf16Words>"),
        ("float16", "fp16", "fp16", "training::Floats<quantize::Fp16Words>"),
        ("float32", "fp32", "fp32", "training::Floats<quantize::Fp32Words>"),
        ("float8_e4m3fn", "fp8", "bf16", "training::Frozen<training::E4m3Bytes>"),
        ("uint8", "mxfp4", "bf16", "training::Frozen<training::Mxfp4Units>"),
    )
}


def all_specs() -> list[KernelSpec]:
    routing = SORT, DIVIDE, ROUTING_GRADIENT, ZERO_TAIL
    return [*routing, GATHER, *ACTIVATE.values(), *ACTIVATE_BACKWARD.values(), *CAST_WEIGHTS.values()]
