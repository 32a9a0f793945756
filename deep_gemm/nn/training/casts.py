"""The casts of an expert's rows: see `training/tile_cast.cuh`. One that is not wanted has no elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs import training as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.epilogues import activation_values
from deep_gemm.configs.launch import under
from deep_gemm.configs.params import BLOCK
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.nn.training.launching import launch
from deep_gemm.ops import activations
from deep_gemm.ops.call import Call
from deep_gemm.ops.operation import operation
from deep_gemm.ops.quantize import Quantized
from deep_gemm.ops.strides import dense_copy, has_aligned_rows
from deep_gemm.reference import training as reference


def _rows(like: Tensor, rows: int, tiles: int) -> Quantized:
    scales = like.new_empty_strided((rows, tiles), (1, align(rows, 4)), dtype=torch.float32)
    return like.new_empty((rows, tiles * BLOCK), dtype=torch.float8_e4m3fn), scales


def _columns(blocks: Tensor, tiles: int) -> Quantized:
    count, lines = blocks.shape[0], tiles * BLOCK
    scales = blocks.new_empty_strided((lines, count), (1, lines), dtype=torch.float32)
    return blocks.new_empty((tiles * BLOCK, count * BLOCK), dtype=torch.float8_e4m3fn), scales


def _launch(call: Call, spec: KernelSpec, width: int, values: dict[str, Any], **casts: Sequence[Tensor]) -> None:
    for name, (data, scales) in casts.items():
        if data.numel():
            values |= {f"{name}.data": data, f"{name}.scales": scales}
            if name == "rows":
                values |= {"rows.width": data.shape[1], "rows.scale_pitch": scales.stride(1)}
            else:
                values |= {f"{name}.width": len(data), f"{name}.length": data.shape[1]}
    values |= {"tiling.blocks": call["blocks"], "tiling.columns": width}
    launch(call, spec, values, (len(call["blocks"]) * ceil_div(width, BLOCK),))


def _fill(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for output, result in zip(outputs, results, strict=True):
        if output.numel():
            output.copy_(result)


def _gathered(
    x: Tensor,
    blocks: Tensor,
    sources: Tensor | None,
    factors: Tensor | None,
    rows: bool,
    columns: bool,
    op: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, tiles = (x if sources is None else sources).shape[0], ceil_div(x.shape[1], BLOCK)
    return *_rows(x, count, tiles if rows else 0), *_columns(blocks, tiles if columns else 0)


@operation("experts_gather", fake=_gathered)
def gather(
    call: Call,
    x: Tensor,
    blocks: Tensor,
    sources: Tensor | None,
    factors: Tensor | None,
    rows: bool,
    columns: bool,
    op: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Casts `x[sources]`, which is BF16, by rows; and its product with `factors` by columns."""
    outputs = _gathered(*call.args)
    if not call.on_gpu:
        _fill(outputs, reference.gather(x, blocks, sources, factors))
        return outputs
    x = x if has_aligned_rows(x) else dense_copy(x)
    values = {"x": x, "row_bytes": 2 * x.stride(0), "sources": sources, "factors": factors}
    _launch(call, kernels.GATHER, x.shape[1], values, rows=outputs[:2], columns=outputs[2:])
    return outputs


def _activated(pre: Tensor, blocks: Tensor, activation: Sequence[float]) -> tuple[Tensor, Tensor]:
    return _rows(pre, pre.shape[0], ceil_div(pre.shape[1] // (1 + activations.unpack(activation).gated), BLOCK))


@operation("experts_activate", label="fp8_experts", fake=_activated)
def activate(call: Call, pre: Tensor, blocks: Tensor, activation: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Casts the activation of the first product by rows."""
    outputs, constants = _activated(*call.args), activations.unpack(activation)
    if not call.on_gpu:
        _fill(outputs, reference.activate(pre, constants))
        return outputs
    values = {"pre": pre, **under("activation", activation_values(constants))}
    _launch(call, kernels.ACTIVATE[constants.gated], pre.shape[1] // (1 + constants.gated), values, rows=outputs)
    return outputs


def _differentiated(
    pre: Tensor,
    grad: Tensor,
    blocks: Tensor,
    factors: Tensor,
    activation: Sequence[float],
    rows: bool,
    columns: bool,
    activated: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    count, tiles = grad.shape[0], ceil_div(grad.shape[1], BLOCK)
    both = tiles * (1 + activations.unpack(activation).gated)
    return (
        *_rows(pre, count, both if rows else 0),
        *_columns(blocks, both if columns else 0),
        *_columns(blocks, tiles if activated else 0),
        factors.new_empty((count, tiles)),
    )


@operation("experts_activate_backward", label="fp8_experts", fake=_differentiated)
def activate_backward(
    call: Call,
    pre: Tensor,
    grad: Tensor,
    blocks: Tensor,
    factors: Tensor,
    activation: Sequence[float],
    rows: bool,
    columns: bool,
    activated: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Given `factors * grad` as the activation's gradient, casts that of `pre` both ways and the activation by columns.

    The rows of the last result add up to the gradients of `factors`.
    """
    outputs, constants = _differentiated(*call.args), activations.unpack(activation)
    if not call.on_gpu:
        _fill(outputs, reference.activate_backward(pre, grad, blocks, factors, constants))
        return outputs
    tensors = {"pre": pre, "grad": grad, "factors": factors, "dots": outputs[6]}
    values = {**tensors, **under("activation", activation_values(constants))}
    casts = {"rows": outputs[:2], "columns": outputs[2:4], "activated": outputs[4:6]}
    _launch(call, kernels.ACTIVATE_BACKWARD[constants.gated], grad.shape[1], values, **casts)
    return outputs
