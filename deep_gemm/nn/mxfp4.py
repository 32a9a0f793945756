"""What a linear layer does differently when its weight is a result of `prepare_mxfp4`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4
from deep_gemm.ops.gemm.dense import product
from deep_gemm.ops.quantize import per_block_cast_to_fp8_and_transpose, per_token_cast_to_fp8


class Mxfp4Linear(torch.autograd.Function):
    """Takes the weight's own tensors, so that autograd notices a reload between the two passes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, units: Tensor, row_scales: Tensor, k: int, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(units, row_scales)
        ctx.k, ctx.dtypes = k, (x.dtype, None if bias is None else bias.dtype)
        weight = Mxfp4Weight(units, row_scales, k)
        return product(per_token_cast_to_fp8(x, column_major_scales=True), weight, dtype, None, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (units, row_scales), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            # The weight's scales change along this sum, so it needs other blocks. Powers of two do not round its codes.
            values = Mxfp4Weight(units, row_scales, ctx.k).dequantize()
            _, transposed = per_block_cast_to_fp8_and_transpose(values, use_ue8m0=True)
            grad_x = product(per_token_cast_to_fp8(grad, column_major_scales=True), transposed, x_dtype, (1, 128, 128))
        if ctx.needs_input_grad[1]:
            grad_bias = grad.sum(dim=0, dtype=torch.float32).to(bias_dtype)
        return grad_x, grad_bias, None, None, None, None


def moved(weight: Mxfp4Weight, move: Callable[[Tensor], Tensor]) -> Mxfp4Weight:
    return Mxfp4Weight(move(weight._units), move(weight._row_scales), weight.shape[-1])


def loaded(label: str, weight: Mxfp4Weight, codes: Tensor | None, scales: Tensor | None, assign: bool) -> Mxfp4Weight:
    """The weight with a checkpoint's values: itself, unless `assign` asks for a new one on their device."""
    if codes is None or scales is None:
        raise InputError(f"{label} is MXFP4, so its codes and its scales must be loaded together")
    out = Mxfp4Weight.empty(weight.shape, codes.device) if assign else weight
    try:
        return prepare_mxfp4(codes.to(out.device), scales.to(out.device), out=out)
    except InputError as error:
        raise InputError(f"{label} is MXFP4 of shape {tuple(weight.shape)}, and cannot be loaded: {error}") from None
