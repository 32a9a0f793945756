"""The scales of a quantised weight, in the shapes and dtypes in which checkpoints are published."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.errors import InputError
from deep_gemm.nn.passes import block_of

# FP32 holds every value of each. Before 2.7, torch has no E8M0.
_DTYPES = [
    getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float8_e8m0fnu") if hasattr(torch, name)
]


def for_kernels(label: str, scales: Tensor, n: int, k: int) -> Tensor:
    """The same values in the form that is fastest to multiply by: FP32, and not repeated for each row of a block."""
    if scales.dtype not in _DTYPES:
        raise InputError(f"{label} is {scales.dtype}, but must be {' or '.join(map(str, _DTYPES))}")
    scales = scales.detach().float()
    for side in 128, 32:
        if scales.shape == (n, ceil_div(k, side)) and _repeats(scales, side):
            return scales[::side].contiguous()
    block_of(label, scales, n, k)
    return scales


def _repeats(scales: Tensor, rows: int) -> bool:
    has_values = scales.untyped_storage().device.type != "meta"  # A fake tensor's storage is there too.
    return not has_values or torch.equal(scales[::rows].repeat_interleave(rows, dim=0)[: len(scales)], scales)
