"""The two kinds of product in a training step: rows by their experts' weights, and the weights' gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import grouped
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import FP8, FP8_PER_ROW
from deep_gemm.configs.gemm import Gemm, KGroups, Operand, RowGroups
from deep_gemm.configs.launch import Arg
from deep_gemm.configs.params import BLOCK, GroupLayout, LayoutKind
from deep_gemm.configs.problem import Problem
from deep_gemm.nn.scales import shape_of
from deep_gemm.nn.training import routing
from deep_gemm.ops import expert_weights
from deep_gemm.ops.call import Call, M, most_rows, no_range
from deep_gemm.ops.gemm import planning
from deep_gemm.ops.operation import operation
from deep_gemm.reference import training as reference


def _result(a: Tensor, scale_a: Tensor, w: Tensor, scale_w: Tensor, format_w: str, *_: object) -> Tensor:
    return a.new_empty((a.shape[0], shape_of(w, scale_w, format_w)[1]), dtype=torch.bfloat16)


@operation("experts_product", fake=_result, uses_kernels=False)
def product(
    call: Call,
    a: Tensor,
    scale_a: Tensor,
    w: Tensor,
    scale_w: Tensor,
    format_w: str,
    bias: Tensor | None,
    ends: Tensor,
    parts: int,
    total_experts: int,
    zero_tail: bool,
    op: str,
) -> Tensor:
    """`a @ w[e].T + bias[e]` in BF16 on the rows of each expert e, with a GEMM for each of the `parts` of `w`.

    `total_experts` would fill all the rows. The rest hold anything, or zeros with `zero_tail`. The operator allocates
    its result because selective checkpointing keeps what a saved operator returns, and does not run it again.
    """
    d = _result(*call.args)
    for part in range(parts):
        own_w, own_scales, own_d = (part_of(x, part, parts) for x in (w, scale_w, d))
        own_bias = None if bias is None else part_of(bias, part, parts)
        _product_into(a, scale_a, own_w, own_scales, format_w, own_bias, ends, own_d, total_experts, op)
    if zero_tail:
        routing.zero_tail(d, ends)
    return d


def part_of(x: Tensor, part: int, parts: int) -> Tensor:
    """One of the equal parts of the second dimension."""
    size = x.shape[1] // parts
    return x if parts == 1 else x[:, part * size : (part + 1) * size]


@operation(
    "experts_product_into",
    writes=("d",),
    always_computes=True,
    ranges=lambda values: most_rows(values["m"]),
    rows={"a": -2, "scale_a": -2, "d": -2},
    any_strides={"scale_a": (-2, -1)},
)
def _product_into(
    call: Call,
    a: Tensor,
    scale_a: Tensor,
    w: Tensor,
    scale_w: Tensor,
    format_w: str,
    bias: Tensor | None,
    ends: Tensor,
    d: Tensor,
    total_experts: int,
    op: str,
) -> None:
    if not call.on_gpu:
        reference.product(a, scale_a, expert_weights.for_reference(call, "w"), bias, ends, d)
    elif bias is not None and bias.stride(1) != 1:
        call.again(bias=bias.contiguous())
    elif len(a):
        (b, copy), rows = expert_weights.for_kernels(call, "w"), most_rows(len(a))
        groups = RowGroups(GroupLayout(Arg("ends"), LayoutKind.ENDS, len(ends), M, 1))
        gemm = Gemm(Operand(FP8.a, call.view("a"), call.view("scale_a")), b, planning.linear_output(call), groups)
        tactic = planning.choose_m_grouped(gemm, rows, ceil_div(rows, total_experts), call.limits)
        call.run([*copy, *tactic.launches(gemm)])


@operation("experts_weight_gradient", writes=("d",), always_computes=True, ranges=no_range)
def weight_gradient(
    call: Call, a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor, ends: Tensor, d: Tensor, op: str
) -> None:
    """`d[e] = a @ b.T` over the blocks of each expert e, for operands that were cast by columns."""
    if not call.on_gpu:
        return reference.weight_gradient(a, scale_a, b, scale_b, ends, d)
    length = a.shape[1]
    groups = KGroups(GroupLayout(Arg("ends"), LayoutKind.ENDS, len(ends), length, 1), BLOCK, length // BLOCK)
    lhs, rhs = (Operand(FP8_PER_ROW.a, call.view(x), call.view(f"scale_{x}")) for x in "ab")
    gemm = Gemm(lhs, rhs, planning.linear_output(call), groups)
    problem = Problem.of(gemm, len(a), call.limits)
    call.run(planning.chosen(problem, grouped.choose_k_grouped(problem)).launches(gemm))
