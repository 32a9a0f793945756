"""The GEMM problems. Activation scales come in the layout for which no library launches an extra kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import (
    BLOCK,
    Call,
    Contender,
    Libraries,
    Problem,
    accumulating,
    checked,
    cold_copies,
    each,
    exact_product,
    random_operand,
    row_ids,
)
from deep_gemm.benchmark.results import OURS
from deep_gemm.configs.arithmetic import align
from deep_gemm.ops.gemm.operands import Weights
from deep_gemm.ops.quantize import Quantized
from deep_gemm.utils import get_mn_major_tma_aligned_tensor as column_major

_FINE = 32


def dense(case: Case, libraries: Libraries) -> Problem:
    m, n, k = case.m, case.n, case.k
    (a, scale_a), (b, scale_b) = random_operand(m, k, 1), random_operand(n, k, BLOCK)
    expected = exact_product((a, scale_a), (b, scale_b))
    scale_a, weights, d = column_major(scale_a), cold_copies(b), torch.empty(m, n, dtype=torch.bfloat16)

    lhs = a, scale_a
    calls = each(libraries, lambda library, i: library.fp8_gemm_nt(lhs, (weights[i], scale_b), d, compiled_dims="nk"))
    calls["cuBLASLt"] = lambda i: torch._scaled_mm(a, weights[i].T, scale_a, scale_b.T, out_dtype=d.dtype, out=d)
    return Problem(checked(calls, d, expected), 2 * m * n * k, a.nbytes + b.nbytes + d.nbytes, len(weights))


def fine_blocks(case: Case, libraries: Libraries) -> Problem:
    """The recipe (1, 32, 32), beside our own default one on the same shape."""
    m, n, k = case.m, case.n, case.k
    (a, scale_a), (b, scale_b) = random_operand(m, k, 1, _FINE), random_operand(n, k, _FINE, _FINE)
    expected = exact_product((a, scale_a), (b, scale_b), _FINE)
    lhs, weights, d = (a, column_major(scale_a)), cold_copies(b), torch.empty(m, n, dtype=torch.bfloat16)

    recipe, coarse = (1, _FINE, _FINE), dense(case, {OURS: libraries[OURS]})
    calls = each(libraries, lambda library, i: library.fp8_gemm_nt(lhs, (weights[i], scale_b), d, recipe=recipe))
    return replace(coarse, contenders=checked(calls, d, expected) | {"128x128": coarse.contenders[OURS]})


class Experts:
    """What the M-grouped forms share: each group's rows, its weights, and their product."""

    def __init__(self, case: Case) -> None:
        self.case, self.sizes = case, case.draw(case.m)[1]
        self.counts = torch.tensor(self.sizes, dtype=torch.int32)
        self.rows = random_operand(sum(self.sizes), case.k, 1)
        weights = [random_operand(case.n, case.k, BLOCK) for _ in self.sizes]
        groups = zip(*(tensor.split(self.sizes) for tensor in self.rows), weights, strict=True)
        self.expected = torch.cat([exact_product((a, scale_a), b) for a, scale_a, b in groups])
        data, scales = (torch.stack(tensors) for tensors in zip(*weights, strict=True))
        self.weights: Sequence[Weights] = [(copy, scales) for copy in cold_copies(data)]

    def lay_out(self, live: Tensor) -> tuple[Quantized, Tensor]:
        """`a` with the rows where `live` is true and noise elsewhere, and a `d` to match."""
        data, scales = (tensor.unflatten(0, live.shape) for tensor in random_operand(live.numel(), self.case.k, 1))
        data.view(torch.uint8)[live], scales[live] = self.rows[0].view(torch.uint8), self.rows[1]
        return (data, column_major(scales)), torch.empty(*live.shape, self.case.n, dtype=torch.bfloat16)

    def padded(self, libraries: Libraries) -> dict[str, Contender]:
        ids = row_ids(self.sizes)
        a, d = self.lay_out(ids >= 0)
        calls = each(libraries, lambda library, i: library.m_grouped_fp8_gemm_nt_contiguous(a, self.weights[i], d, ids))
        return checked(calls, d, self.expected, ids >= 0)

    def masked(self, libraries: Libraries) -> dict[str, Contender]:
        weights, counts, m = self.weights, self.counts, self.case.m
        live = torch.arange(align(2 * m, 256)) < counts[:, None]
        a, d = self.lay_out(live)
        calls = each(libraries, lambda library, i: library.fp8_m_grouped_gemm_nt_masked(a, weights[i], d, counts, m))
        return checked(calls, d, self.expected, live)

    def problem(self, contenders: dict[str, Contender]) -> Problem:
        """Only live rows count as work."""
        m, n, k = sum(self.sizes), self.case.n, self.case.k
        return Problem(contenders, 2 * m * n * k, self.case.groups * n * k + m * (k + 2 * n), len(self.weights))


def contiguous(case: Case, libraries: Libraries) -> Problem:
    experts = Experts(case)
    return experts.problem(experts.padded(libraries))


def ragged(case: Case, libraries: Libraries) -> Problem:
    """Beside our own padded form, on the same groups."""
    experts, ours = Experts(case), libraries[OURS]
    a, d = experts.lay_out(torch.ones(sum(experts.sizes), dtype=torch.bool))
    offsets = experts.counts.cumsum(0, dtype=torch.int32)
    calls: dict[str, Call] = {OURS: lambda i: ours.m_grouped_fp8_gemm_nt_ragged(a, experts.weights[i], d, offsets)}
    return experts.problem(checked(calls, d, experts.expected) | experts.padded({"padded": ours}))


def masked(case: Case, libraries: Libraries) -> Problem:
    experts = Experts(case)
    return experts.problem(experts.masked(libraries))


def wgrad(case: Case, libraries: Libraries) -> Problem:
    a, b = random_operand(case.m, case.k, 1), random_operand(case.n, case.k, 1)
    expected = exact_product(a, b)
    a, b, d = (a[0], column_major(a[1])), (b[0], column_major(b[1])), torch.empty_like(expected)
    calls = each(libraries, lambda library, _: library.fp8_gemm_nt(a, b, d, d, recipe=(1, 1, 128), compiled_dims="mn"))
    return accumulating(calls, d, expected, case.k, a[0].nbytes + b[0].nbytes)


def k_grouped(case: Case, libraries: Libraries) -> Problem:
    sizes = [align(size, BLOCK) for size in case.draw(case.k)[1]]
    slabs_a, slabs_b = ([random_operand(rows, k, 1) for k in sizes] for rows in (case.m, case.n))
    expected = torch.stack(list(map(exact_product, slabs_a, slabs_b)))
    a, b = (
        (torch.cat([data.flatten() for data, _ in slabs]), column_major(torch.cat([scales for _, scales in slabs], 1)))
        for slabs in (slabs_a, slabs_b)
    )
    d, layout = torch.empty_like(expected), torch.tensor(sizes, dtype=torch.int32)
    calls = each(libraries, lambda library, _: library.k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, layout, d))
    return accumulating(calls, d, expected, sum(sizes), a[0].nbytes + b[0].nbytes)
