"""Inputs for the MQA logits, with their results in FP64. Small integers make those exact in the kernels too."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def integers(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def _data(shape, device, exact):
    return (torch.randint(-2, 3, shape, device=device).float() if exact else torch.randn(shape, device=device)).to(FP8)


def _scales(shape, device, exact):
    return torch.randint(1, 8, shape, device=device) / 4 if exact else torch.rand(shape, device=device) + 0.5


def _logits(q, weights, keys, scales):
    """`q` is [..., rows, H, D], and `keys` is [..., N, D]."""
    products = torch.einsum("...ihd,...jd->...ihj", q.double(), keys.double())
    return (products.relu() * weights[..., None]).sum(-2) * scales[..., None, :]


@dataclass
class Case:
    arguments: list  # The required ones.
    expected: Tensor  # -inf where it is not valid.

    def check(self, result, outside=None):
        """Valid entries are exactly right, and the others hold `outside` if that is given."""
        assert result.shape == self.expected.shape
        valid, expected = ~self.expected.isneginf(), self.expected.to(result.dtype)
        differs = torch.where(expected.isnan(), ~result.isnan(), result != expected)
        wrong = torch.where(valid, differs, False if outside is None else result != outside)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(f"{int(wrong.sum())} wrong; at {at}, {result[at]} should be {expected[at]}")


def dense_case(device, starts, ends, count, heads=64, head_dim=128, window=0, exact=True):
    torch.manual_seed(count)
    starts, ends = integers(starts, device), integers(ends, device)
    q, keys = _data((len(starts), heads, head_dim), device, exact), _data((count, head_dim), device, exact)
    scales, weights = _scales((count,), device, exact), _data(q.shape[:2], device, exact).float()

    index = torch.arange(window or count, device=device) + starts[:, None].long() * bool(window)
    valid = (index >= starts[:, None].clamp(min=0)) & (index < ends[:, None].clamp(max=count))
    expected = _logits(q, weights, keys, scales).gather(1, index.clamp(0, count - 1))
    return Case([q, (keys, scales), weights, starts, ends], expected.masked_fill(~valid, -torch.inf))


def paged_case(device, lengths, next_n, width, heads=64, head_dim=128, page_keys=64, exact=True):
    """Pages are shuffled and padded, and the table is a strided view with nonsense beyond each context."""
    torch.manual_seed(width)
    lengths = integers(lengths, device)
    requests, per_request = len(lengths), -(-width // page_keys)
    q = _data((requests, next_n, heads, head_dim), device, exact)
    weights = _data(q.shape[:3], device, exact).float()
    keys = _data((requests, per_request * page_keys, head_dim), device, exact)
    scales = _scales(keys.shape[:2], device, exact)

    pages, page_bytes = requests * per_request, page_keys * (head_dim + 4)
    ids = torch.randperm(pages, device=device)
    storage = torch.full((pages, page_bytes + 48), 0xFF, dtype=torch.uint8, device=device)
    storage[ids, :page_bytes] = torch.cat([x.view(torch.uint8).view(pages, -1) for x in (keys, scales)], dim=1)
    cache = storage[:, :page_bytes].view(pages, page_keys, 1, head_dim + 4)

    ends = lengths.long() if lengths.dim() == 2 else lengths[:, None] - torch.arange(next_n, device=device).flip(0)
    used = torch.arange(per_request, device=device) * page_keys < ends.amax(1, keepdim=True)
    table = torch.randint(-(2**31), 2**31, (requests, per_request + 3), dtype=torch.int32, device=device)[:, 1:-2]
    table[used] = ids.view(requests, -1)[used].int()

    valid = torch.arange(width, device=device) < ends[..., None]
    expected = _logits(q, weights, keys, scales)[..., :width].masked_fill(~valid, -torch.inf)
    return Case([q, cache, weights.flatten(0, 1), lengths, table, None, width], expected.flatten(0, 1))
