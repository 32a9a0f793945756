"""The kernels before and after an expert layer's two GEMMs."""

from __future__ import annotations

from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

MAX_TOP_K = 1024  # The dispatch gives a thread to each slot of a token, as it does to each expert.
VECTOR = 8  # The BF16 values that a thread loads at once.

_DISPATCH_THREADS = 1024
_DISPATCH_PARAMS = Struct.of(
    choices=Struct.of(ids=POINTER, first_expert=INT64, experts=INT32, tokens=INT32, top_k=INT32),
    x=POINTER,
    x_stride=INT64,
    data=POINTER,
    scales=POINTER,
    rows=POINTER,
    ends=POINTER,
    hidden=INT32,
    scale_stride=INT32,
    tokens_per_cta=INT32,
)


def dispatch_spec(id_type: str) -> KernelSpec:
    """`id_type` is "int32" or "int64"."""
    return KernelSpec(
        name=f"moe_dispatch_{id_type}",
        headers=("deep_gemm/moe/dispatch.cuh",),
        template="moe::Dispatch",
        config=(("Id", f"{id_type}_t"),),
        params=_DISPATCH_PARAMS,
        threads=_DISPATCH_THREADS,
        shared_bytes=4 * (3 * _DISPATCH_THREADS + _DISPATCH_THREADS // 32),
    )


def combine_spec(weight_type: str) -> KernelSpec:
    """`weight_type` is "fp32" or "bf16"."""
    return KernelSpec(
        name=f"moe_combine_{weight_type}",
        headers=("deep_gemm/moe/combine.cuh",),
        template="moe::Combine",
        config=(("WeightWords", f"quantize::{weight_type.capitalize()}Words"),),
        params=Struct.of(outputs=POINTER, rows=POINTER, weights=POINTER, y=POINTER, vectors=INT32, top_k=INT32),
        threads=128,
    )


def all_specs() -> list[KernelSpec]:
    return [*map(dispatch_spec, ("int32", "int64")), *map(combine_spec, ("fp32", "bf16"))]
