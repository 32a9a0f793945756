"""The BF16 GEMMs: the FP8 operations with plain tensors for operands. A row's bits never depend on M."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from deep_gemm.ops import arguments, dense, k_grouped, m_grouped
from deep_gemm.ops.arguments import Epilogue, plain


def _bf16_gemm_in_layout(layout: str) -> Callable[..., None]:
    op = f"bf16_gemm_{layout}"

    def bf16_gemm(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "mn" if layout[0] == "t" else "nk",
        alpha: float | None = None,
        epilogue: Epilogue = None,
        *,
        bias: Tensor | None = None,
    ) -> None:
        dense.call(op, plain(op, "a", a), plain(op, "b", b), d, c, bias, arguments.alpha_of(op, alpha, epilogue), ())

    bf16_gemm.__name__ = bf16_gemm.__qualname__ = op
    bf16_gemm.__doc__ = f"""`fp8_gemm_{layout}` for BF16 tensors, each with its unit stride along either dimension."""
    return bf16_gemm


bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = map(_bf16_gemm_in_layout, ("nt", "nn", "tn", "tt"))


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
    grouping = m_grouped.contiguous(op, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout)
    m_grouped.call(op, plain(op, "a", a), plain(op, "b", b), d, grouped_layout, grouping, (), epilogue)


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
    weights = arguments.transposed(op, "b", plain(op, "b", b))
    grouping = m_grouped.contiguous(op, use_psum_layout, ensure_zero_padding)
    m_grouped.call(op, plain(op, "a", a), weights, d, grouped_layout, grouping, (), epilogue)


def m_grouped_bf16_gemm_nt_ragged(a: Tensor, b: Tensor, d: Tensor, offsets: Tensor) -> None:
    """`m_grouped_fp8_gemm_nt_ragged` for BF16 tensors."""
    op = "m_grouped_bf16_gemm_nt_ragged"
    m_grouped.call(op, plain(op, "a", a), plain(op, "b", b), d, offsets, m_grouped.RAGGED, ())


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
    op = "m_grouped_bf16_gemm_nt_masked"
    m_grouped.call(
        op, plain(op, "a", a), plain(op, "b", b), d, masked_m, m_grouped.masked(op, expected_m), (), epilogue
    )


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for BF16 tensors, which are read where they lie."""
    op = "k_grouped_bf16_gemm_tn_contiguous"
    k_grouped.call(
        op, plain(op, "a", a), plain(op, "b", b), d, ks_cpu, grouped_layout, c, (), use_psum_layout, epilogue
    )
