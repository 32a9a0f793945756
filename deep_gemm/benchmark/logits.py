"""The indexer's problems: MQA logits for 64 heads of `case.k`, with FP32 results."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import deep_gemm
from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import Contender, Libraries, Problem, check_rows, cold_copies, random_operand
from deep_gemm.benchmark.results import OURS
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.reference import logits as reference
from deep_gemm.testing import count_bytes

_HEADS = 64
_PAGE_KEYS = 64
_CHECKED = 16  # Rows or requests, evenly spread. The reference is too slow for all of them.


def dense(case: Case, libraries: Libraries) -> Problem:
    """The last `m` tokens of a causal sequence of `n`. The time includes filling the rest with -inf."""
    m, n = case.m, case.n
    q, weights = _queries(m, case.k)
    keys, scales = (tensor.squeeze(1) for tensor in random_operand(n, case.k, 1))
    starts, ends = torch.zeros(m, dtype=torch.int32), torch.arange(n - m + 1, n + 1, dtype=torch.int32)
    rows = _sample(m)
    expected = torch.empty(len(q[rows]), n)
    reference.dense(q[rows], keys, scales, weights[rows], starts[rows], ends[rows], expected, from_start=False)

    def contender(library: ModuleType) -> Contender:
        def call(_: int) -> Tensor:
            result: Tensor = library.fp8_mqa_logits(q, (keys, scales), weights, starts, ends, True)
            return result

        return Contender(call, lambda: _check(call(0)[rows], expected, cleaned=True))

    flops = 2 * _HEADS * case.k * int(ends.sum())
    return Problem(_each(libraries, contender), flops, count_bytes(q, weights, keys, scales) + 4 * m * n)


def paged(case: Case, libraries: Libraries) -> Problem:
    """`groups` requests of `m` new tokens each, whose contexts average `n` and lie in shuffled pages."""
    requests, next_n, sizes = case.groups, case.m, torch.tensor(case.draw(case.n)[1], dtype=torch.int32)
    q, weights = _queries(requests * next_n, case.k)
    q, lengths = q.unflatten(0, (requests, next_n)), sizes[:, None] - torch.arange(next_n).flip(0).int()
    width, tokens = int(sizes.max()), int(sizes.sum())
    used = torch.arange(ceil_div(width, _PAGE_KEYS)) * _PAGE_KEYS < sizes[:, None]
    pages, table = int(used.sum()), torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(pages, dtype=torch.int32)
    parts = [tensor.view(torch.uint8).view(pages, -1) for tensor in random_operand(pages * _PAGE_KEYS, case.k, 1)]
    caches = cold_copies(torch.cat(parts, dim=1).view(pages, _PAGE_KEYS, 1, -1))

    def checked(rows: Tensor) -> Tensor:
        return rows.view(requests, next_n, -1)[some].flatten(0, 1)

    some = _sample(requests)
    expected = torch.empty(len(checked(weights)), width)
    reference.paged(q[some], caches[0], checked(weights), lengths[some], table[some], expected)

    def contender(library: ModuleType) -> Contender:
        metadata: list[Tensor] = []  # Made once for all of a model's layers, so it is not timed.

        def call(i: int) -> Tensor:
            result: Tensor = library.fp8_paged_mqa_logits(
                q, caches[i], weights, lengths, table, *metadata, width, False
            )
            return result

        def check() -> None:
            sms = torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 1
            metadata[:] = [library.get_paged_mqa_logits_metadata(lengths, _PAGE_KEYS, sms)]
            _check(checked(call(0)), expected, cleaned=False)

        return Contender(call, check)

    traffic = count_bytes(q, weights) + tokens * (case.k + 4 + 4 * next_n)
    return Problem(_each(libraries, contender), 2 * _HEADS * case.k * next_n * tokens, traffic, len(caches))


def _queries(rows: int, head_dim: int) -> tuple[Tensor, Tensor]:
    return random_operand(rows * _HEADS, head_dim, 1)[0].view(rows, _HEADS, -1), torch.randn(rows, _HEADS)


def _sample(count: int) -> slice:
    return slice(None, None, count // _CHECKED | 1)  # An odd step meets every place in a block of rows.


def _each(libraries: Libraries, contender: Callable[[ModuleType], Contender]) -> dict[str, Contender]:
    return {name: contender(deep_gemm if name == OURS else library) for name, library in libraries.items()}


def _check(result: Tensor, expected: Tensor, cleaned: bool) -> None:
    outside = expected.isneginf()
    if cleaned and not torch.equal(result.isneginf(), outside):
        raise AssertionError("wrong result: -inf is not exactly where the ranges end")
    check_rows(result.masked_fill(outside, 0), expected.masked_fill(outside, 0))
