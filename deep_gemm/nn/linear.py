"""Replacements for `torch.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deep_gemm.errors import InputError
from deep_gemm.nn import scales
from deep_gemm.nn.functional import fp8_linear

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # By their bytes.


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

    The weight is constant, but gradients still reach the input, so adapters in earlier layers can be trained. Scales
    are widened to FP32 when they are given or loaded, and their shape says which blocks they cover.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        _check_weight("FrozenFp8Linear: `weight`", weight)
        self.out_features, self.in_features = n, k = weight.shape
        if bias is not None and bias.shape != (n,):
            raise InputError(
                f"FrozenFp8Linear: `bias` has shape {tuple(bias.shape)}, but a {n}x{k} weight needs ({n},)"
            )
        weight_scale_inv = scales.for_kernels("FrozenFp8Linear: `weight_scale_inv`", weight_scale_inv, n, k)
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale_inv", weight_scale_inv)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, (self.weight, self.weight_scale_inv), self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.bfloat16()` would cast the weight and round its scales. As integers, they only change device."""

        def keeping_formats(tensor: Tensor) -> Tensor:
            if tensor is not self.weight and tensor is not self.weight_scale_inv:
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.element_size()])
            moved = fn(bits)
            # `model.type(dtype)` casts even integers.
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        return super()._apply(keeping_formats, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """torch would cast any weight to FP8 with no scale, and would take scales of one shape only."""
        weight_key, scales_key = f"{prefix}weight", f"{prefix}weight_scale_inv"
        try:
            if isinstance(weight := state_dict.get(weight_key), Tensor):
                _check_weight(f"FrozenFp8Linear: `{weight_key}`", weight, self.weight.shape)
            if isinstance(given := state_dict.get(scales_key), Tensor):
                ready = scales.for_kernels(f"FrozenFp8Linear: `{scales_key}`", given, *self.weight.shape)
                state_dict = {**state_dict, scales_key: ready}
                if (ready.shape, ready.dtype) != (self.weight_scale_inv.shape, self.weight_scale_inv.dtype):
                    self.weight_scale_inv = self.weight_scale_inv.new_empty(ready.shape, dtype=ready.dtype)
        except InputError as error:
            error_msgs.append(str(error))  # `load_state_dict` raises them all together.
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _check_weight(label: str, weight: Tensor, shape: torch.Size | None = None) -> None:
    if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        raise InputError(
            f"{label} is {weight.dtype} of shape {tuple(weight.shape)}, but must be a torch.float8_e4m3fn matrix. "
            "`deep_gemm.per_block_cast_to_fp8` gives one, with its scales"
        )
    if shape is not None and weight.shape != shape:
        raise InputError(f"{label} has shape {tuple(weight.shape)}, but the layer's has {tuple(shape)}")
