"""The cast of all experts' weights, or of their transposes: see `training/weights.cuh`."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import training as kernels
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import Mxfp4
from deep_gemm.configs.launch import Arg, under
from deep_gemm.configs.params import BLOCK, scales_values
from deep_gemm.nn.scales import shape_of
from deep_gemm.nn.training.launching import launch
from deep_gemm.ops import expert_weights, mxfp4
from deep_gemm.ops.call import Call, dtype_name, no_range
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import aligned_copy, has_aligned_rows
from deep_gemm.reference import training as reference
from deep_gemm.runtime.results import Result, empty, fake_of


def _results(
    w: Tensor, scale_w: Tensor | None, format_w: str, parts: int, interleaved: bool, transposed: bool, op: str
) -> list[Result]:
    experts, n, k = shape_of(w, scale_w, format_w)
    down, across = parts * ceil_div(n // parts, BLOCK), ceil_div(k, BLOCK)
    values, blocks = ((k, down * BLOCK), (across, down)) if transposed else ((n, k), (down, across))
    return [
        Result("data", (experts, *values), torch.float8_e4m3fn),
        Result("scales", (experts, *blocks), torch.float32),
    ]


@operation("experts_cast_weights", fake=fake_of(_results), ranges=no_range)
def cast(
    call: Call,
    w: Tensor,
    scale_w: Tensor | None,
    format_w: str,
    parts: int,
    interleaved: bool,
    transposed: bool,
    op: str,
) -> tuple[Tensor, Tensor]:
    """The rows of `w` are `parts` runs, or alternate between that many, and each part starts a new block.

    The straight result is laid out as a checkpoint is. In the transposed one, zeros fill each part's last block.
    """
    results = _results(*call.args)
    if not call.on_gpu:
        data, scales = empty(w, results)
        source = w if scale_w is None else expert_weights.for_reference(call, "w")
        reference.cast_weights(source, parts, interleaved, transposed, data, scales)
        return data, scales
    if scale_w is not None and not has_aligned_rows(w):
        return cast(aligned_copy(w), *call.args[1:])

    experts, n, k = shape_of(w, scale_w, format_w)
    rows, unit_rows = n // parts, Mxfp4.unit_rows if mxfp4.k_of(format_w) else 1
    down, across = ceil_div(rows, BLOCK), ceil_div(k, BLOCK)
    _, height, pitch = results[0].shape
    expert, row, column = (stride * w.itemsize for stride in w.stride()[:3])
    part, row = (row, parts * row) if interleaved else (rows // unit_rows * row, row)
    # For each of the source's dimensions: its size, its stride and that of its scales.
    first, second = (rows, row, 1 if transposed else across), (k, column, parts * down if transposed else 1)
    flipped = scale_w is None and row < column  # The kernel reads along rows, so it takes such a source's transpose.
    first, second = (second, first) if flipped else (first, second)
    values = {
        **under("source", {"rows": first[0], "columns": second[0], "row_stride": first[1], "column_stride": second[1]}),
        **under("source_strides", {"expert": expert, "part": part}),
        **under("data_strides", {"expert": height * pitch, "part": down * BLOCK if transposed else rows * k}),
        **under("scale_strides", {"expert": parts * down * across, "part": down if transposed else down * across}),
        "source.address": Arg("w"),
        "data.address": Arg("data"),
        "data.pitch": pitch,
        "scales": Arg("scales"),
        "scale_down": first[2],
        "scale_across": second[2],
        "transposes": transposed != flipped,
        "pads": transposed,
    }
    if scale_w is not None:
        values |= under("row_scales" if scale_w.shape[1] == n else "block_scales", scales_values(call.view("scale_w")))
    return launch(call, kernels.CAST_WEIGHTS[dtype_name(w.dtype)], values, (down * across, parts, experts), results)  # type: ignore[no-any-return]
