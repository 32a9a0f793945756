"""Casts to block-scaled FP8. On a Hopper GPU each is one kernel that reads its input once."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.quantize import BLOCK_LENGTHS, spec
from deep_gemm.configs.tiles import TILE_SIZE
from deep_gemm.ops.library import operator
from deep_gemm.reference import quantize as reference
from deep_gemm.reference.quantize import CastError
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, make_plan

Quantized = tuple[Tensor, Tensor]

_SPECS = {torch.bfloat16: spec("bf16"), torch.float16: spec("fp16"), torch.float32: spec("fp32")}
_TMA_ALIGNMENT = 16  # Bytes.

_plans: dict[tuple[object, ...], Plan] = settings.plan_cache()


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
    return _one_way(x, use_ue8m0, 1, gran_k, column_major_scales, use_packed_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [K, N] in blocks of `gran_k` x 1, and returns `(data, scales)`. `gran_k` must divide K."""
    op = "per_channel_cast_to_fp8"
    _check(op, "x", x, gran_k)
    if x.shape[0] % gran_k:
        raise CastError(f"{op}: `x` has {x.shape[0]} rows, but needs a multiple of `gran_k` = {gran_k}")
    return _one_way(x, use_ue8m0, gran_k, 1)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [N, K] in blocks of `gran_k` x `gran_k`, and returns `(data, scales)`."""
    _check("per_block_cast_to_fp8", "x", x, gran_k)
    return _one_way(x, use_ue8m0, gran_k, gran_k)


def per_token_cast_to_fp8_and_transpose(x: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_token_cast_to_fp8` of `x` and of `x.T`, as a backward pass needs them, from one read of `x`.

    Both scale tensors are column-major, and the rows of the transposed data start at multiples of 16 bytes.
    """
    _check("per_token_cast_to_fp8_and_transpose", "x", x)
    return _both_ways(x, use_ue8m0, square_blocks=False)


def per_block_cast_to_fp8_and_transpose(w: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_block_cast_to_fp8` of `w` and of `w.T`, from one read of `w`.

    The rows of the transposed data start at multiples of 16 bytes.
    """
    _check("per_block_cast_to_fp8_and_transpose", "w", w)
    return _both_ways(w, use_ue8m0, square_blocks=True)


def _check(op: str, name: str, x: Tensor, gran_k: int = 128) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: `{name}` is a {type(x).__name__}, but must be a tensor")
    if not isinstance(gran_k, int):
        raise TypeError(f"{op}: `gran_k` is a {type(gran_k).__name__}, but must be an int")
    if x.dim() != 2:
        raise CastError(f"{op}: `{name}` has shape {tuple(x.shape)}, but must be a matrix")
    if x.dtype not in _SPECS:
        raise CastError(f"{op}: `{name}` is {x.dtype}, but must be torch.bfloat16, torch.float16 or torch.float32")
    if gran_k < 1:
        raise CastError(f"{op}: `gran_k` is {gran_k}, but must be positive")


def _one_way(
    x: Tensor, use_ue8m0: bool, block_rows: int, block_columns: int, column_major: bool = False, packed: bool = False
) -> Quantized:
    cast = _cast.traced if torch.compiler.is_compiling() else _cast.eager
    return cast(x, bool(use_ue8m0), block_rows, block_columns, bool(column_major), bool(packed))


def _both_ways(x: Tensor, use_ue8m0: bool, square_blocks: bool) -> tuple[Quantized, Quantized]:
    # torch.compile specialises on whether a tensor is contiguous, so a pitch that is padded for some row counts and
    # not for others would make it compile twice.
    always_pad = torch.compiler.is_compiling()
    cast = _cast_and_transpose.traced if always_pad else _cast_and_transpose.eager
    data, scales, data_t, scales_t = cast(x, bool(use_ue8m0), square_blocks, always_pad)
    return (data, scales), (data_t, scales_t)


class _Format(NamedTuple):
    """The blocks of a quantised matrix, and how its two tensors lie in memory."""

    block_rows: int
    block_columns: int
    column_major_scales: bool
    packed_scales: bool

    def empty(self, x: Tensor, rows: int, columns: int, pitch: int) -> Quantized:
        """Uninitialised data and scales on the device of `x`. Sizes may be symbolic."""
        block_rows, block_columns, column_major, packed = self
        data = x.new_empty_strided((rows, columns), (pitch, 1), dtype=torch.float8_e4m3fn)
        height, width = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
        width, dtype = (ceil_div(width, 4), torch.int32) if packed else (width, torch.float32)
        strides = (1, align(height, 4)) if column_major else (width, 1)
        return data, x.new_empty_strided((height, width), strides, dtype=dtype)


_TOKENS = _Format(1, 128, column_major_scales=True, packed_scales=False)
_SQUARES = _Format(128, 128, column_major_scales=False, packed_scales=False)


def _empty(
    x: Tensor, use_ue8m0: bool, block_rows: int, block_columns: int, column_major: bool, packed: bool
) -> Quantized:
    rows, columns = x.shape
    return _Format(block_rows, block_columns, column_major, packed).empty(x, rows, columns, columns)


def _empty_pair(x: Tensor, use_ue8m0: bool, square_blocks: bool, always_pad: bool) -> tuple[Tensor, ...]:
    form = _SQUARES if square_blocks else _TOKENS
    rows, columns = x.shape
    pitch = align(rows + 1, TILE_SIZE) if always_pad else align(rows, _TMA_ALIGNMENT)
    return form.empty(x, rows, columns, columns) + form.empty(x, columns, rows, pitch)


@operator("cast_to_fp8", fake=_empty)
def _cast(
    x: Tensor, use_ue8m0: bool, block_rows: int, block_columns: int, column_major: bool, packed: bool
) -> tuple[Tensor, Tensor]:
    form = _Format(block_rows, block_columns, column_major, packed)
    rows, columns = x.shape
    outputs = form.empty(x, rows, columns, columns)
    _fill(x, use_ue8m0, form, outputs)
    return outputs


@operator("cast_to_fp8_and_transpose", fake=_empty_pair)
def _cast_and_transpose(
    x: Tensor, use_ue8m0: bool, square_blocks: bool, always_pad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    data, scales, data_t, scales_t = outputs = _empty_pair(x, use_ue8m0, square_blocks, always_pad)
    _fill(x, use_ue8m0, _SQUARES if square_blocks else _TOKENS, outputs)
    return data, scales, data_t, scales_t


def _fill(x: Tensor, use_ue8m0: bool, form: _Format, outputs: tuple[Tensor, ...]) -> None:
    """`outputs` holds the data and scales of `x`, and then those of `x.T` if they are wanted."""
    if not (device.runs_kernels("cast_to_fp8", x.device) and _fits_tiles(form)):
        for matrix, data, scales in zip((x, x.T), outputs[::2], outputs[1::2], strict=False):
            values, factors = reference.cast_to_fp8(matrix, form.block_rows, form.block_columns, use_ue8m0)
            data.copy_(values)
            scales.copy_(reference.pack_scales(factors) if form.packed_scales else factors)
        return

    (rows, columns), (row_stride, column_stride) = x.shape, x.stride()
    if rows == 0 or columns == 0:
        return
    # The kernel reads along rows. Given a column-major `x` it reads `x.T`, and its two outputs trade places.
    flipped = row_stride == 1 and column_stride != 1
    if flipped:
        rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride

    index = x.device.index or 0
    key = index, x.dtype, use_ue8m0, form, len(outputs) // 2, flipped
    plan = _plans.get(key) or _plans.setdefault(key, _plan(*key))
    tiles = ceil_div(rows, TILE_SIZE) * ceil_div(columns, TILE_SIZE)
    arguments = [x.data_ptr(), rows, columns, row_stride, column_stride, tiles]
    for output in outputs:
        arguments += output.data_ptr(), *output.stride()
    plan.launch(device.current_stream(index), *arguments)


def _fits_tiles(form: _Format) -> bool:
    length = max(form.block_rows, form.block_columns)
    if length in BLOCK_LENGTHS:
        return True
    warnings.warn(
        f"the FP8 casts have kernels for `gran_k` in {BLOCK_LENGTHS}, so {length} runs as slow plain PyTorch",
        device.ReferenceWarning,
        stacklevel=5,
    )
    return False


def _plan(index: int, dtype: torch.dtype, use_ue8m0: bool, form: _Format, casts: int, flipped: bool) -> Plan:
    """The launch takes six arguments for the source, then the address and both strides of every output tensor."""
    values: dict[str, int | Arg] = {
        "source.address": Arg(0, multiple_of=dtype.itemsize),
        "source.rows": Arg(1),
        "source.columns": Arg(2),
        "source.row_stride": Arg(3, times=dtype.itemsize),
        "source.column_stride": Arg(4, times=dtype.itemsize),
        "tile_counts.down": Arg(1, per=TILE_SIZE),
        "tile_counts.across": Arg(2, per=TILE_SIZE),
    }
    length, width = max(form.block_rows, form.block_columns), min(form.block_rows, form.block_columns)
    for number in range(casts):
        data, pitch, _, scales, row_stride, column_stride = (Arg(6 * (number + 1) + offset) for offset in range(6))
        transposed = flipped != (number == 1)
        # The kernel takes square blocks to run along the source's columns, which are the rows of a transposed output.
        along_output_rows = transposed if length == width else form.block_rows == 1
        output: dict[str, int | Arg] = {
            "data.address": data,
            "data.pitch": pitch,
            "scales.address": scales,
            "scales.line_stride": row_stride if along_output_rows else column_stride,
            "scales.segment_stride": column_stride if along_output_rows else row_stride,
            "scales.along_rows": along_output_rows != transposed,
            "scales.length_log2": length.bit_length() - 1,
            "scales.width_log2": width.bit_length() - 1,
            "scales.power_of_two": use_ue8m0,
            "scales.packed": form.packed_scales,
        }
        values |= {f"{'transposed' if transposed else 'straight'}.{path}": value for path, value in output.items()}
    return make_plan(_SPECS[dtype], index, values, grid=(Arg(5),))
