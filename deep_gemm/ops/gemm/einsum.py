"""The contractions of multi-head latent attention: GEMMs batched over heads, and one that leaves gaps in heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs import tactic
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.dense import BATCH_SUM
from deep_gemm.configs.formats import BF16
from deep_gemm.configs.gemm import Gemm, HeadGaps, LinearOutput, Operand
from deep_gemm.configs.launch import Arg, Step
from deep_gemm.configs.problem import Problem
from deep_gemm.errors import InputError
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, range_of_m, view_of
from deep_gemm.ops.gemm import dense, operands, planning
from deep_gemm.ops.gemm.operands import Epilogue, Pair, Recipe, alpha_of, bf16, blocks_of, fp8
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import aligned_copy, fits_tma

# The order of each tensor's axes in a batch of `d = a @ b.mT`.
_PER_HEAD = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}
_OVER_BATCH = "bmk,bnk->mn"
_HEAD_FORMS = tuple(_PER_HEAD)
EXPRESSIONS = *_HEAD_FORMS, _OVER_BATCH


def bf16_einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, epilogue: Epilogue) -> None:
    """`einsum` on our kernels."""
    if expr == _OVER_BATCH:
        return _sum_over_batch(a, b, d, c, alpha_of("einsum", None, epilogue))
    if expr not in _HEAD_FORMS:
        raise unknown_expression("einsum", expr, EXPRESSIONS)
    _per_head("einsum", expr, bf16(a), bf16(b), d, c, (), epilogue)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    use_128x4_sfd_layout: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """The three per-head forms of `einsum` for FP8 operands. Scales have their data's axes, in the same order."""
    op = "fp8_einsum"
    if isinstance(d, (tuple, list)):
        raise NotImplementedError(f"{op}: `d` is a pair, but an FP8 output with packed UE8M0 scales needs Blackwell")
    if expr not in _HEAD_FORMS:
        raise unknown_expression(op, expr, _HEAD_FORMS)
    _per_head(op, expr, fp8(op, "a", a), fp8(op, "b", b), d, c, blocks_of(op, recipe), epilogue)


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` into heads of `left + mid + right` columns, whose `mid` columns stay untouched."""
    op = "fp8_gemm_nt_skip_head_mid"
    splits = arguments.integers(op, "head_splits", head_splits, 3)
    _skip_head_mid(*fp8(op, "a", a), *fp8(op, "b", b), d, splits, blocks_of(op, recipe), op)


def unknown_expression(op: str, expr: str, known: Sequence[str]) -> InputError:
    return InputError(f"{op}: `expr` is {expr!r}, but must be {' or '.join(map(repr, known))}")


def _per_head(
    op: str,
    expr: str,
    a: operands.Operand,
    b: operands.Operand,
    d: Tensor,
    c: Tensor | None,
    blocks: tuple[int, ...],
    epilogue: Epilogue,
) -> None:
    def arranged(x: Any, axes: tuple[int, ...]) -> Any:
        return x.permute(axes) if isinstance(x, Tensor) and x.dim() == 3 else x  # The checks refuse any other.

    of_a, of_b, of_d = _PER_HEAD[expr]
    lhs, rhs = (arranged(a[0], of_a), arranged(a[1], of_a), a[2]), (arranged(b[0], of_b), arranged(b[1], of_b), b[2])
    label = f"{op} ({expr}, with the axes of each tensor in the order head, row, column)"
    dense.gemm(*lhs, *rhs, arranged(d, of_d), arranged(c, of_d), None, alpha_of(op, None, epilogue), blocks, 3, label)


@operation("sum_over_batch", label=f"einsum ({_OVER_BATCH})", writes=("d",))
def _sum_over_batch(call: Call, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, alpha: float) -> None:
    """Folds runs of the batch into K, multiplies the runs side by side, and adds up their FP32 products in order."""
    check = call.check
    check.tensor("a", a, (torch.bfloat16,), 3)
    check.tensor("b", b, (torch.bfloat16,), 3)
    (batch, m, k), n = a.shape, b.shape[1]
    check.shape("b", b, (batch, n, k), "the matrices and the K of `a` need")
    check.output(d, (m, n), c)
    tiles = ceil_div(m, BATCH_SUM.rows) * ceil_div(n, BATCH_SUM.columns)
    per_run = max(ceil_div(batch, ceil_div(128, max(tiles, 1))), 1)
    runs, pitch = ceil_div(batch, per_run), align(k, 8)

    def folded(x: Tensor) -> Tensor:
        padding = 0, pitch - k, 0, 0, 0, runs * per_run - batch
        x = torch.nn.functional.pad(x, padding) if any(padding) else x
        x = x.reshape(runs, per_run, *x.shape[1:]).transpose(1, 2).flatten(2)
        return x if fits_tma(x) else aligned_copy(x)

    def steps() -> list[Step]:
        output = LinearOutput(view_of("d", products), planning.store_for(products, None), alpha=Arg("alpha"))
        gemm = Gemm(Operand(BF16.a, view_of("a", a)), Operand(BF16.b, view_of("b", b)), output)
        problem = Problem.of(gemm, m, call.limits)
        return planning.chosen(problem, tactic.persistent(problem, BATCH_SUM)).launches(gemm)

    a, b, products = folded(a), folded(b), a.new_empty(runs, m, n, dtype=torch.float32)
    if call.on_gpu and a.numel() and b.numel():
        key = a.shape, a.stride(), n, b.stride()
        call.run_by_key(key, steps, a=a.data_ptr(), b=b.data_ptr(), d=products.data_ptr())
    else:
        dense.gemm(*bf16(a), *bf16(b), products, None, None, alpha, (), 3, call.op)
    if not call.compile_only:
        total = products.sum(0)
        d.copy_(total if c is None else total.add_(c))


@operation(
    "gemm_skip_head_mid",
    writes=("d",),
    ranges=range_of_m,
    rows={"a": -2, "scale_a": -2, "d": -2},
    any_strides={"scale_a": (-2, -1)},
)
def _skip_head_mid(
    call: Call,
    a: Tensor,
    scale_a: Tensor,
    format_a: str,
    b: Tensor,
    scale_b: Tensor,
    format_b: str,
    d: Tensor,
    splits: Sequence[int],
    blocks: Sequence[int],
    op: str,
) -> None:
    formats, (left, mid, right) = operands.check_operands(call, 2, 2, *dense.RECIPES), splits
    if min(splits) < 0 or left + right == 0 or len(b) % (left + right):
        raise call.check.fail(
            f"`head_splits` is {tuple(splits)}, but none may be negative and left + right must divide N = {len(b)}"
        )
    heads = len(b) // (left + right)
    call.check.output(d, (len(a), len(b) + heads * mid))
    straddles_gaps = left % 64 or right % 64 or mid % 8 or left == 0  # As a stored box would.
    if call.on_gpu and d.numel() and not straddles_gaps:
        output = planning.linear_output(call, head_gaps=HeadGaps(left + right, right, mid))
        return planning.run_dense(call, formats, output)

    product = d.new_empty(len(a), heads, left + right)
    dense.gemm(a, scale_a, format_a, b, scale_b, format_b, product.flatten(1), None, None, 1.0, blocks, 2, op)
    if not call.compile_only:
        target = d.unflatten(1, (heads, left + mid + right))
        target[..., :left], target[..., left + mid :] = product[..., :left], product[..., left:]
