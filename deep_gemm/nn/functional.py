"""A linear layer's three products in FP8, as an autograd function.

    y      = x      @ weight.T    sums over input features
    grad_x = grad   @ weight      sums over output features
    grad_w = grad.T @ x           sums over tokens

A scale must be constant along 128 steps of the sum, so each tensor is needed in two quantisations. One kernel writes
both, and no tensor is read twice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deep_gemm.errors import InputError
from deep_gemm.ops.dense import fp8_gemm_nt
from deep_gemm.ops.quantize import (
    Quantized,
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_token_cast_to_fp8,
    per_token_cast_to_fp8_and_transpose,
)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def fp8_linear(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None = None, *, requantize_weight: bool = False
) -> Tensor:
    """`torch.nn.functional.linear` with every product, forward and backward, in block-scaled FP8.

    `weight` is a matrix, or a constant that is already quantised: a pair of E4M3 data and 128x128 block scales. The
    result has autocast's dtype, or else that of `x`. With `requantize_weight`, the backward pass quantises the weight
    again, so that no FP8 copy of it is kept until then.
    """
    weight, weight_scales = (weight, None) if isinstance(weight, Tensor) else weight
    _check(x, weight, quantized=weight_scales is not None)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    if not torch.is_grad_enabled():  # `needs_input_grad` ignores the mode, and would have us prepare for a backward.
        x, weight = x.detach(), weight.detach()
    tokens = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    y: Tensor = _Fp8Linear.apply(tokens, weight, bias, weight_scales, dtype, requantize_weight)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], weight.shape[0])


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_scales: Tensor | None,
        dtype: torch.dtype,
        requantize_weight: bool,
    ) -> Tensor:
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad[:2]
        x_fp8, x_transposed = _quantize_tokens(x, transpose=needs_grad_weight)

        saved_weight: tuple[Tensor | None, Tensor | None]
        if weight_scales is not None:
            weight_fp8, saved_weight = (weight, weight_scales), (weight.T, weight_scales.T)
        elif needs_grad_x and not requantize_weight:
            weight_fp8, saved_weight = per_block_cast_to_fp8_and_transpose(weight)
        else:
            weight_fp8, saved_weight = per_block_cast_to_fp8(weight), (weight if needs_grad_x else None, None)

        y = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)
        fp8_gemm_nt(x_fp8, weight_fp8, y, bias=bias)
        ctx.save_for_backward(*x_transposed, *saved_weight)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_data, x_scales, weight, weight_scales = ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        grad_x = grad_weight = grad_bias = None

        if needs_grad_x or needs_grad_weight:
            grad_fp8, grad_transposed = _quantize_tokens(grad, transpose=needs_grad_weight)
        if needs_grad_bias:
            grad_bias = grad.sum(dim=0, dtype=torch.float32).to(bias_dtype)
        if needs_grad_x:
            if weight_scales is None:  # The weight itself was saved.
                _, (weight, weight_scales) = per_block_cast_to_fp8_and_transpose(weight)
            grad_x = grad.new_empty((grad.shape[0], weight.shape[0]), dtype=x_dtype)
            fp8_gemm_nt(grad_fp8, (weight, weight_scales), grad_x)
        if needs_grad_weight:
            grad_weight = grad.new_empty((grad.shape[1], x_data.shape[0]), dtype=weight_dtype)
            fp8_gemm_nt(grad_transposed, (x_data, x_scales), grad_weight, recipe=(1, 1, 128))
        return grad_x, grad_weight, grad_bias, None, None, None


def _quantize_tokens(x: Tensor, transpose: bool) -> tuple[Quantized, Any]:
    """`x` in 1x128 blocks, and `x.T` likewise if asked for: otherwise a pair of Nones."""
    if transpose:
        return per_token_cast_to_fp8_and_transpose(x)
    return per_token_cast_to_fp8(x, column_major_scales=True), (None, None)


def _check(x: Tensor, weight: Tensor, quantized: bool) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"fp8_linear: `x` is a {type(x).__name__}, but must be a tensor")
    if weight.dim() != 2:
        raise InputError(f"fp8_linear: `weight` has shape {tuple(weight.shape)}, but must be a matrix")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise InputError(f"fp8_linear: `x` has shape {tuple(x.shape)}, but the weight takes {weight.shape[1]} features")
    if x.device != weight.device:
        raise InputError(f"fp8_linear: `x` is on {x.device}, but `weight` is on {weight.device}")
    if x.dtype not in _DTYPES:
        raise InputError(f"fp8_linear: `x` is {x.dtype}, but must be BF16, FP16 or FP32")
    if not quantized and weight.dtype not in _DTYPES:
        raise InputError(f"fp8_linear: `weight` is {weight.dtype}, but must be BF16, FP16, FP32, or FP8 with scales")
