"""One weight of every expert, and the three products in which it takes part."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.nn.scales import shape_of
from deep_gemm.nn.training import products, weights
from deep_gemm.ops.quantize import Quantized

_ONE = 0x38  # In E4M3.


class Form(NamedTuple):
    """What is known of a weight beside its tensors."""

    op: str  # What errors call the layer.
    format: str  # As an operation takes it. Only a frozen weight has scales.
    total_experts: int
    parts: int = 1  # 2 for gates and up values, which each start a block of scales.
    interleaved: bool = False  # Whether their rows alternate.


class Projection:
    """Operands are the results of `nn.training.casts`. Rows that belong to no expert are not read.

    In a result they hold anything, or zeros with `zero_tail`.
    """

    def __init__(self, data: Tensor, scales: Tensor | None, form: Form, ends: Tensor, zero_tail: bool = False) -> None:
        self._data, self._scales, self._form, self._ends, self._zero_tail = data, scales, form, ends, zero_tail
        _, self._n, self._k = shape_of(data, scales, form.format)
        self._part_rows = self._n // form.parts

    def forward(self, x: Quantized, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in BF16, with the parts one after another."""
        data, scales, format = self._data, self._scales, self._form.format
        if scales is None:
            (data, scales), format = self._cast(transposed=False), "e4m3"
        evenly_spaced = self._part_rows % BLOCK == 0 or scales.shape[1] == self._n  # A GEMM knows no other scales.
        parts = 1 if evenly_spaced else self._form.parts
        return self._multiply((_narrow(x[0], 1, 0, self._k), x[1]), data, scales, format, bias, parts)

    def input_gradient(self, grad: Quantized) -> Tensor:
        """`grad @ weight` in BF16."""
        return self._multiply(grad, *self._cast(transposed=True), "e4m3", None, 1)

    def weight_gradient(self, grad: Quantized, x: Quantized) -> Tensor:
        """`grad.T @ x`, as the weight orders its rows."""
        return self._sum(grad, _rows(x, 0, self._k), self._data.dtype, self._form.interleaved)

    def bias_gradient(self, grad: Quantized, dtype: torch.dtype) -> Tensor:
        """A bias is a weight whose input is 1. Eight such inputs make the narrowest rows that TMA can store."""
        data, scales = grad
        ones = data.new_full((8, data.shape[1]), _ONE, dtype=torch.uint8).view(data.dtype)
        return self._sum(grad, (ones, scales.new_ones((scales.shape[1], 8)).T), dtype, False)[..., 0].contiguous()

    def _cast(self, transposed: bool) -> Quantized:
        op, format, _, parts, interleaved = self._form
        return weights.cast(self._data, self._scales, format, parts, interleaved, transposed, op)

    def _multiply(
        self, a: Quantized, data: Tensor, scales: Tensor, format: str, bias: Tensor | None, parts: int
    ) -> Tensor:
        options = parts, self._form.total_experts, self._zero_tail, self._form.op
        return products.product(*a, data, scales, format, bias, self._ends, *options)

    def _sum(self, grad: Quantized, x: Quantized, dtype: torch.dtype, interleaved: bool) -> Tensor:
        result = x[0].new_empty((self._ends.shape[0], self._n, x[0].shape[0]), dtype=dtype)
        parts = self._form.parts if interleaved or self._part_rows % BLOCK else 1
        rows = self._n // parts
        for part in range(parts):
            first = part * ceil_div(rows, BLOCK) * BLOCK
            d = result[:, part::parts] if interleaved else products.part_of(result, part, parts)
            products.weight_gradient(*_rows(grad, first, rows), *x, self._ends, d, self._form.op)
        return result


def _rows(x: Quantized, first: int, count: int) -> Quantized:
    return _narrow(x[0], 0, first, count), _narrow(x[1], 0, first, count)


def _narrow(x: Tensor, dim: int, first: int, count: int) -> Tensor:
    """The host's time limits a small step, so a whole tensor gets no view."""
    return x if count == x.shape[dim] else x.narrow(dim, first, count)
