"""The casts of an expert's rows: see `training/tile_cast.cuh`. One that is not wanted has no elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs import training as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.epilogues import activation_values
from deep_gemm.configs.launch import Arg, Values, under
from deep_gemm.configs.params import BLOCK
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.nn.training.launching import addresses, launch
from deep_gemm.ops import activations
from deep_gemm.ops.call import Call, no_range
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import dense_copy, has_aligned_rows
from deep_gemm.reference import training as reference
from deep_gemm.runtime.results import Result, empty, fake_of


def _rows(rows: int, tiles: int) -> list[Result]:
    """A cast's results are named for the kernel's parameters that point to them."""
    scales = Result("rows.scales", (rows, tiles), torch.float32, (1, align(rows, 4)))
    return [Result("rows.data", (rows, tiles * BLOCK), torch.float8_e4m3fn), scales]


def _columns(name: str, blocks: Tensor, tiles: int) -> list[Result]:
    count, width = blocks.shape[0], tiles * BLOCK
    scales = Result(f"{name}.scales", (width, count), torch.float32, (1, width))
    return [Result(f"{name}.data", (width, count * BLOCK), torch.float8_e4m3fn), scales]


def _launch(call: Call, spec: KernelSpec, width: int, given: Values, results: list[Result]) -> Any:
    values = {**given, **{each.name: Arg(each.name) for each in results if 0 not in each.shape}}
    for data, scales in zip(results[0::2], results[1::2], strict=False):
        name, (height, length) = data.name.removesuffix(".data"), data.shape
        sizes = (
            {"width": length, "scale_pitch": scales.strides[1]}
            if name == "rows"
            else {"width": height, "length": length}
        )
        values |= under(name, sizes)
    values |= under("tiling", {"blocks": Arg("blocks"), "columns": width})
    return launch(call, spec, values, (len(call["blocks"]) * ceil_div(width, BLOCK),), results)


def _filled(like: Tensor, results: list[Result], values: Sequence[Tensor]) -> Any:
    return tuple(x.copy_(value) if x.numel() else x for x, value in zip(empty(like, results), values, strict=True))


def _gathered(
    x: Tensor, blocks: Tensor, sources: Tensor | None, _: object, rows: bool, columns: bool, op: str
) -> list[Result]:
    count, tiles = (x if sources is None else sources).shape[0], ceil_div(x.shape[1], BLOCK)
    return [*_rows(count, tiles if rows else 0), *_columns("columns", blocks, tiles if columns else 0)]


@operation("experts_gather", fake=fake_of(_gathered), ranges=no_range)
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
    results = _gathered(*call.args)
    if not call.on_gpu:
        return _filled(x, results, reference.gather(x, blocks, sources, factors))  # type: ignore[no-any-return]
    if not has_aligned_rows(x):
        return gather(dense_copy(x), *call.args[1:])
    values: Values = {**addresses(call, "x", "sources", "factors"), "row_bytes": 2 * x.stride(0)}
    return _launch(call, kernels.GATHER, x.shape[1], values, results)  # type: ignore[no-any-return]


def _activated(pre: Tensor, blocks: Tensor, activation: Sequence[float]) -> list[Result]:
    return _rows(pre.shape[0], ceil_div(pre.shape[1] // (1 + activations.unpack(activation).gated), BLOCK))


@operation("experts_activate", label="fp8_experts", fake=fake_of(_activated), ranges=no_range)
def activate(call: Call, pre: Tensor, blocks: Tensor, activation: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Casts the activation of the first product by rows."""
    results, constants = _activated(*call.args), activations.unpack(activation)
    if not call.on_gpu:
        return _filled(pre, results, reference.activate(pre, constants))  # type: ignore[no-any-return]
    values = {"pre": Arg("pre"), **under("activation", activation_values(constants))}
    inner = pre.shape[1] // (1 + constants.gated)
    return _launch(call, kernels.ACTIVATE[constants.gated], inner, values, results)  # type: ignore[no-any-return]


def _differentiated(
    pre: Tensor,
    grad: Tensor,
    blocks: Tensor,
    factors: Tensor,
    activation: Sequence[float],
    rows: bool,
    columns: bool,
    activated: bool,
) -> list[Result]:
    count, tiles = grad.shape[0], ceil_div(grad.shape[1], BLOCK)
    both = tiles * (1 + activations.unpack(activation).gated)
    return [
        *_rows(count, both if rows else 0),
        *_columns("columns", blocks, both if columns else 0),
        *_columns("activated", blocks, tiles if activated else 0),
        Result("dots", (count, tiles), torch.float32),
    ]


@operation("experts_activate_backward", label="fp8_experts", fake=fake_of(_differentiated), ranges=no_range)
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
    results, constants = _differentiated(*call.args), activations.unpack(activation)
    if not call.on_gpu:
        return _filled(pre, results, reference.activate_backward(pre, grad, blocks, factors, constants))  # type: ignore[no-any-return]
    values = {**addresses(call, "pre", "grad", "factors"), **under("activation", activation_values(constants))}
    return _launch(call, kernels.ACTIVATE_BACKWARD[constants.gated], grad.shape[1], values, results)  # type: ignore[no-any-return]
