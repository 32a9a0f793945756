"""Spellings from other releases and forks of DeepGEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.ops import arguments, bf16, dense, k_grouped, m_grouped
from deep_gemm.ops.arguments import Pair

_OLD_KEYWORDS = {"m_indices": "grouped_layout", "ks_tensor": "grouped_layout", "ks": "ks_cpu"}


def with_old_keywords(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        function(*args, **{_OLD_KEYWORDS.get(name, name): value for name, value in kwargs.items()})

    return call


m_grouped_fp8_gemm_nt_contiguous = with_old_keywords(m_grouped.m_grouped_fp8_gemm_nt_contiguous)
m_grouped_fp8_gemm_nn_contiguous = with_old_keywords(m_grouped.m_grouped_fp8_gemm_nn_contiguous)
k_grouped_fp8_gemm_nt_contiguous = with_old_keywords(k_grouped.k_grouped_fp8_gemm_nt_contiguous)
k_grouped_fp8_gemm_tn_contiguous = with_old_keywords(k_grouped.k_grouped_fp8_gemm_tn_contiguous)
m_grouped_bf16_gemm_nt_contiguous = with_old_keywords(bf16.m_grouped_bf16_gemm_nt_contiguous)
m_grouped_bf16_gemm_nn_contiguous = with_old_keywords(bf16.m_grouped_bf16_gemm_nn_contiguous)
k_grouped_bf16_gemm_tn_contiguous = with_old_keywords(bf16.k_grouped_bf16_gemm_tn_contiguous)
fp8_m_grouped_gemm_nt_masked = m_grouped.m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = bf16.m_grouped_bf16_gemm_nt_masked

# The same functions: an operand's dtype selects its format, and FP4 data raises NotImplementedError.
fp8_fp4_gemm_nt = fp4_gemm_nt = dense.fp8_gemm_nt
fp8_fp4_gemm_nn = dense.fp8_gemm_nn
fp8_fp4_gemm_tn = dense.fp8_gemm_tn
fp8_fp4_gemm_tt = dense.fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped.m_grouped_fp8_gemm_nt_masked


def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """DeepGEMM 1.x's `fp8_gemm_nt`."""
    dense.fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Pair, rhs: Pair, out: Tensor, m_indices: Tensor) -> None:
    """DeepGEMM 1.x's `m_grouped_fp8_gemm_nt_contiguous`."""
    m_grouped.m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs: Pair, rhs: Pair, out: Tensor, masked_m: Tensor, expected_m: int) -> None:
    """DeepGEMM 1.x's `m_grouped_fp8_gemm_nt_masked`."""
    m_grouped.m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """DeepGEMM 1.x's `out += lhs @ rhs.T` under the recipe (1, 1, 128). Scales may come either way round."""

    def by_rows(name: str, pair: Pair) -> Pair:
        data, scales = arguments.unpack("wgrad_gemm_fp8_fp8_fp32_nt", name, pair)
        return data, scales if scales.shape[:1] == data.shape[:1] else scales.t()

    dense.fp8_gemm_nt(by_rows("lhs", lhs), by_rows("rhs", rhs), out, out, recipe=(1, 1, 128))


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor, batch_sizes: Sequence[int]) -> None:
    """DeepGEMM 1.x's `out[g] += lhs_g @ rhs_g.T` on slabs, with scales `[blocks of K, M or N]`."""
    op = "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt"
    (a, scale_a), (b, scale_b) = arguments.unpack(op, "lhs", lhs), arguments.unpack(op, "rhs", rhs)
    # Each size is a launch argument of a fill: a copy from the host would wait, and could not be captured.
    sizes = torch.empty(len(batch_sizes), dtype=torch.int32, device=a.device)
    for entry, size in zip(sizes, arguments.integers(op, "batch_sizes", batch_sizes), strict=True):
        entry.fill_(size)
    k_grouped.k_grouped_fp8_gemm_nt_contiguous((a, scale_a.t()), (b, scale_b.t()), out, batch_sizes, sizes, out)
