"""A whole layer of SwiGLU experts in four launches: dispatch, two ragged GEMMs, and combine."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import experts
from deep_gemm.configs.experts.layer import Layer
from deep_gemm.configs.experts.sorted_pairs import MAX_TOP_K
from deep_gemm.configs.formats import FP8
from deep_gemm.configs.gemm import Activation, Choices
from deep_gemm.configs.launch import Step
from deep_gemm.configs.params import BLOCK
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, most_rows
from deep_gemm.ops.checks import MAX_SIZE, TMA_ALIGNMENT, Checker
from deep_gemm.ops.gemm import operands, planning
from deep_gemm.ops.gemm.operands import Pair, weights
from deep_gemm.ops.operation import operation
from deep_gemm.reference import moe as reference

_OP = "fp8_moe"


def fp8_moe(
    x: Tensor, w_gate_up: Pair, w_down: Pair, topk_ids: Tensor, topk_weights: Tensor, *, first_expert: int = 0
) -> Tensor:
    """Sends each token of `x`, BF16 `[tokens, hidden]`, through its experts, and returns their weighted sum.

    `w_gate_up` is `[experts, 2 * inner, hidden]`, gate rows first, and `w_down` is `[experts, hidden, inner]`, each a
    pair of FP8 data and 128x128 scales. They belong to the experts from `first_expert` on: any other id in `topk_ids`
    `[tokens, top_k]`, such as -1, is skipped.
    """
    Checker(_OP).strided("x", x)
    y = x.new_empty(x.shape)
    both = *weights(_OP, "w_gate_up", w_gate_up), *weights(_OP, "w_down", w_down)
    _moe(x, *both, topk_ids, topk_weights, y, arguments.integer(_OP, "first_expert", first_expert))
    return y


@operation(
    _OP,
    label=_OP,
    writes=("y",),
    always_computes=True,
    ranges=lambda values: most_rows(values["m"]),
    rows={"x": -2, "topk_ids": -2, "topk_weights": -2, "y": -2},
)
def _moe(
    call: Call,
    x: Tensor,
    w_gate_up: Tensor,
    scale_w_gate_up: Tensor,
    format_w_gate_up: str,
    w_down: Tensor,
    scale_w_down: Tensor,
    format_w_down: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    y: Tensor,
    first_expert: int,
) -> None:
    _check(call, x, w_gate_up, topk_ids, topk_weights, first_expert)
    if not call.on_gpu:
        gate_up, down = (w_gate_up, scale_w_gate_up), (w_down, scale_w_down)
        y.copy_(reference.moe(x, gate_up, down, topk_ids, topk_weights, first_expert))
    elif topk_ids.numel() == 0:
        y.zero_()
    elif x.stride(1) != 1 or x.stride(0) % 8 or x.data_ptr() % TMA_ALIGNMENT:
        call.again(x=x.new_empty(x.shape).copy_(x))
    elif not (topk_ids.is_contiguous() and topk_weights.is_contiguous()):
        call.again(topk_ids=topk_ids.contiguous(), topk_weights=topk_weights.contiguous())
    else:
        call.run(_steps(call, most_rows(len(x))))


def _steps(call: Call, most_tokens: int) -> list[Step]:
    (gate_up, copy_gate_up), (down, copy_down) = (planning.operand(call, x, FP8.b) for x in ("w_gate_up", "w_down"))
    count = len(call["w_down"])
    choices = Choices(call.view("topk_ids"), call.view("topk_weights"), count, call["first_expert"])
    layer = Layer(
        call.view("x"), call.view("y"), gate_up, down, choices, Activation(), None, None, False, most_tokens, count
    )
    return [*copy_gate_up, *copy_down, *experts.steps(layer, call.limits)]


def _check(call: Call, x: Tensor, gate_up: Tensor, ids: Tensor, factors: Tensor, first_expert: int) -> None:
    check = call.check
    check.tensor("x", x, (torch.bfloat16,), 2)
    operands.check_operand(call, "w_gate_up", 3)
    operands.check_operand(call, "w_down", 3)
    check.tensor("topk_ids", ids, (torch.int32, torch.int64), 2)
    check.tensor("topk_weights", factors, (torch.float32, torch.bfloat16), 2)

    (tokens, hidden), (count, gates_and_ups, _), top_k = x.shape, gate_up.shape, ids.shape[1]
    check.groups("w_gate_up", count)
    if hidden == 0 or hidden % BLOCK:
        raise check.fail(f"`x` has {hidden} columns, but needs a positive multiple of {BLOCK}")
    if gates_and_ups == 0 or gates_and_ups % (2 * BLOCK):
        raise check.fail(
            f"`w_gate_up` has {gates_and_ups} rows an expert, but needs a positive multiple of {2 * BLOCK}"
        )
    check.shape("w_gate_up", gate_up, (count, gates_and_ups, hidden), "the width of `x` needs")
    check.shape("w_down", call["w_down"], (count, hidden, gates_and_ups // 2), "`w_gate_up` needs")
    operands.check_scales(call, "w_gate_up", BLOCK, BLOCK)
    operands.check_scales(call, "w_down", BLOCK, BLOCK)

    check.exactly("y", call["y"], x.dtype, x.shape, "must match `x`, which has")
    check.contiguous("y", call["y"])
    check.shape("topk_ids", ids, (tokens, top_k), "a row for each token of `x` needs")
    check.shape("topk_weights", factors, ids.shape, "must match `topk_ids`, which has")
    if top_k > MAX_TOP_K or most_rows(tokens) * top_k > MAX_SIZE:
        limits = f"{MAX_TOP_K} ids a token, and about {MAX_SIZE} in all"
        raise check.fail(f"`topk_ids` has shape {tuple(ids.shape)}, but may have at most {limits}")
    if first_expert > MAX_SIZE:
        raise check.fail(f"`first_expert` is {first_expert}, but may be at most {MAX_SIZE}")
