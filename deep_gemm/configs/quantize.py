"""The cast to block-scaled FP8: one kernel for each input type."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs.launch import Launch, Values, View, count_blocks, product, times, under
from deep_gemm.configs.tiles import DESTINATION, SOURCE, TILE_COUNTS, TILE_SIZE, patches_across, tile_threads
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

# A block is made of whole patches, and a tile of whole blocks.
BLOCK_LENGTHS = (8, 16, 32, 64, 128)

_SCALES = Struct.of(
    address=POINTER,
    line_stride=INT64,
    segment_stride=INT64,
    along_rows=INT32,
    length_log2=INT32,
    width_log2=INT32,
    power_of_two=INT32,
    packed=INT32,
)
_OUTPUT = Struct.of(data=DESTINATION, scales=_SCALES)
_PARAMS = Struct.of(source=SOURCE, tile_counts=TILE_COUNTS, straight=_OUTPUT, transposed=_OUTPUT)
_ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
_ELEMENTS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


class Blocks(NamedTuple):
    """What shares a scale. `packed` scales are exponents, four to an int32."""

    rows: int
    columns: int
    power_of_two: bool = False
    packed: bool = False


def spec(element: str) -> KernelSpec:
    """`element` is "bf16", "fp16" or "fp32"."""
    element_bytes = _ELEMENT_BYTES[element]
    return KernelSpec(
        name=f"cast_{element}_to_fp8",
        headers=("deep_gemm/quantize/cast.cuh",),
        template="quantize::Cast",
        config=(("Words", f"quantize::{element.capitalize()}Words"),),
        params=_PARAMS,
        threads=tile_threads(element_bytes),
        shared_bytes=TILE_SIZE * TILE_SIZE + patches_across(element_bytes) * (TILE_SIZE + 4) * 4,
    )


def launch(
    x: View, blocks: Blocks, cast: tuple[View, View], cast_of_transpose: tuple[View, View] | None = None
) -> Launch:
    """Writes the data and scales of `x`, and those of `x.T` if asked. One size of `x` may vary."""
    # The kernel reads along rows. Given a column-major `x` it reads `x.T`, and its two outputs trade places.
    flipped = x.strides[0] == 1 and x.strides[1] != 1
    (rows, columns), (row_stride, column_stride) = (x.shape[::-1], x.strides[::-1]) if flipped else (x.shape, x.strides)
    down, across = count_blocks(rows, TILE_SIZE), count_blocks(columns, TILE_SIZE)
    values: Values = {
        "source.address": x.address._replace(multiple_of=x.itemsize),
        "source.rows": rows,
        "source.columns": columns,
        "source.row_stride": times(row_stride, x.itemsize),
        "source.column_stride": times(column_stride, x.itemsize),
        "tile_counts.down": down,
        "tile_counts.across": across,
        **_output(*cast, blocks, flipped),
        **(_output(*cast_of_transpose, blocks, not flipped) if cast_of_transpose else {}),
    }
    return Launch(spec(_ELEMENTS[x.dtype]), values, (product(down, across),))


def _output(data: View, scales: View, blocks: Blocks, transposed: bool) -> Values:
    length, width = max(blocks[:2]), min(blocks[:2])
    # The kernel takes square blocks to run along the source's columns, which are the rows of a transposed output.
    along_output_rows = transposed if length == width else blocks.rows == 1
    line_stride, segment_stride = scales.strides if along_output_rows else scales.strides[::-1]
    values: Values = {
        "data.address": data.address,
        "data.pitch": data.strides[0],
        "scales.address": scales.address,
        "scales.line_stride": line_stride,
        "scales.segment_stride": segment_stride,
        "scales.along_rows": along_output_rows != transposed,
        "scales.length_log2": length.bit_length() - 1,
        "scales.width_log2": width.bit_length() - 1,
        "scales.power_of_two": blocks.power_of_two,
        "scales.packed": blocks.packed,
    }
    return under("transposed" if transposed else "straight", values)


def all_specs() -> list[KernelSpec]:
    return [spec(element) for element in _ELEMENT_BYTES]
