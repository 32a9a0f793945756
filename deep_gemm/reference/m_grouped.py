"""GEMMs whose rows are divided among groups: the rows of group g multiply `b[g]`.

`b` is [G, N, K], with scales in 128x128 blocks or, if they have N rows, in 1x128 blocks; BF16 operands have None for
scales. The forms differ only in how they say which rows are whose. That description lives on the GPU, where it cannot
be checked without waiting, so each form gives every value a meaning.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from deep_gemm.configs.params import WGMMA_M, LayoutKind
from deep_gemm.reference.dense import BLOCK, gemm, part


def in_any_form(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    layout: Tensor,
    kind: LayoutKind,
    alignment: int = 1,
    zero_padding: bool = False,
    alpha: float = 1.0,
) -> None:
    if kind == LayoutKind.COUNTS:
        masked(a, scale_a, b, scale_b, d, layout, alpha)
    elif kind == LayoutKind.ROW_IDS:
        row_ids(a, scale_a, b, scale_b, d, layout, alpha)
    else:
        prefix_sums(a, scale_a, b, scale_b, d, layout, alignment, zero_padding, alpha)


@torch.no_grad()
def row_ids(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    ids: Tensor,
    alpha: float = 1.0,
) -> None:
    """`ids` gives each row's group, in any order. A row whose id names no group is padding, and becomes zeros."""
    # torch cannot gather every 8-bit dtype. Both conversions are exact.
    a, scale_a = a.bfloat16(), None if scale_a is None else scale_a.float()
    result = d.new_zeros(d.shape)
    for group in ids[(ids >= 0) & (ids < len(b))].unique().tolist():
        rows = ids == group
        product = d.new_empty((int(rows.sum()), d.shape[1]))
        _multiply(a[rows], part(scale_a, rows), b, scale_b, product, group, slice(None), alpha)
        result[rows] = product
    d.copy_(result)


@torch.no_grad()
def prefix_sums(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    ends: Tensor,
    alignment: int,
    zero_padding: bool,
    alpha: float = 1.0,
) -> None:
    """`ends` gives each group's end row, as `aligned_spans` reads it. An alignment of 1 is the ragged form.

    The rows from a group's end to the next multiple of `alignment` are padding: they become zeros with `zero_padding`,
    and are untouched without. Rows past the last group's padding are always untouched.
    """
    for group, (start, end) in enumerate(aligned_spans(ends, alignment, len(a))):
        if start < end:
            _multiply(a, scale_a, b, scale_b, d, group, slice(start, end), alpha)
            if zero_padding:
                d[end : _align(end, alignment)] = 0


@torch.no_grad()
def masked(
    a: Tensor, scale_a: Tensor | None, b: Tensor, scale_b: Tensor | None, d: Tensor, counts: Tensor, alpha: float = 1.0
) -> None:
    """`a` is [G, T, K], and the first `counts[g]` rows of group g are live, clamped to 0..T. The rest are untouched."""
    for group, count in enumerate(counts.tolist()):
        if count > 0:
            _multiply(a, scale_a, b, scale_b, d, group, (group, slice(count)), alpha)


def count_tiles(signal: Tensor, counts: Tensor, capacity: int, tiles: int) -> None:
    """Adds `tiles` to the masked GEMM's `signal` for each block of rows that has a live one."""
    live = (torch.arange(0, capacity, WGMMA_M, device=counts.device) < counts[:, None]).flatten()
    signal.view(-1)[: len(live)] += live * tiles


def aligned_spans(ends: Tensor, alignment: int, limit: int) -> Iterator[tuple[int, int]]:
    """Yield each group's start and end. A group starts at the first multiple of `alignment` from the previous end on.

    Ends are clamped to 0..`limit`. A group that would end before it starts is empty, and so moves no later group.
    """
    start = 0
    for end in ends.tolist():
        end = max(start, min(end, limit))
        yield start, end
        start = min(_align(end, alignment), limit)


def packed_spans(sizes: Tensor, limit: int) -> list[tuple[int, int]]:
    """The start and end of groups that follow each other with no gap. A negative size counts as 0."""
    return list(aligned_spans(sizes.clamp(min=0).cumsum(0), 1, limit))


def _multiply(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    group: int,
    rows: slice | tuple[int, slice],
    alpha: float,
) -> None:
    block_n = 1 if scale_b is not None and scale_b.shape[1] == b.shape[1] else BLOCK
    gemm(a[rows], part(scale_a, rows), b[group], part(scale_b, group), d[rows], alpha=alpha, block_n=block_n)


def _align(value: int, alignment: int) -> int:
    return value + -value % alignment
