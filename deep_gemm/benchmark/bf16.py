"""The BF16 GEMM problems. Grouped ones have the same groups as their FP8 counterparts."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import (
    BLOCK,
    Call,
    Libraries,
    Problem,
    accumulating,
    checked,
    cold_copies,
    each,
    gaussian,
    row_ids,
)
from deep_gemm.configs.arithmetic import align
from deep_gemm.testing import count_bytes


def dense(case: Case, libraries: Libraries) -> Problem:
    a, weights = gaussian(case.m, case.k), cold_copies(gaussian(case.n, case.k))
    d = a.new_empty(case.m, case.n)
    calls = each(libraries, lambda library, i: library.bf16_gemm_nt(a, weights[i], d, compiled_dims="nk"))
    calls["torch.matmul"] = lambda i: torch.matmul(a, weights[i].T, out=d)
    contenders = checked(calls, d, a.float() @ weights[0].float().T)
    return Problem(contenders, 2 * d.numel() * case.k, count_bytes(a, weights[0], d), len(weights))


def contiguous(case: Case, libraries: Libraries) -> Problem:
    sizes = case.draw(case.m)[1]
    ids, weights = row_ids(sizes), cold_copies(gaussian(case.groups, case.n, case.k))
    a = gaussian(len(ids), case.k)
    d = a.new_empty(len(ids), case.n)
    calls = each(libraries, lambda library, i: library.m_grouped_bf16_gemm_nt_contiguous(a, weights[i], d, ids))
    return _experts(calls, a, weights, d, ids >= 0, sizes)


def masked(case: Case, libraries: Libraries) -> Problem:
    sizes, capacity = case.draw(case.m)[1], align(2 * case.m, 256)
    counts, weights = torch.tensor(sizes, dtype=torch.int32), cold_copies(gaussian(case.groups, case.n, case.k))
    a = gaussian(case.groups, capacity, case.k)
    d = a.new_empty(case.groups, capacity, case.n)
    calls = each(libraries, lambda library, i: library.m_grouped_bf16_gemm_nt_masked(a, weights[i], d, counts, case.m))
    return _experts(calls, a, weights, d, torch.arange(capacity) < counts[:, None], sizes)


def k_grouped(case: Case, libraries: Libraries) -> Problem:
    sizes = [align(size, BLOCK) for size in case.draw(case.k)[1]]
    a, b = gaussian(sum(sizes), case.m), gaussian(sum(sizes), case.n)
    expected = torch.stack(_products(a.T.split(sizes, dim=1), b.T.split(sizes, dim=1)))
    d, layout = torch.empty_like(expected), torch.tensor(sizes, dtype=torch.int32)
    calls = each(libraries, lambda library, _: library.k_grouped_bf16_gemm_tn_contiguous(a, b, d, sizes, layout, d))
    return accumulating(calls, d, expected, sum(sizes), count_bytes(a, b))


def _experts(
    calls: dict[str, Call], a: Tensor, weights: list[Tensor], d: Tensor, live: Tensor, sizes: list[int]
) -> Problem:
    """Only live rows count as work."""
    m, (_, n, k) = sum(sizes), weights[0].shape
    contenders = checked(calls, d, torch.cat(_products(a[live].split(sizes), weights[0])), live)
    return Problem(contenders, 2 * m * n * k, weights[0].nbytes + 2 * m * (k + n), len(weights))


def _products(left: Iterable[Tensor], right: Iterable[Tensor]) -> list[Tensor]:
    return [a.float() @ b.float().T for a, b in zip(left, right, strict=True)]
