"""The projections of multi-head latent attention. A case's groups are its heads, and `m` its tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import (
    BLOCK,
    Libraries,
    Problem,
    checked,
    cold_copies,
    each,
    exact_product,
    gaussian,
    random_operand,
)
from deep_gemm.testing import count_bytes
from deep_gemm.utils import get_mn_major_tma_aligned_tensor as column_major

_HEAD_SPLITS = (128, 64, 128)


def heads(case: Case, libraries: Libraries) -> Problem:
    return _bf16("bhr,hdr->bhd", gaussian(case.groups, case.n, case.k), case, libraries)


def transposed_heads(case: Case, libraries: Libraries) -> Problem:
    return _bf16("bhd,hdr->bhr", gaussian(case.groups, case.k, case.n), case, libraries)


def fp8_heads(case: Case, libraries: Libraries) -> Problem:
    """`case.n` is a multiple of 128, so that the heads' weights can be drawn as one matrix."""
    m, n, k, count = case.m, case.n, case.k, case.groups
    a, scale_a = (tensor.unflatten(0, (m, count)) for tensor in random_operand(m * count, k, 1))
    b, scale_b = (tensor.unflatten(0, (count, -1)) for tensor in random_operand(count * n, k, BLOCK))
    expected = torch.stack([exact_product((a[:, h], scale_a[:, h]), (b[h], scale_b[h])) for h in range(count)], dim=1)
    lhs, weights = (a, column_major(scale_a.transpose(0, 1)).transpose(0, 1)), cold_copies(b)
    d = torch.empty(m, count, n, dtype=torch.bfloat16)
    calls = each(libraries, lambda library, i: library.fp8_einsum("bhr,hdr->bhd", lhs, (weights[i], scale_b), d))
    return Problem(checked(calls, d, expected), 2 * d.numel() * k, count_bytes(a, b, d), len(weights))


def skip_head_mid(case: Case, libraries: Libraries) -> Problem:
    m, n, k, (left, mid, right) = case.m, case.n, case.k, _HEAD_SPLITS
    (a, scale_a), (b, scale_b) = random_operand(m, k, 1), random_operand(n, k, BLOCK)
    expected = exact_product((a, scale_a), (b, scale_b))
    lhs, weights = (a, column_major(scale_a)), cold_copies(b)
    d = torch.empty(m, n + n // (left + right) * mid, dtype=torch.bfloat16)
    columns = torch.arange(n) + mid * ((torch.arange(n) + right) // (left + right))
    calls = each(
        libraries, lambda library, i: library.fp8_gemm_nt_skip_head_mid(lhs, (weights[i], scale_b), d, _HEAD_SPLITS)
    )
    contenders = checked(calls, d, expected, (..., columns))
    return Problem(contenders, 2 * m * n * k, count_bytes(a, b) + 2 * m * n, len(weights))


def _bf16(expr: str, b: Tensor, case: Case, libraries: Libraries) -> Problem:
    a, weights = gaussian(case.m, case.groups, case.k), cold_copies(b)
    d = a.new_empty(case.m, case.groups, case.n)
    calls = each(libraries, lambda library, i: library.einsum(expr, a, weights[i], d))
    contenders = checked(calls, d, torch.einsum(expr, a.float(), b.float()))
    return Problem(contenders, 2 * d.numel() * case.k, count_bytes(a, b, d), len(weights))
