"""A whole layer of SwiGLU experts in four launches: dispatch, two ragged GEMMs, and combine."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import moe as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.ops import arguments
from deep_gemm.ops.arguments import Pair
from deep_gemm.ops.checks import MAX_SIZE, Checker
from deep_gemm.ops.library import operator
from deep_gemm.ops.m_grouped import m_grouped_fp8_gemm_nt_ragged
from deep_gemm.ops.quantize import Quantized
from deep_gemm.ops.swiglu import m_grouped_fp8_gemm_nt_ragged_swiglu
from deep_gemm.reference import moe as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, make_plan

_OP = "fp8_moe"
_DISPATCH = {torch.int32: kernels.dispatch_spec("int32"), torch.int64: kernels.dispatch_spec("int64")}
_COMBINE = {torch.float32: kernels.combine_spec("fp32"), torch.bfloat16: kernels.combine_spec("bf16")}

_plans: dict[tuple[int, torch.dtype], Plan] = settings.plan_cache()


def fp8_moe(
    x: Tensor, w_gate_up: Pair, w_down: Pair, topk_ids: Tensor, topk_weights: Tensor, *, first_expert: int = 0
) -> Tensor:
    """Sends each token of `x`, BF16 `[tokens, hidden]`, through its experts, and returns their weighted sum.

    `w_gate_up` is `[experts, 2 * inner, hidden]`, gate rows first, and `w_down` is `[experts, hidden, inner]`, each a
    pair of FP8 data and 128x128 scales. They belong to the experts from `first_expert` on: any other id in `topk_ids`
    `[tokens, top_k]`, such as -1, is skipped.
    """
    return (_moe.traced if torch.compiler.is_compiling() else _moe.eager)(
        arguments.tensor(_OP, "x", x),
        *arguments.unpack(_OP, "w_gate_up", w_gate_up),
        *arguments.unpack(_OP, "w_down", w_down),
        arguments.tensor(_OP, "topk_ids", topk_ids),
        arguments.tensor(_OP, "topk_weights", topk_weights),
        arguments.integer(_OP, "first_expert", first_expert),
    )


@operator(_OP, fake=lambda x, *_: x.new_empty(x.shape))
def _moe(
    x: Tensor,
    w_gate_up: Tensor,
    scale_gate_up: Tensor,
    w_down: Tensor,
    scale_down: Tensor,
    ids: Tensor,
    weights: Tensor,
    first_expert: int,
) -> Tensor:
    gate_up, down = (w_gate_up, scale_gate_up), (w_down, scale_down)
    _check(x, gate_up, down, ids, weights, first_expert)
    if not device.runs_kernels(_OP, x.device):
        return reference.moe(x, gate_up, down, ids, weights, first_expert)
    if ids.numel() == 0:
        return x.new_zeros(x.shape)

    experts, hidden, inner = w_down.shape
    inputs, rows, ends = _dispatch(x, ids.contiguous(), first_expert, experts)
    activations = _empty_operand(x, ids.numel(), inner)
    m_grouped_fp8_gemm_nt_ragged_swiglu(inputs, gate_up, activations, ends)
    del inputs  # Its memory can serve the outputs.
    outputs = x.new_empty((ids.numel(), hidden))
    m_grouped_fp8_gemm_nt_ragged(activations, down, outputs, ends)
    return _combine(outputs, rows, weights.contiguous())


def _dispatch(x: Tensor, ids: Tensor, first_expert: int, experts: int) -> tuple[Quantized, Tensor, Tensor]:
    """The tokens in FP8 and in the order of their experts; the row of each id, or -1; and each expert's end row."""
    if x.stride(1) != 1 or x.stride(0) % kernels.VECTOR or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    (tokens, top_k), hidden, index = ids.shape, x.shape[1], x.device.index or 0
    data, scales = _empty_operand(x, tokens * top_k, hidden)
    rows, ends = ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)
    # Every CTA reads all the ids, so there is at most one on each SM.
    tokens_per_cta = ceil_div(tokens, device.sm_budget(index))
    _plan(index, ids.dtype).launch(
        device.current_stream(index),
        *(ceil_div(tokens, tokens_per_cta), 1),
        *(ids.data_ptr(), first_expert, experts, tokens, top_k),
        *(x.data_ptr(), x.stride(0), data.data_ptr(), scales.data_ptr(), rows.data_ptr(), ends.data_ptr()),
        *(hidden, scales.stride(1), tokens_per_cta),
    )
    return (data, scales), rows, ends


def _combine(outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), hidden, index = rows.shape, outputs.shape[1], outputs.device.index or 0
    y, vectors = outputs.new_empty((tokens, hidden)), hidden // kernels.VECTOR
    _plan(index, weights.dtype).launch(
        device.current_stream(index),
        *(tokens, ceil_div(vectors, _COMBINE[weights.dtype].threads)),
        *(outputs.data_ptr(), rows.data_ptr(), weights.data_ptr(), y.data_ptr(), vectors, top_k),
    )
    return y


def _plan(index: int, dtype: torch.dtype) -> Plan:
    """The kernel that reads ids or weights of `dtype`. It takes two sizes of the grid, then its parameters in order."""
    if (plan := _plans.get((index, dtype))) is None:
        spec = (_DISPATCH | _COMBINE)[dtype]
        values = {path: Arg(position) for position, path in enumerate(spec.params.leaves, start=2)}
        plan = _plans[index, dtype] = make_plan(spec, index, values, grid=(Arg(0), Arg(1)))
    return plan


def _empty_operand(x: Tensor, rows: int, k: int) -> Quantized:
    """With scales in the layout that the GEMMs read fastest."""
    scales = x.new_empty_strided((rows, k // BLOCK), (1, align(rows, 4)), dtype=torch.float32)
    return x.new_empty((rows, k), dtype=torch.float8_e4m3fn), scales


def _check(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor, first_expert: int) -> None:
    check = Checker(_OP, x)
    check.tensor("`x`", x, (torch.bfloat16,), 2)
    check.operand("w_gate_up", *gate_up, 3)
    check.operand("w_down", *down, 3)
    check.tensor("`topk_ids`", ids, tuple(_DISPATCH), 2)
    check.tensor("`topk_weights`", weights, tuple(_COMBINE), 2)

    (tokens, hidden), (experts, gates_and_ups, _), top_k = x.shape, gate_up[0].shape, ids.shape[1]
    check.groups("w_gate_up", experts)
    if hidden == 0 or hidden % BLOCK:
        raise check.fail(f"`x` has {hidden} columns, but needs a positive multiple of {BLOCK}")
    if gates_and_ups == 0 or gates_and_ups % (2 * BLOCK):
        raise check.fail(
            f"`w_gate_up` has {gates_and_ups} rows an expert, but needs a positive multiple of {2 * BLOCK}"
        )
    check.shape("`w_gate_up`", gate_up[0], (experts, gates_and_ups, hidden), "the width of `x` needs")
    check.shape("`w_down`", down[0], (experts, hidden, gates_and_ups // 2), "`w_gate_up` needs")
    check.scales("w_gate_up", *gate_up, BLOCK, BLOCK)
    check.scales("w_down", *down, BLOCK, BLOCK)

    check.shape("`topk_ids`", ids, (tokens, top_k), "a row for each token of `x` needs")
    check.shape("`topk_weights`", weights, ids.shape, "must match `topk_ids`, which has")
    if top_k > kernels.MAX_TOP_K or tokens * top_k > MAX_SIZE:
        limits = f"{kernels.MAX_TOP_K} ids a token, and {MAX_SIZE} in all"
        raise check.fail(f"`topk_ids` has shape {tuple(ids.shape)}, but may have at most {limits}")
    if first_expert > MAX_SIZE:
        raise check.fail(f"`first_expert` is {first_expert}, but may be at most {MAX_SIZE}")
