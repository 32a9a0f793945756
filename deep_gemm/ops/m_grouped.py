"""Mixture-of-experts GEMMs: groups of rows, each times its own weights. Group sizes stay on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm import jit
from deep_gemm.configs import grouped
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.gemm import RowGroups
from deep_gemm.configs.params import WGMMA_M, GroupLayout, LayoutKind
from deep_gemm.configs.problem import Problem
from deep_gemm.ops import arguments, gemm_plan
from deep_gemm.ops.arguments import DEFAULT_BLOCKS, Epilogue, Operand, Pair, Recipe, blocks_of, unpack
from deep_gemm.ops.checks import Checker
from deep_gemm.ops.gemm import Gemm, signature
from deep_gemm.ops.library import operator
from deep_gemm.reference import m_grouped as reference
from deep_gemm.runtime import settings
from deep_gemm.runtime.positional import Plan

_plans = settings.plan_cache()


class Grouping(NamedTuple):
    """How to read a call's layout tensor."""

    kind: int  # A `LayoutKind`.
    alignment: int = 0  # 0 stands for the process-wide setting, which a compiled graph must read anew each time.
    zero_padding: int = False
    expected_m: int = 0
    signal_columns: int = 0  # The width of the tiles that the overlap signal counts.


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: Epilogue = None,
) -> None:
    """Multiplies each group of rows of `a` `[M, K]` by its matrix of `b` `[G, N, K]`, into `d` `[M, N]`.

    Groups start at multiples of `get_mk_alignment_for_contiguous_layout()`. `grouped_layout` holds each row's group
    (-1 for padding) or, with `use_psum_layout`, each group's end row. Padding rows of `d` become zeros, or stay
    untouched if `ensure_zero_padding` is False.
    """
    op = "m_grouped_fp8_gemm_nt_contiguous"
    grouping = contiguous(op, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout)
    blocks = blocks_of(op, recipe, recipe_a, recipe_b)
    call(op, unpack(op, "a", a), unpack(op, "b", b), d, grouped_layout, grouping, blocks, epilogue)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: Epilogue = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for `b` of shape `[G, K, N]`."""
    op = "m_grouped_fp8_gemm_nn_contiguous"
    weights, blocks = arguments.transposed(op, "b", unpack(op, "b", b)), blocks_of(op, recipe, recipe_a, recipe_b)
    grouping = contiguous(op, use_psum_layout, ensure_zero_padding)
    call(op, unpack(op, "a", a), weights, d, grouped_layout, grouping, blocks, epilogue)


def m_grouped_fp8_gemm_nt_ragged(a: Pair, b: Pair, d: Tensor, offsets: Tensor) -> None:
    """The contiguous GEMM with no alignment or padding: `offsets[g]` is the row at which group g ends.

    Rows of `d` from the last offset on stay untouched.
    """
    op = "m_grouped_fp8_gemm_nt_ragged"
    call(op, unpack(op, "a", a), unpack(op, "b", b), d, offsets, RAGGED, DEFAULT_BLOCKS)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: Epilogue = None,
    *,
    max_block_n: int = 256,
    enable_overlap: bool = False,
    signal: Tensor | None = None,
) -> tuple[int, int] | None:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by `b[g]`, into `d[g]`; `a` is `[G, T, K]`.

    Other rows of `d` stay untouched. `expected_m`, the usual count, affects speed alone. With `enable_overlap` the
    result is `(block_m, threshold)`: `signal[g * ceil(T / block_m) + row // block_m]`, zero at first, reaches
    `threshold` when that block of rows is complete, so that another kernel can start on it.
    """
    op, columns = "m_grouped_fp8_gemm_nt_masked", 0
    if enable_overlap:
        signal = arguments.tensor(op, "signal", signal)
        columns = 128 if arguments.integer(op, "max_block_n", max_block_n, least=64) >= 128 else 64
    grouping, blocks = masked(op, expected_m, columns), blocks_of(op, recipe, recipe_a, recipe_b)
    call(
        op, unpack(op, "a", a), unpack(op, "b", b), d, masked_m, grouping, blocks, epilogue, signal if columns else None
    )
    return (WGMMA_M, ceil_div(d.shape[-1], columns)) if enable_overlap else None


RAGGED = Grouping(LayoutKind.ENDS.value, alignment=1)


def contiguous(op: str, prefix_sums: bool, zero_padding: bool, expected_m: int | None = None) -> Grouping:
    kind = LayoutKind.ENDS if prefix_sums else LayoutKind.ROW_IDS
    hint = arguments.integer(op, "expected_m_for_psum_layout", expected_m or 0)
    return Grouping(kind.value, 0, 1 if zero_padding else 0, hint)


def masked(op: str, expected_m: int, signal_columns: int = 0) -> Grouping:
    return Grouping(LayoutKind.COUNTS.value, 1, 0, arguments.integer(op, "expected_m", expected_m), signal_columns)


def call(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    layout: Tensor,
    grouping: Grouping,
    blocks: Sequence[int],
    epilogue: Epilogue = None,
    signal: Tensor | None = None,
) -> None:
    (_m_grouped_gemm.traced if torch.compiler.is_compiling() else _m_grouped_gemm.eager)(
        *a,
        *b,
        arguments.tensor(op, "d", d),
        arguments.tensor(op, _layout_name(op), layout),
        signal,
        arguments.alpha_of(op, None, epilogue),
        blocks,
        [*grouping],
        op,
    )


@operator("m_grouped_gemm", mutates=("d", "signal"))
def _m_grouped_gemm(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    layout: Tensor,
    signal: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
    grouping: Sequence[int],
    op: str,
) -> None:
    gemm, how = Gemm(a, scale_a, b, scale_b, d), Grouping(grouping[0], grouping[1] or settings.alignment, *grouping[2:])

    def plan_with_signal(ready: Gemm) -> Plan:
        return plan(ready, blocks, how, signal=None if signal is None else gemm_plan.EXTRA)

    gemm_plan.run(
        op,
        gemm,
        (signature(layout), signature(signal), how, *blocks),
        check=lambda: _check(gemm, layout, signal, blocks, how, op),
        reference=lambda: _run_reference(gemm, layout, signal, alpha, how),
        plan=plan_with_signal,
        alpha=alpha,
        layout=layout,
        extra=signal,
        transposable="b",
    )


def plan(gemm: Gemm, blocks: Sequence[int], how: Grouping, **extras: object) -> Plan:
    groups, rows = len(gemm.b), gemm.d.shape[-2]
    expected = grouped.expected_rows(LayoutKind(how.kind), groups, rows, how.alignment, how.expected_m)
    layout = GroupLayout(gemm_plan.LAYOUT, LayoutKind(how.kind), groups, rows, how.alignment)
    zero_padding = bool(how.zero_padding) or how.kind == LayoutKind.ROW_IDS
    described = gemm_plan.describe(gemm, blocks, RowGroups(layout, zero_padding), **extras)
    problem = Problem.of(described, expected, gemm.limits())
    tactic = grouped.choose_m_grouped(problem, how.signal_columns)
    if gemm_plan.is_unbuilt(tactic):
        jit.compile_in_background(lambda: [config.spec for config in grouped.suitable(grouped.M_GROUPED, problem)])
    return gemm_plan.plan_gemm(gemm, described, tactic)


def _run_reference(gemm: Gemm, layout: Tensor, signal: Tensor | None, alpha: float, how: Grouping) -> None:
    a, scale_a, b, scale_b, d = gemm[:5]
    if how.kind == LayoutKind.COUNTS:
        reference.masked(a, scale_a, b, scale_b, d, layout, alpha)
    else:
        run = reference.row_ids if how.kind == LayoutKind.ROW_IDS else reference.prefix_sums
        run(a, scale_a, b, scale_b, d, layout, how.alignment, bool(how.zero_padding), alpha)
    if signal is not None:
        live = (torch.arange(0, d.shape[1], WGMMA_M, device=d.device) < layout[:, None]).flatten()
        signal.view(-1)[: len(live)] += live * ceil_div(d.shape[2], how.signal_columns)


def check_inputs(check: Checker, gemm: Gemm, blocks: Sequence[int], layout: Tensor, kind: int) -> None:
    check.operands(gemm, blocks, 3 if kind == LayoutKind.COUNTS else 2, 3, recipes=[(1, 128, 128)])
    check.groups("b", len(gemm.b))
    if kind == LayoutKind.COUNTS:
        check.same_batches(gemm, "groups")
    if kind == LayoutKind.ROW_IDS:
        check.indices(_layout_name(check.op), layout, len(gemm.a), "an id for each row of `a` needs")
    else:
        check.indices(_layout_name(check.op), layout, len(gemm.b), "an entry for each group of `b` needs")


def _check(gemm: Gemm, layout: Tensor, signal: Tensor | None, blocks: Sequence[int], how: Grouping, op: str) -> None:
    a, check = gemm.a, Checker(op, gemm.a)
    check_inputs(check, gemm, blocks, layout, how.kind)
    check.output(gemm.d, (*a.shape[:-1], gemm.b.shape[1]))
    if signal is not None:
        check.tensor("`signal`", signal, (torch.int32,), None)
        needed = len(a) * ceil_div(a.shape[1], WGMMA_M)
        if signal.numel() < needed or not signal.is_contiguous():
            raise check.fail(
                f"`signal` has shape {tuple(signal.shape)} and strides {signal.stride()}, but needs {needed} "
                f"contiguous entries: one for each {WGMMA_M} rows of each group"
            )


def _layout_name(op: str) -> str:
    return "masked_m" if "masked" in op else "offsets" if "ragged" in op else "grouped_layout"
