"""A linear layer's three products in FP8, as an autograd function.

When few tokens are decoded, each line on the way to the forward operation shows in the time of a step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.nn import passes, shared_input, tensor_parallel
from deep_gemm.nn.scales import block_of
from deep_gemm.ops.gemm.dense import product
from deep_gemm.ops.gemm.operands import weights
from deep_gemm.ops.mxfp4 import k_of
from deep_gemm.ops.quantize import (
    Quantized,
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_token_cast_to_fp8,
)

_PLAIN = Tensor, torch.nn.Parameter
_MAX_DIMS = 8  # Of a tensor that the launcher reads.


def fp8_linear(
    x: Tensor, weight: Tensor | Quantized | Mxfp4Weight, bias: Tensor | None = None, *, requantize_weight: bool = True
) -> Tensor:
    """`torch.nn.functional.linear` with every product, forward and backward, in block-scaled FP8.

    `weight` is a matrix, or a constant that is already quantised: a pair of E4M3 data and the scales of its 128x128,
    32x32 or 1x128 blocks, or a result of `prepare_mxfp4`. The result has autocast's dtype, or else that of `x`. The
    backward pass quantises the weight again, unless `requantize_weight` is False: an FP8 copy is then kept for it.
    """
    if isinstance(weight, (tuple, list, Mxfp4Weight)):
        return linear(x, *weights("fp8_linear", "weight", weight), bias, requantize_weight)
    return linear(x, weight, None, "e4m3", bias, requantize_weight)


def linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, format: str, bias: Tensor | None, requantize_weight: bool
) -> Tensor:
    """`fp8_linear` with the weight as operations take it."""
    if (
        type(x) is not Tensor
        or type(weight) not in _PLAIN
        or (scales is not None and type(scales) not in _PLAIN)
        or (bias is not None and type(bias) not in _PLAIN)
    ) and _is_distributed(x, weight, scales, bias):
        return tensor_parallel.linear(linear, x, weight, scales, format, bias, requantize_weight)
    if x.ndim > _MAX_DIMS:
        y = linear(x.flatten(0, -2), weight, scales, format, bias, requantize_weight)
        # Changing a view in place drops its hooks, such as FSDP's. To autograd this is no view, as in `torch.matmul`.
        return torch.ops.aten._unsafe_view.default(y, (*x.shape[:-1], y.shape[-1]))  # type: ignore[no-any-return]
    dtype = autocast_dtype(x) if is_dynamo_compiling() or _is_any_autocast_enabled() else None
    if is_grad_enabled() and (
        x.requires_grad
        or weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or (scales is not None and scales.requires_grad)
    ):
        if scales is not None:
            return _FrozenFp8Linear.apply(x, weight, scales, format, bias, dtype)  # type: ignore[no-untyped-call, no-any-return]
        if is_dynamo_compiling() or _are_functorch_transforms_active():
            return _Fp8Linear.apply(x, weight, bias, dtype, requantize_weight)  # type: ignore[no-untyped-call, no-any-return]
        return _apply(x, weight, bias, dtype, requantize_weight)
    return passes.forward(x, weight, scales, format, bias, dtype, False, False)[0]


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None, requantize_weight: bool
    ) -> Tensor:
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad[:2]
        shares = needs_grad_weight and shared_input.may_share(x)
        shared = shared_input.find(x) if shares else None
        keep_x, keep_weight = needs_grad_weight and shared is None, needs_grad_x and not requantize_weight
        y, x_t, weight_t = passes.forward(x, weight, None, "e4m3", bias, dtype, keep_x, keep_weight)
        if shares and keep_x:
            shared_input.offer(x, x_t)
        ctx.save_for_backward(weight if needs_grad_x and not keep_weight else None, weight_t, x_t if keep_x else shared)
        ctx.options = weight.shape[1], x.dtype, weight.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("fp8_linear")
        shared_input.forget()
        grad_x, grad_weight = passes.backward(grad, *ctx.saved_tensors, *ctx.options)
        grad_bias = _sum_of_tokens(grad, ctx.bias_dtype) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None


# `Function.apply` wraps this. The wrapper takes microseconds, and matters only to `torch.func`.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Fp8Linear).apply


class _FrozenFp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, format: str, bias: Tensor | None, dtype: torch.dtype | None
    ) -> Tensor:
        ctx.save_for_backward(weight, scales)
        ctx.format, ctx.dtypes = format, (x.dtype, None if bias is None else bias.dtype)
        return passes.forward(x, weight, scales, format, bias, dtype, False, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("fp8_linear")
        needs_grad_x, needs_grad_weight, needs_grad_scales, _, needs_grad_bias = ctx.needs_input_grad[:5]
        if needs_grad_weight or needs_grad_scales:
            raise InputError("fp8_linear: a quantised `weight` has no gradient, but its data or scales require one")
        (weight, scales), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        grad_x = _through_quantized(grad, weight, scales, ctx.format, x_dtype) if needs_grad_x else None
        return grad_x, None, None, None, _sum_of_tokens(grad, bias_dtype) if needs_grad_bias else None, None


def _through_quantized(grad: Tensor, weight: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """`grad @ weight`. A weight whose scales change along this sum needs other blocks."""
    if k := k_of(format):  # Powers of two do not round its codes.
        block_k, values = 128, Mxfp4Weight(weight, scales, k).dequantize()
        _, transposed = per_block_cast_to_fp8_and_transpose(values, use_ue8m0=True)
    else:
        k, transposed = weight.shape[1], (weight.T, scales.T)
        block_n, block_k = block_of("fp8_linear: `weight[1]`", scales, *weight.shape)
        if block_n == 1:
            transposed = per_block_cast_to_fp8(
                weight.T.float() * scales.T.float().repeat_interleave(block_k, dim=0)[:k]
            )
    tokens = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    grad_fp8 = per_token_cast_to_fp8(tokens, gran_k=block_k, column_major_scales=True)
    return product(grad_fp8, transposed, dtype, (1, block_k, block_k)).view(*grad.shape[:-1], k)


def _sum_of_tokens(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """torch sums 16-bit values in FP32, so the usual case is one kernel."""
    grad = grad if grad.ndim > 1 else grad[None]
    leading = tuple(range(grad.ndim - 1))
    return grad.sum(leading) if grad.dtype == dtype else grad.sum(leading, dtype=torch.float32).to(dtype)


def refuse_second_derivatives(op: str) -> None:
    """For a backward pass. The error of `once_differentiable` has no edge to the inputs, so autograd may skip it."""
    if is_grad_enabled():
        raise RuntimeError(
            f"{op} has no second derivative, but its backward pass ran with create_graph=True. "
            "Keep the layers that a gradient penalty or a Hessian passes through out of FP8"
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def _is_distributed(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> bool:
    """Whether these are DTensors. Raises if only some are, or if one is no tensor at all."""
    given = {"x": x, "weight": weight, "weight[1]": scales, "bias": bias}
    given = {name: tensor for name, tensor in given.items() if tensor is not None or name in ("x", "weight")}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"fp8_linear: `{name}` is a {type(tensor).__name__}, but must be a tensor")
    # Importing the class would take a second.
    local = [name for name, tensor in given.items() if not hasattr(tensor, "device_mesh")]
    if 0 < len(local) < len(given):
        distributed = [name for name in given if name not in local]
        raise InputError(f"fp8_linear: `{distributed[0]}` is a DTensor, but `{local[0]}` is not, and both must be")
    return not local
