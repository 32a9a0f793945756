"""MQA logits: `L[i, j] = scale[j] * sum over h of weights[i, h] * max(0, q[i, h] . k[j])`.

Entries outside a row's range are always -inf here. The kernels leave them alone unless they are asked to clean.
"""

import torch
from torch import Tensor


@torch.no_grad()
def dense(
    q: Tensor,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    out: Tensor,
    from_start: bool,
) -> None:
    """Row i sees the keys from `starts[i]` up to `ends[i]`. With `from_start`, key j goes to column `j - starts[i]`."""
    out.fill_(-torch.inf)
    keys = keys.float()
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        origin = start if from_start else 0
        seen = slice(max(start, 0), min(end, len(keys), origin + out.shape[1]))
        if seen.start < seen.stop:
            out[row, seen.start - origin : seen.stop - origin] = _row(q[row], weights[row], keys[seen], scales[seen])


@torch.no_grad()
def paged(q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, out: Tensor) -> None:
    """`q` is [B, next_n, H, D]. `lengths` is [B, next_n], or [B] for the last of a request's consecutive tokens."""
    out.fill_(-torch.inf)
    requests, next_n = q.shape[:2]
    page_keys = cache.shape[1]
    for request in range(requests):
        if lengths.dim() == 1:
            ends = [int(lengths[request]) - (next_n - 1 - token) for token in range(next_n)]
        else:
            ends = lengths[request].tolist()
        ends = [max(0, min(end, out.shape[1], table.shape[1] * page_keys)) for end in ends]
        keys, scales = _gather(cache, table[request, : -(-max(ends) // page_keys)])
        for token, end in enumerate(ends):
            row = request * next_n + token
            out[row, :end] = _row(q[request, token], weights[row], keys[:end], scales[:end])


def _row(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return scales * (weights[:, None] * (q.float() @ keys.T).relu()).sum(0)


def _gather(cache: Tensor, page_ids: Tensor) -> tuple[Tensor, Tensor]:
    """A page holds all its keys and then all their scales. One that does not exist is all NaN."""
    count, page_keys, _, width = cache.shape
    head_dim = width - 4
    exists = (page_ids >= 0) & (page_ids < count)
    pages = cache.new_full((len(page_ids), page_keys * width), 0xFF)
    pages[exists] = cache[page_ids[exists]].flatten(1)
    keys, scales = pages.split([page_keys * head_dim, page_keys * 4], dim=1)
    return keys.view(torch.float8_e4m3fn).float().reshape(-1, head_dim), scales.view(torch.float32).flatten()
