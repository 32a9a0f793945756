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
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.nn.mxfp4 import Mxfp4Linear
from deep_gemm.nn.scales import block_of
from deep_gemm.ops.gemm.dense import product
from deep_gemm.ops.quantize import (
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_token_cast_to_fp8,
    per_token_cast_to_fp8_and_transpose,
)

Quantized = tuple[Tensor, Tensor]  # E4M3 data and its scales.

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def fp8_linear(
    x: Tensor, weight: Tensor | Quantized | Mxfp4Weight, bias: Tensor | None = None, *, requantize_weight: bool = False
) -> Tensor:
    """`torch.nn.functional.linear` with every product, forward and backward, in block-scaled FP8.

    `weight` is a matrix, or a constant that is already quantised: a pair of E4M3 data and the scales of its 128x128,
    32x32 or 1x128 blocks, or a result of `prepare_mxfp4`. The result has autocast's dtype, or else that of `x`. With
    `requantize_weight`, the backward pass quantises the weight again, so that no FP8 copy of it is kept until then.
    """
    shape: torch.Size | None
    scales: Tensor | None
    if isinstance(weight, Mxfp4Weight):
        (data, scales, _), shape = weight._operand, weight.shape
    else:
        (data, scales), shape = (weight, None) if isinstance(weight, Tensor) else weight, None
    n, k = _check(x, data, scales, bias, shape)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype
    if not torch.is_grad_enabled():  # `needs_input_grad` ignores the mode, and would have us prepare for a backward.
        x, data = x.detach(), data.detach()
    tokens = x.reshape(x.shape[:-1].numel(), k)
    y: Tensor
    if isinstance(weight, Mxfp4Weight):
        y = Mxfp4Linear.apply(tokens, bias, data, scales, k, dtype)  # type: ignore[no-untyped-call]
    else:
        block = (128, 128) if scales is None else block_of("fp8_linear: `weight[1]`", scales, n, k)
        y = _Fp8Linear.apply(tokens, data, bias, scales, block, dtype, requantize_weight)  # type: ignore[no-untyped-call]
    if x.dim() != 2:
        # Changing a view in place drops its hooks, such as FSDP's. To autograd this is no view, as in `torch.matmul`.
        y = torch.ops.aten._unsafe_view.default(y, (*x.shape[:-1], n))
    return y


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_scales: Tensor | None,
        block: tuple[int, int],
        dtype: torch.dtype,
        requantize_weight: bool,
    ) -> Tensor:
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad[:2]
        x_fp8, x_transposed = _quantize_tokens(x, block[1], transpose=needs_grad_weight and weight_scales is None)

        saved_weight: tuple[Tensor | None, Tensor | None]
        if weight_scales is not None:
            weight_fp8, saved_weight = (weight, weight_scales), (weight.T, weight_scales.T)
        elif needs_grad_x and not requantize_weight:
            weight_fp8, saved_weight = per_block_cast_to_fp8_and_transpose(weight)
        else:
            weight_fp8, saved_weight = per_block_cast_to_fp8(weight), (weight if needs_grad_x else None, None)

        y = product(x_fp8, weight_fp8, dtype, (1, *block), bias)
        ctx.save_for_backward(*x_transposed, *saved_weight)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.block, ctx.constant_weight = block, weight_scales is not None
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_data, x_scales, weight, weight_scales = ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias, needs_grad_scales = ctx.needs_input_grad[:4]
        if ctx.constant_weight and (needs_grad_weight or needs_grad_scales):
            raise InputError("fp8_linear: a quantised `weight` has no gradient, but its data or scales require one")
        block_n, block_k = ctx.block
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        grad_x = grad_weight = grad_bias = None

        if needs_grad_x or needs_grad_weight:
            grad_fp8, grad_transposed = _quantize_tokens(grad, block_k, transpose=needs_grad_weight)
        if needs_grad_bias:
            grad_bias = grad.sum(dim=0, dtype=torch.float32).to(bias_dtype)
        if needs_grad_x:
            if block_n == 1:  # These scales change along the sum, so the weight needs other blocks.
                factors = weight_scales.float().repeat_interleave(block_k, dim=0)[: weight.shape[0]]
                weight, weight_scales = per_block_cast_to_fp8(weight.float() * factors)
            elif weight_scales is None:  # The weight itself was saved.
                _, (weight, weight_scales) = per_block_cast_to_fp8_and_transpose(weight)
            grad_x = product(grad_fp8, (weight, weight_scales), x_dtype, (1, block_k, block_k))
        if needs_grad_weight:
            grad_weight = product(grad_transposed, (x_data, x_scales), weight_dtype, (1, 1, 128))
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _quantize_tokens(x: Tensor, block_k: int, transpose: bool) -> tuple[Quantized, Any]:
    """`x` in blocks of 1 x `block_k` and a pair of Nones or, with `transpose`, both `x` and `x.T` in 1x128 blocks."""
    if transpose:
        return per_token_cast_to_fp8_and_transpose(x)
    return per_token_cast_to_fp8(x, gran_k=block_k, column_major_scales=True), (None, None)


def _check(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, shape: torch.Size | None
) -> torch.Size:
    """Returns the weight's shape, which `shape` gives if its data has another."""
    for name, tensor in ("x", x), ("weight", weight), ("weight[1]", scales), ("bias", bias):
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("x", "weight")):
            raise TypeError(f"fp8_linear: `{name}` is a {type(tensor).__name__}, but must be a tensor")
        if hasattr(tensor, "device_mesh"):  # Importing the class would take a second.
            raise InputError(f"fp8_linear: `{name}` is a DTensor, but must be a local tensor, as `to_local()` gives")
    shape = weight.shape if shape is None else shape
    if len(shape) != 2:
        raise InputError(f"fp8_linear: `weight` has shape {tuple(shape)}, but must be a matrix")
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise InputError(f"fp8_linear: `x` has shape {tuple(x.shape)}, but the weight takes {shape[1]} features")
    if x.device != weight.device:
        raise InputError(f"fp8_linear: `x` is on {x.device}, but `weight` is on {weight.device}")
    if x.dtype not in _DTYPES:
        raise InputError(f"fp8_linear: `x` is {x.dtype}, but must be BF16, FP16 or FP32")
    if scales is None and weight.dtype not in _DTYPES:
        raise InputError(f"fp8_linear: `weight` is {weight.dtype}, but must be BF16, FP16, FP32, or FP8 with scales")
    return shape
