"""The scales of a quantised weight, in the shapes and dtypes in which checkpoints are published."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.errors import InputError
from deep_gemm.ops import mxfp4
from deep_gemm.ops.checks import SCALE_DTYPES

BLOCKS = (128, 128), (32, 32), (1, 128)  # Rows and columns of a weight that share a scale.


def shape_of(w: Tensor, scales: Tensor | None, format: str) -> tuple[int, ...]:
    """That of the values which a weight stands for."""
    k = mxfp4.k_of(format)
    return (*scales.shape[:-1], k) if k and scales is not None else tuple(w.shape)


def block_of(label: str, scales: Tensor, n: int, k: int) -> tuple[int, int]:
    """The block that one of `scales` covers in an NxK weight. Where two of `BLOCKS` fit, they mean the same."""
    for rows, columns in BLOCKS:
        if scales.shape == (ceil_div(n, rows), ceil_div(k, columns)):
            return rows, columns
    shapes = (f"{ceil_div(n, rows), ceil_div(k, columns)} for {rows}x{columns} blocks" for rows, columns in BLOCKS)
    raise InputError(f"{label} has shape {tuple(scales.shape)}, but a {n}x{k} weight needs {' or '.join(shapes)}")


def for_kernels(label: str, scales: Tensor, n: int, k: int) -> Tensor:
    """The same values in the form that is fastest to multiply by: FP32, and not repeated for each row of a block."""
    if scales.dtype not in SCALE_DTYPES:
        raise InputError(f"{label} is {scales.dtype}, but must be {' or '.join(map(str, SCALE_DTYPES))}")
    scales = scales.detach().float()
    for side in 128, 32:
        if scales.shape == (n, ceil_div(k, side)) and _repeats(scales, side):
            return scales[::side].contiguous()
    block_of(label, scales, n, k)
    return scales


def _repeats(scales: Tensor, rows: int) -> bool:
    has_values = scales.untyped_storage().device.type != "meta"  # A fake tensor's storage is there too.
    return not has_values or torch.equal(scales[::rows].repeat_interleave(rows, dim=0)[: len(scales)], scales)
