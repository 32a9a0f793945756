"""New tensors for results and scratch memory, at the least cost to the host."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # Takes a shape and strides.

_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def allocator(device: int) -> Allocator:
    """For this GPU while the current one stays the same, or with -1 for the CPU."""
    # Inductor's allocators skip the dispatcher, and take a fraction of the time.
    if device < 0:
        return _empty_strided_cpu  # type: ignore[no-any-return]
    if device == _current_device():
        return _empty_strided_cuda  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{device}")


def scratch(device: int, size: int) -> Tensor:
    return allocator(device)((size,), (1,), torch.uint8)
