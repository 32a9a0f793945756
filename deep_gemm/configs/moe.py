"""The kernels before and after an expert layer's two GEMMs."""

from __future__ import annotations

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.gemm import fixed
from deep_gemm.configs.launch import Arg, Launch, Values, View, count_blocks, under
from deep_gemm.configs.params import GroupLayout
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


def dispatch(
    x: View,
    ids: View,
    first_expert: int,
    data: View,
    scales: View,
    rows: Arg,
    ends: GroupLayout,
    most_tokens: int,
    sms: int,
) -> Launch:
    """Casts the tokens to FP8 in the order of their experts. Writes each id's row, or -1, and each expert's end."""
    tokens, top_k = ids.shape
    tokens_per_cta = ceil_div(most_tokens, sms)  # Every CTA reads all the ids, so there is at most one on each SM.
    choices: Values = {
        "ids": ids.address,
        "first_expert": first_expert,
        "experts": ends.groups,
        "tokens": tokens,
        "top_k": top_k,
    }
    values: Values = {
        **under("choices", choices),
        "x": x.address,
        "x_stride": x.strides[0],
        "data": data.address,
        "scales": scales.address,
        "rows": rows,
        "ends": ends.values,
        "hidden": x.shape[1],
        "scale_stride": scales.strides[1],
        "tokens_per_cta": tokens_per_cta,
    }
    return Launch(dispatch_spec(ids.dtype), values, (count_blocks(tokens, tokens_per_cta),))


def combine(outputs: View, rows: Arg, weights: View, y: View) -> Launch:
    """Adds up each token's rows of `outputs`, each times its weight."""
    spec, vectors = combine_spec("fp32" if weights.dtype == "float32" else "bf16"), fixed(y.shape[1]) // VECTOR
    tensors = {"outputs": outputs.address, "rows": rows, "weights": weights.address, "y": y.address}
    values: Values = {**tensors, "vectors": vectors, "top_k": weights.shape[1]}
    return Launch(spec, values, (y.shape[0], ceil_div(vectors, spec.threads)))


def all_specs() -> list[KernelSpec]:
    return [*map(dispatch_spec, ("int32", "int64")), *map(combine_spec, ("fp32", "bf16"))]
