"""The contractions of multi-head latent attention: GEMMs batched over heads, and one that leaves gaps in heads."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs import dense, tactic
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.gemm import HeadGaps
from deep_gemm.configs.problem import Problem
from deep_gemm.errors import InputError
from deep_gemm.ops import arguments, cublaslt, gemm_plan
from deep_gemm.ops.arguments import Epilogue, Operand, Pair, Recipe, plain
from deep_gemm.ops.checks import Checker
from deep_gemm.ops.dense import call as dense_call
from deep_gemm.ops.gemm import Gemm
from deep_gemm.ops.library import operator
from deep_gemm.reference import dense as reference
from deep_gemm.runtime import settings
from deep_gemm.runtime.positional import Plan

# The order of each tensor's axes in a batch of `d = a @ b.mT`.
_PER_HEAD = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}
_OVER_BATCH = "bmk,bnk->mn"


def einsum(
    expr: str,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """`d = c + torch.einsum(expr, a, b)` for BF16 operands, where `expr` is exactly one of `bhr,hdr->bhd`,
    `bhd,hdr->bhr`, `bhd,bhr->hdr` and `bmk,bnk->mn`."""
    if use_cublaslt and epilogue is None:
        return cublaslt.cublaslt_einsum(expr, a, b, d, c)
    _call("einsum", expr, plain("einsum", "a", a), plain("einsum", "b", b), d, c, (), epilogue)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
    use_128x4_sfd_layout: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """The three per-head forms of `einsum` for FP8 operands. Scales have their data's axes, in the same order."""
    op = "fp8_einsum"
    if isinstance(d, (tuple, list)):
        raise NotImplementedError(f"{op}: `d` is a pair, but an FP8 output with packed UE8M0 scales needs Blackwell")
    blocks = arguments.blocks_of(op, recipe, None, None)
    _call(op, expr, arguments.unpack(op, "a", a), arguments.unpack(op, "b", b), d, c, blocks, epilogue)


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
    (_skip_head_mid.traced if torch.compiler.is_compiling() else _skip_head_mid.eager)(
        *arguments.unpack(op, "a", a),
        *arguments.unpack(op, "b", b),
        arguments.tensor(op, "d", d),
        arguments.integers(op, "head_splits", head_splits, 3),
        arguments.blocks_of(op, recipe, None, None),
    )


def _call(
    op: str, expr: str, a: Operand, b: Operand, d: Tensor, c: Tensor | None, blocks: Sequence[int], epilogue: Epilogue
) -> None:
    known = [*_PER_HEAD] if blocks else [*_PER_HEAD, _OVER_BATCH]
    if expr not in known:
        raise InputError(f"{op}: `expr` is {expr!r}, but must be {' or '.join(map(repr, known))}")
    (_einsum.traced if torch.compiler.is_compiling() else _einsum.eager)(
        *a,
        *b,
        arguments.tensor(op, "d", d),
        arguments.optional_tensor(op, "c", c),
        arguments.alpha_of(op, None, epilogue),
        blocks,
        expr,
    )


@operator("einsum", mutates=("d",))
def _einsum(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    c: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
    expr: str,
) -> None:
    if expr == _OVER_BATCH:
        return _sum_over_batch(a, b, d, c, alpha)
    op, (of_a, of_b, of_d) = "fp8_einsum" if blocks else "einsum", _PER_HEAD[expr]

    def arranged(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.permute(axes) if x.dim() == 3 else x  # The checks refuse any other.

    scale_a, scale_b, c = (
        x if x is None else arranged(x, axes) for x, axes in ((scale_a, of_a), (scale_b, of_b), (c, of_d))
    )
    gemm = Gemm(arranged(a, of_a), scale_a, arranged(b, of_b), scale_b, arranged(d, of_d), c)

    def check() -> None:
        checker = Checker(f"{op} ({expr}, with the axes of each tensor in the order head, row, column)", a)
        checker.operands(gemm, blocks, 3, 3)
        checker.same_batches(gemm, "heads")
        checker.output(gemm.d, (*gemm.a.shape[:2], gemm.b.shape[1]), gemm.c)

    gemm_plan.run(
        op,
        gemm,
        (*blocks,),
        check=check,
        reference=lambda: _each_batch(gemm, alpha, blocks),
        plan=lambda ready: gemm_plan.plan_dense(ready, blocks),
        alpha=alpha,
    )


def _sum_over_batch(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, alpha: float) -> None:
    """Folds runs of the batch into K, multiplies the runs side by side, and adds up their FP32 products in order."""
    check = Checker(f"einsum ({_OVER_BATCH})", a)
    check.operands(given := Gemm(a, None, b, None, d), (), 3, 3)
    check.same_batches(given, "matrices")
    (batch, m, k), n = a.shape, b.shape[1]
    check.output(d, (m, n), c)
    tiles = ceil_div(m, dense.BATCH_SUM.rows) * ceil_div(n, dense.BATCH_SUM.columns)
    per_run = max(ceil_div(batch, ceil_div(128, max(tiles, 1))), 1)
    runs, pitch = ceil_div(batch, per_run), align(k, 8)

    def folded(x: Tensor) -> Tensor:
        padding = 0, pitch - k, 0, 0, 0, runs * per_run - batch
        x = torch.nn.functional.pad(x, padding) if any(padding) else x
        return x.reshape(runs, per_run, *x.shape[1:]).transpose(1, 2).flatten(2)

    def plan(ready: Gemm) -> Plan:
        described = gemm_plan.describe(ready, ())
        return gemm_plan.plan_gemm(
            ready, described, tactic.persistent(Problem.of(described, m, ready.limits()), dense.BATCH_SUM)
        )

    gemm = Gemm(folded(a), None, folded(b), None, a.new_empty(runs, m, n, dtype=torch.float32))
    gemm_plan.run(
        "einsum",
        gemm,
        _OVER_BATCH,
        check=lambda: None,
        reference=lambda: _each_batch(gemm, alpha, ()),
        plan=plan,
        alpha=alpha,
        transposable="",
    )
    if not settings.get_compile_mode():
        total = gemm.d.sum(0)
        d.copy_(total if c is None else total.add_(c))


def _each_batch(gemm: Gemm, alpha: float, blocks: Sequence[int]) -> None:
    a, scale_a, b, scale_b, d, c, _ = gemm
    for i in range(len(d)):
        operands = a[i], reference.part(scale_a, i), b[i], reference.part(scale_b, i)
        reference.gemm(*operands, d[i], reference.part(c, i), alpha, None, *blocks[2:])


@operator("gemm_skip_head_mid", mutates=("d",))
def _skip_head_mid(
    a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor, d: Tensor, splits: Sequence[int], blocks: Sequence[int]
) -> None:
    op, gemm, (left, mid, right) = "fp8_gemm_nt_skip_head_mid", Gemm(a, scale_a, b, scale_b, d), splits

    def check() -> None:
        checker = Checker(op, a)
        checker.operands(gemm, blocks, 2, 2)
        if min(splits) < 0 or left + right == 0 or len(b) % (left + right):
            raise checker.fail(
                f"`head_splits` is {tuple(splits)}, but none may be negative and left + right must divide N = {len(b)}"
            )
        checker.output(d, (len(a), len(b) + len(b) // (left + right) * mid))

    def through_scratch() -> None:
        heads = len(b) // (left + right)
        product = d.new_empty(len(a), heads, left + right)
        dense_call("fp8_gemm_nt", (a, scale_a), (b, scale_b), product.flatten(1), None, None, 1.0, blocks)
        if not settings.get_compile_mode():
            target = d.unflatten(1, (heads, left + mid + right))
            target[..., :left], target[..., left + mid :] = product[..., :left], product[..., left:]

    def plan(ready: Gemm) -> Plan:
        return gemm_plan.plan_dense(ready, blocks, head_gaps=HeadGaps(left + right, right, mid))

    if left % 64 or right % 64 or mid % 8 or left == 0:  # A stored box would straddle a gap.
        check()
        return through_scratch()
    gemm_plan.run(op, gemm, (*splits, *blocks), check=check, reference=through_scratch, plan=plan)
