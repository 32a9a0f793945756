"""Facts about this machine's GPUs, as torch reports them. Asking starts CUDA, unless a function says otherwise."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int

    @property
    def is_hopper(self) -> bool:
        # AMD's gfx90a reports 9.0 too.
        return self.capability == (9, 0) and torch.version.hip is None


@cache
def gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(properties.name, (properties.major, properties.minor), properties.multi_processor_count)


def current_gpu(*, start_cuda: bool) -> Gpu | None:
    """None if there is no GPU, or if CUDA has not started and `start_cuda` is false."""
    if torch.cuda.is_initialized() or (start_cuda and torch.cuda.is_available()):
        return gpu(torch.cuda.current_device())
    return None
