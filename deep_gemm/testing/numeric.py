"""Comparing and measuring tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """`1 - 2 Σxy / Σ(x² + y²)` in FP64: 0 for equal tensors, 1 for orthogonal ones.

    It averages over the whole tensor, so it can miss one wrong tile of a large result.
    """
    x, y = x.double(), y.double()
    energy = (x * x + y * y).sum().item()
    return 1 - 2 * (x * y).sum().item() / energy if energy else 0.0


def count_bytes(*tensors: torch.Tensor | Sequence[Any] | None) -> int:
    """The total size of the elements, through nested tuples and lists. None counts as nothing."""
    return sum(
        count_bytes(*item) if isinstance(item, Sequence) else item.numel() * item.element_size()
        for item in tensors
        if item is not None
    )


def assert_bitwise_equal(x: torch.Tensor, y: torch.Tensor, label: str = "") -> None:
    """Raises AssertionError unless shape, dtype and every byte match. So a NaN equals itself, and -0 is not 0."""
    prefix = f"{label}: " if label else ""
    if x.shape != y.shape or x.dtype != y.dtype:
        raise AssertionError(f"{prefix}{x.dtype} {tuple(x.shape)} differs from {y.dtype} {tuple(y.shape)}")
    differs = (_bytes_of(x) != _bytes_of(y)).any(dim=-1)
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{prefix}{int(differs.sum())} of {x.numel()} elements differ; "
            f"the first is at {first}: {x[first].item()} against {y[first].item()}"
        )


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    """Each element's bytes, along a new last dimension."""
    return x.detach().unsqueeze(-1).view(torch.uint8)
