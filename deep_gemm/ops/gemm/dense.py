"""Dense GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.ops.call import Call, range_of_m
from deep_gemm.ops.checks import FLOAT_DTYPES
from deep_gemm.ops.gemm import operands, planning, raw_fp4
from deep_gemm.ops.gemm.operands import (
    Epilogue,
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
from deep_gemm.ops.operation import Operation
from deep_gemm.reference import dense as reference

RECIPES = operands.BLOCK_SCALES, operands.ROW_SCALES, operands.FINE_SCALES


def fp8_gemm_nt(
    a: Pair,
    b: Weights,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """Writes `alpha * a @ b.T + bias + c` to `d`, which is `[M, N]` in BF16, FP16 or FP32.

    `a` is `[M, K]` and `b` is `[N, K]`, each a pair of E4M3 data and scales in FP32, BF16, FP16 or E8M0. `recipe` gives
    the rows of `a`, rows of `b` and length of K that share a scale: `(1, 128, 128)`, `(1, 1, 128)` or `(1, 32, 32)`.
    Without it, the shape of the scales of `b` selects one of the first two. `c` may be `d` itself, and `bias` is `[N]`.
    `b` may also be a result of `prepare_mxfp4`. `compiled_dims` and `disable_ue8m0_cast` have no effect.
    """
    op = "fp8_gemm_nt"
    alpha, blocks = alpha_of(op, alpha, epilogue), blocks_of(op, recipe, recipe_a, recipe_b)
    gemm(*fp8(op, "a", a), *weights(op, "b", b), d, c, bias, alpha, blocks, 2, op)


def fp8_gemm_nn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`fp8_gemm_nt` for `b` of shape `[K, N]`. Scales transpose with their data."""
    op = "fp8_gemm_nn"
    alpha, blocks = alpha_of(op, alpha, epilogue), blocks_of(op, recipe, recipe_a, recipe_b)
    gemm(*fp8(op, "a", a), *transposed(op, "b", fp8(op, "b", b)), d, c, bias, alpha, blocks, 2, op)


def fp8_gemm_tn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`fp8_gemm_nt` for `a` of shape `[K, M]` and `b` of shape `[K, N]`. Scales transpose with their data."""
    op = "fp8_gemm_tn"
    alpha, blocks = alpha_of(op, alpha, epilogue), blocks_of(op, recipe, recipe_a, recipe_b)
    lhs, rhs = transposed(op, "a", fp8(op, "a", a)), transposed(op, "b", fp8(op, "b", b))
    gemm(*lhs, *rhs, d, c, bias, alpha, blocks, 2, op)


def fp8_gemm_tt(
    a: Pair,
    b: Weights,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`fp8_gemm_nt` for `a` of shape `[K, M]`. Scales transpose with their data."""
    op = "fp8_gemm_tt"
    alpha, blocks = alpha_of(op, alpha, epilogue), blocks_of(op, recipe, recipe_a, recipe_b)
    gemm(*transposed(op, "a", fp8(op, "a", a)), *weights(op, "b", b), d, c, bias, alpha, blocks, 2, op)


def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`fp8_gemm_nt` for BF16 tensors, each row-major or column-major. A row's bits never depend on M."""
    op = "bf16_gemm_nt"
    gemm(*bf16(a), *bf16(b), d, c, bias, alpha_of(op, alpha, epilogue), (), 2, op)


def bf16_gemm_nn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`bf16_gemm_nt` for `b` of shape `[K, N]`."""
    op = "bf16_gemm_nn"
    gemm(*bf16(a), *transposed(op, "b", bf16(b)), d, c, bias, alpha_of(op, alpha, epilogue), (), 2, op)


def bf16_gemm_tn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`bf16_gemm_nt` for `a` of shape `[K, M]` and `b` of shape `[K, N]`."""
    op = "bf16_gemm_tn"
    lhs, rhs = transposed(op, "a", bf16(a)), transposed(op, "b", bf16(b))
    gemm(*lhs, *rhs, d, c, bias, alpha_of(op, alpha, epilogue), (), 2, op)


def bf16_gemm_tt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
    epilogue: Epilogue = None,
    *,
    bias: Tensor | None = None,
) -> None:
    """`bf16_gemm_nt` for `a` of shape `[K, M]`."""
    op = "bf16_gemm_tt"
    gemm(*transposed(op, "a", bf16(a)), *bf16(b), d, c, bias, alpha_of(op, alpha, epilogue), (), 2, op)


def product(a: Pair, b: Weights, dtype: torch.dtype, recipe: Recipe, bias: Tensor | None = None) -> Tensor:
    """`fp8_gemm_nt` into a new tensor, which compile mode therefore may not leave empty."""
    n = b.shape[0] if isinstance(b, Mxfp4Weight) else b[0].shape[0]
    op, d = "fp8_gemm_nt", a[0].new_empty((a[0].shape[0], n), dtype=dtype)
    _product(*fp8(op, "a", a), *weights(op, "b", b), d, None, bias, 1.0, blocks_of(op, recipe), 2, op)
    return d


def _multiply(
    call: Call,
    a: Tensor,
    scale_a: Tensor | None,
    format_a: str,
    b: Tensor,
    scale_b: Tensor | None,
    format_b: str,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
    dims: int,
    op: str,
) -> None:
    """`dims` is 2 for one product, or 3 for a batch of them."""
    if dims == 2 and (replaced := raw_fp4.replacements(call, dims)):
        return call.again(**replaced)
    formats = operands.check_operands(call, dims, dims, *RECIPES)
    n = operands.shape_of(call, "b")[-2]
    call.check.output(d, (*a.shape[:-1], n), c)
    if bias is not None:
        call.check.tensor("bias", bias, FLOAT_DTYPES, 1)
        call.check.shape("bias", bias, (n,), "the columns of `d` need")
    if d.numel() == 0:
        return
    if not call.on_gpu:
        blocks_b = 1 if formats.packed else formats.b.block_rows, formats.b.block_k
        return reference.gemm(a, scale_a, *operands.for_reference(call, "b"), d, c, alpha, bias, *blocks_b)
    planning.run_dense(call, formats, planning.linear_output(call))


_operation = partial(
    Operation,
    _multiply,
    writes=("d",),
    ranges=range_of_m,
    rows={"a": -2, "scale_a": -2, "d": -2, "c": -2},
    any_strides={"scale_a": (-3, -2, -1)},
)
gemm, _product = _operation("gemm"), _operation("product", always_computes=True)
