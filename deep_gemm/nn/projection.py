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
    """Operands are the results of `nn.training.casts`. Rows that belong to no expert are neither read nor written."""

    def __init__(self, data: Tensor, scales: Tensor | None, form: Form, ends: Tensor) -> None:
        self._data, self._scales, self._form, self._ends = data, scales, form, ends
        _, self._n, self._k = shape_of(data, scales, form.format)
        self._part_rows = self._n // form.parts

    def forward(self, x: Quantized, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in BF16, with the parts one after another."""
        data, scales, format = self._data, self._scales, self._form.format
        if scales is None:
            (data, scales), format = self._cast(transposed=False), "e4m3"
        a, y = (x[0][:, : self._k], x[1]), x[0].new_empty((x[0].shape[0], self._n), dtype=torch.bfloat16)
        if self._form.parts == 1 or self._part_rows % BLOCK == 0 or scales.shape[1] == self._n:
            self._multiply(a, data, scales, format, bias, y)
            return y
        for part in range(self._form.parts):  # A GEMM knows only evenly spaced blocks.
            own_data, own_scales, own_y = (self._part(tensor, part) for tensor in (data, scales, y))
            self._multiply(a, own_data, own_scales, format, None if bias is None else self._part(bias, part), own_y)
        return y

    def input_gradient(self, grad: Quantized) -> Tensor:
        """`grad @ weight` in BF16."""
        result = grad[0].new_empty((grad[0].shape[0], self._k), dtype=torch.bfloat16)
        data, scales = self._cast(transposed=True)
        self._multiply(grad, data, scales, "e4m3", None, result)
        return result

    def weight_gradient(self, grad: Quantized, x: Quantized) -> Tensor:
        """`grad.T @ x`, as the weight orders its rows."""
        return self._sum(grad, (x[0][: self._k], x[1]), self._data.dtype, self._form.interleaved)

    def bias_gradient(self, grad: Quantized, dtype: torch.dtype) -> Tensor:
        """A bias is a weight whose input is 1. Eight such inputs make the narrowest rows that TMA can store."""
        data, scales = grad
        ones = data.new_full((8, data.shape[1]), _ONE, dtype=torch.uint8).view(data.dtype)
        return self._sum(grad, (ones, scales.new_ones((1, scales.shape[1]))), dtype, False)[..., 0].contiguous()

    def _cast(self, transposed: bool) -> Quantized:
        op, format, _, parts, interleaved = self._form
        return weights.cast(self._data, self._scales, format, parts, interleaved, transposed, op)

    def _multiply(
        self, a: Quantized, data: Tensor, scales: Tensor, format: str, bias: Tensor | None, d: Tensor
    ) -> None:
        products.product(*a, data, scales, format, bias, self._ends, d, self._form.total_experts, self._form.op)

    def _sum(self, grad: Quantized, x: Quantized, dtype: torch.dtype, interleaved: bool) -> Tensor:
        result = x[0].new_empty((self._ends.shape[0], self._n, x[0].shape[0]), dtype=dtype)
        parts = self._form.parts if interleaved or self._part_rows % BLOCK else 1
        rows = self._n // parts
        for part in range(parts):
            first = part * ceil_div(rows, BLOCK) * BLOCK
            d = result if parts == 1 else result[:, part::parts] if interleaved else self._part(result, part)
            data, scales = grad[0][first : first + rows], grad[1][first : first + rows]
            products.weight_gradient(data, scales, *x, self._ends, d, self._form.op)
        return result

    def _part(self, x: Tensor, part: int) -> Tensor:
        size = x.shape[1] // self._form.parts
        return x[:, part * size : (part + 1) * size]
