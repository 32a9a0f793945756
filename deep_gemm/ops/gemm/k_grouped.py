"""Weight gradients of experts: groups along K, each with its own output matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deep_gemm.ops import arguments
from deep_gemm.ops.gemm import k_groups
from deep_gemm.ops.gemm.operands import Epilogue, Operand, Pair, Recipe, alpha_of, bf16, blocks_of, fp8


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
    *,
    ks: Sequence[int] | None = None,
) -> None:
    """`d[g] = c[g] + a_g @ b_g.T`, where `a` is a flat run of row-major `[M, k_g]` matrices, and `b` likewise.

    `grouped_layout` holds the sizes k_g, which are multiples of 16. `ks_cpu` may repeat them, to have them checked;
    `ks` is another name for it. Scales are `[M or N, sum of ceil(k_g / 128)]`.
    """
    op = "k_grouped_fp8_gemm_nt_contiguous"
    layout = ks_cpu, ks, grouped_layout, use_psum_layout
    _call(op, fp8(op, "a", a), fp8(op, "b", b), d, c, *layout, blocks_of(op, recipe), epilogue, flat=True)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
    *,
    ks: Sequence[int] | None = None,
) -> None:
    """`d[g] = c[g] + a_g.T @ b_g`, where the groups divide the rows of `a` `[K, M]` and `b` `[K, N]`.

    `grouped_layout` holds their sizes or, with `use_psum_layout`, the ends of groups that start at multiples of the
    alignment. Scales are `[sum of ceil(k_g / recipe[2]), M or N]`. Both operands are transposed into scratch first.
    """
    op = "k_grouped_fp8_gemm_tn_contiguous"
    layout = ks_cpu, ks, grouped_layout, use_psum_layout
    _call(op, fp8(op, "a", a), fp8(op, "b", b), d, c, *layout, blocks_of(op, recipe), epilogue, flat=False)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
    *,
    ks: Sequence[int] | None = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for BF16 tensors, which are read where they lie."""
    op = "k_grouped_bf16_gemm_tn_contiguous"
    layout = ks_cpu, ks, grouped_layout, use_psum_layout
    _call(op, bf16(a), bf16(b), d, c, *layout, (), epilogue, flat=False)


def _call(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    ks_cpu: Sequence[int] | None,
    ks: Sequence[int] | None,
    layout: Any,
    prefix_sums: bool,
    blocks: tuple[int, ...],
    epilogue: Epilogue,
    flat: bool,
) -> None:
    if ks is not None and ks_cpu is not None:
        raise TypeError(f"{op}: got both `ks_cpu` and `ks`, which are two names for one argument")
    given = ks if ks_cpu is None else ks_cpu
    sizes = () if given is None else arguments.integers(op, "ks_cpu", given)
    k_groups.gemm(*a, *b, d, c, layout, alpha_of(op, None, epilogue), sizes, blocks, flat, bool(prefix_sums), op)
