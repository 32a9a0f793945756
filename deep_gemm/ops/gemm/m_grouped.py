"""Mixture-of-experts GEMMs: groups of rows, each times its own weights. Group sizes stay on the GPU."""

from __future__ import annotations

from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.ops import arguments
from deep_gemm.ops.checks import Checker
from deep_gemm.ops.gemm import row_groups
from deep_gemm.ops.gemm.operands import (
    Epilogue,
    Operand,
    Pair,
    Recipe,
    Weights,
    alpha_of,
    bf16,
    blocks_of,
    fp8,
    transposed,
    weights,
)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Weights,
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
    (-1 for padding) or, with `use_psum_layout`, each group's end row. Padding rows of `d` become zeros. With
    `use_psum_layout`, `ensure_zero_padding=False` leaves them untouched.
    """
    op = "m_grouped_fp8_gemm_nt_contiguous"
    lhs, rhs, blocks = fp8(op, "a", a), weights(op, "b", b), blocks_of(op, recipe, recipe_a, recipe_b)
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _contiguous(op, lhs, rhs, d, *layout, blocks, epilogue)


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
    lhs, rhs = fp8(op, "a", a), transposed(op, "b", fp8(op, "b", b))
    blocks = blocks_of(op, recipe, recipe_a, recipe_b)
    _contiguous(op, lhs, rhs, d, grouped_layout, use_psum_layout, ensure_zero_padding, None, blocks, epilogue)


def m_grouped_fp8_gemm_nt_ragged(a: Pair, b: Weights, d: Tensor, offsets: Tensor) -> None:
    """The contiguous GEMM with no alignment or padding: `offsets[g]` is the row at which group g ends.

    Rows of `d` from the last offset on stay untouched.
    """
    op = "m_grouped_fp8_gemm_nt_ragged"
    _ragged(op, fp8(op, "a", a), weights(op, "b", b), d, offsets)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Weights,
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
        Checker(op).strided("signal", signal)
        columns = 128 if arguments.integer(op, "max_block_n", max_block_n, least=64) >= 128 else 64
    lhs, rhs, blocks = fp8(op, "a", a), weights(op, "b", b), blocks_of(op, recipe, recipe_a, recipe_b)
    _masked(op, lhs, rhs, d, masked_m, expected_m, blocks, epilogue, signal if columns else None, columns)
    return (WGMMA_M, ceil_div(d.shape[-1], columns)) if enable_overlap else None


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: Epilogue = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for BF16 tensors."""
    op = "m_grouped_bf16_gemm_nt_contiguous"
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _contiguous(op, bf16(a), bf16(b), d, *layout, (), epilogue)


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: Epilogue = None,
) -> None:
    """`m_grouped_fp8_gemm_nn_contiguous` for BF16 tensors."""
    op = "m_grouped_bf16_gemm_nn_contiguous"
    rhs = transposed(op, "b", bf16(b))
    _contiguous(op, bf16(a), rhs, d, grouped_layout, use_psum_layout, ensure_zero_padding, None, (), epilogue)


def m_grouped_bf16_gemm_nt_ragged(a: Tensor, b: Tensor, d: Tensor, offsets: Tensor) -> None:
    """`m_grouped_fp8_gemm_nt_ragged` for BF16 tensors."""
    _ragged("m_grouped_bf16_gemm_nt_ragged", bf16(a), bf16(b), d, offsets)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: Epilogue = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` for BF16 tensors."""
    _masked("m_grouped_bf16_gemm_nt_masked", bf16(a), bf16(b), d, masked_m, expected_m, (), epilogue)


def _contiguous(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    layout: Tensor,
    prefix_sums: bool,
    zero_padding: bool,
    expected_m: int | None,
    blocks: tuple[int, ...],
    epilogue: Epilogue,
) -> None:
    alpha = alpha_of(op, None, epilogue)
    hint = 0 if expected_m is None else arguments.integer(op, "expected_m_for_psum_layout", expected_m)
    if prefix_sums:
        row_groups.gemm(*a, *b, d, None, layout, None, alpha, hint, blocks, bool(zero_padding), 0, "prefix_sums", op)
    else:
        row_groups.gemm(*a, *b, d, layout, None, None, alpha, hint, blocks, True, 0, "row_ids", op)


def _ragged(op: str, a: Operand, b: Operand, d: Tensor, offsets: Tensor) -> None:
    row_groups.gemm(*a, *b, d, None, offsets, None, 1.0, 0, (), False, 0, "ragged", op)


def _masked(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    counts: Tensor,
    expected_m: int,
    blocks: tuple[int, ...],
    epilogue: Epilogue,
    signal: Tensor | None = None,
    signal_columns: int = 0,
) -> None:
    alpha, hint = alpha_of(op, None, epilogue), arguments.integer(op, "expected_m", expected_m)
    row_groups.gemm(*a, *b, d, None, counts, signal, alpha, hint, blocks, False, signal_columns, "masked", op)
