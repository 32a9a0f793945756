"""Replacements for `torch.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.errors import InputError
from deep_gemm.nn.functional import fp8_linear

Model = TypeVar("Model", bound=nn.Module)


class Fp8Linear(nn.Linear):
    """`nn.Linear` whose three products run in FP8. Its parameters, and so its `state_dict`, are `nn.Linear`'s.

    `requantize_weight` trades one more pass over the weight for not keeping its FP8 copy until the backward pass. Set
    it under FSDP, where that copy would be unsharded.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        requantize_weight: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.requantize_weight = requantize_weight

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias, requantize_weight=self.requantize_weight)


class FrozenFp8Linear(nn.Module):
    """A layer of a block-FP8 checkpoint, under the checkpoint's own names. The weight is used as it is, with no copy.

    The weight is constant, but gradients still reach the input, so adapters in earlier layers can be trained.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        _check_checkpoint(weight, weight_scale_inv, bias)
        self.out_features, self.in_features = weight.shape
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale_inv", weight_scale_inv.detach().float())  # Some checkpoints hold BF16.
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, (self.weight, self.weight_scale_inv), self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.bfloat16()` would cast the weight and round its scales. As integers, they only change device."""

        def keeping_formats(tensor: Tensor) -> Tensor:
            if tensor is self.weight or tensor is self.weight_scale_inv:
                return fn(tensor.view(torch.uint8 if tensor is self.weight else torch.int32)).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(keeping_formats, recurse)  # type: ignore[no-untyped-call]


def convert(
    model: Model, filter: Callable[[str, nn.Linear], bool] | None = None, *, requantize_weight: bool = False
) -> Model:
    """Turns each `nn.Linear` that `filter(name, layer)` accepts into an `Fp8Linear`, in place, and returns `model`.

    Subclasses of `nn.Linear` are left alone, since they may compute something else.
    """
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and (filter is None or filter(name, layer)):
            # It stays the same object, so hooks, tied weights, shared layers and optimisers all carry over.
            layer.__class__ = Fp8Linear
            layer.requantize_weight = requantize_weight  # type: ignore[assignment]
    return model


def _check_checkpoint(weight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        raise InputError(
            f"FrozenFp8Linear: `weight` is {weight.dtype} of shape {tuple(weight.shape)}, "
            "but must be a torch.float8_e4m3fn matrix"
        )
    n, k = weight.shape
    blocks = ceil_div(n, 128), ceil_div(k, 128)
    if scales.shape != blocks or not scales.is_floating_point():
        raise InputError(
            f"FrozenFp8Linear: `weight_scale_inv` is {scales.dtype} of shape {tuple(scales.shape)}, "
            f"but a {n}x{k} weight in 128x128 blocks needs floating-point scales of shape {blocks}"
        )
    if bias is not None and bias.shape != (n,):
        raise InputError(f"FrozenFp8Linear: `bias` has shape {tuple(bias.shape)}, but a {n}x{k} weight needs ({n},)")
