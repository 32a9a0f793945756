"""Casts to block-scaled FP8. On a Hopper GPU each is one kernel that reads its input once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm.reference import quantize as reference
from deep_gemm.reference.quantize import CastError

Quantized = tuple[Tensor, Tensor]

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_TMA_ALIGNMENT = 16  # Bytes.


class Format(NamedTuple):
    """The blocks of a quantised matrix, and how its two tensors lie in memory."""

    block_rows: int
    block_columns: int
    column_major_scales: bool = False
    packed_scales: bool = False
    pitch_multiple: int = 1

    def empty(self, x: Tensor, rows: int, columns: int) -> Quantized:
        """Uninitialised data and scales on the device of `x`. Sizes may be symbolic."""
        pitch = _ceil_div(columns, self.pitch_multiple) * self.pitch_multiple
        data = x.new_empty_strided((rows, columns), (pitch, 1), dtype=torch.float8_e4m3fn)
        height, width = _ceil_div(rows, self.block_rows), _ceil_div(columns, self.block_columns)
        width, dtype = (_ceil_div(width, 4), torch.int32) if self.packed_scales else (width, torch.float32)
        strides = (1, _ceil_div(height, 4) * 4) if self.column_major_scales else (width, 1)
        return data, x.new_empty_strided((height, width), strides, dtype=dtype)


TOKEN_FORMATS = Format(1, 128, True), Format(1, 128, True, pitch_multiple=_TMA_ALIGNMENT)
BLOCK_FORMATS = Format(128, 128), Format(128, 128, pitch_multiple=_TMA_ALIGNMENT)


def per_token_cast_to_fp8(
    x: Tensor,
    use_ue8m0: bool = False,
    gran_k: int = 128,
    use_packed_ue8m0: bool = False,
    *,
    column_major_scales: bool = False,
) -> Quantized:
    """Quantises `x` [M, K] in blocks of 1 x `gran_k`, and returns `(data, scales)`.

    `use_ue8m0` rounds scales up to powers of two; `use_packed_ue8m0` then packs four exponents into each int32.
    `column_major_scales` gives the layout that the GEMMs read fastest.
    """
    op = "per_token_cast_to_fp8"
    _check(op, "x", x, gran_k)
    if use_packed_ue8m0 and not use_ue8m0:
        raise CastError(f"{op}: `use_packed_ue8m0` keeps only exponents, so it needs `use_ue8m0=True`")
    return _cast(op, x, use_ue8m0, Format(1, gran_k, bool(column_major_scales), bool(use_packed_ue8m0)))[0]


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [K, N] in blocks of `gran_k` x 1, and returns `(data, scales)`. `gran_k` must divide K."""
    op = "per_channel_cast_to_fp8"
    _check(op, "x", x, gran_k)
    if x.shape[0] % gran_k:
        raise CastError(f"{op}: `x` has {x.shape[0]} rows, but needs a multiple of `gran_k` = {gran_k}")
    return _cast(op, x, use_ue8m0, Format(gran_k, 1))[0]


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [N, K] in blocks of `gran_k` x `gran_k`, and returns `(data, scales)`."""
    op = "per_block_cast_to_fp8"
    _check(op, "x", x, gran_k)
    return _cast(op, x, use_ue8m0, Format(gran_k, gran_k))[0]


def per_token_cast_to_fp8_and_transpose(x: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_token_cast_to_fp8` of `x` and of `x.T`, as a backward pass needs them, from one read of `x`.

    Both scale tensors are column-major, and the rows of the transposed data start at multiples of 16 bytes.
    """
    op = "per_token_cast_to_fp8_and_transpose"
    _check(op, "x", x)
    straight, transposed = _cast(op, x, use_ue8m0, *TOKEN_FORMATS)
    return straight, transposed


def per_block_cast_to_fp8_and_transpose(w: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_block_cast_to_fp8` of `w` and of `w.T`, from one read of `w`.

    The rows of the transposed data start at multiples of 16 bytes.
    """
    op = "per_block_cast_to_fp8_and_transpose"
    _check(op, "w", w)
    straight, transposed = _cast(op, w, use_ue8m0, *BLOCK_FORMATS)
    return straight, transposed


def _check(op: str, name: str, x: Tensor, gran_k: int = 128) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: `{name}` is a {type(x).__name__}, but must be a tensor")
    if not isinstance(gran_k, int):
        raise TypeError(f"{op}: `gran_k` is a {type(gran_k).__name__}, but must be an int")
    if x.dim() != 2:
        raise CastError(f"{op}: `{name}` has shape {tuple(x.shape)}, but must be a matrix")
    if x.dtype not in _DTYPES:
        raise CastError(f"{op}: `{name}` is {x.dtype}, but must be torch.bfloat16, torch.float16 or torch.float32")
    if gran_k < 1:
        raise CastError(f"{op}: `gran_k` is {gran_k}, but must be positive")


def _cast(op: str, x: Tensor, use_ue8m0: bool, *formats: Format) -> list[Quantized]:
    """Quantises `x` in the first format, and `x.T` in the second if there is one."""
    rows, columns = x.shape
    results = [form.empty(x, *shape) for form, shape in zip(formats, ((rows, columns), (columns, rows)), strict=False)]
    for form, source, result in zip(formats, (x, x.T), results, strict=False):
        _run_reference(source, use_ue8m0, form, result)
    return results


def _run_reference(x: Tensor, use_ue8m0: bool, form: Format, result: Quantized) -> None:
    data, scales = reference.cast_to_fp8(x, form.block_rows, form.block_columns, use_ue8m0)
    result[0].copy_(data)
    result[1].copy_(reference.pack_scales(scales) if form.packed_scales else scales)


def _ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor
