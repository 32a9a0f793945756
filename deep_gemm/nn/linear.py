"""Replacements for `torch.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.nn import mxfp4, scales
from deep_gemm.nn.functional import fp8_linear, linear

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # By their bytes.


class Fp8Linear(nn.Linear):
    """`nn.Linear` whose three products run in FP8. Its parameters, and so its `state_dict`, are `nn.Linear`'s.

    The backward pass quantises the weight again. `requantize_weight=False` saves that read by keeping an FP8 copy until
    then, which under FSDP is unsharded.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        requantize_weight: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.requantize_weight = requantize_weight

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, None, "e4m3", self.bias, self.requantize_weight)


class FrozenFp8Linear(nn.Module):
    """A layer of a block-FP8 checkpoint, under the checkpoint's own names. The weight is used as it is, with no copy.

    The weight is constant, but gradients still reach the input, so adapters in earlier layers can be trained. Scales
    are widened to FP32 when they are given or loaded, and their shape says which blocks they cover.

    `weight` may instead be a result of `prepare_mxfp4`, with no scales. The `state_dict` then has its codes and its
    E8M0 scales under the same two names.
    """

    weight: Tensor | Mxfp4Weight
    weight_scale_inv: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor | Mxfp4Weight, weight_scale_inv: Tensor | None = None, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        if not isinstance(weight, Mxfp4Weight):
            _check_weight("FrozenFp8Linear: `weight`", weight)
            if weight_scale_inv is None:
                raise TypeError("FrozenFp8Linear: `weight_scale_inv` is None, but an FP8 weight needs its scales")
            ready = scales.for_kernels("FrozenFp8Linear: `weight_scale_inv`", weight_scale_inv, *weight.shape)
            self.register_buffer("weight", weight.detach())
            self.register_buffer("weight_scale_inv", ready)
        elif len(weight.shape) != 2:
            raise InputError(f"FrozenFp8Linear: `weight` has shape {tuple(weight.shape)}, but must be a matrix")
        elif weight_scale_inv is not None:
            raise InputError("FrozenFp8Linear: got `weight_scale_inv`, but an MXFP4 weight holds its own scales")
        else:
            self.weight = weight  # As buffers, its tensors would be saved in the prepared layout.
        self.out_features, self.in_features = n, k = weight.shape
        if bias is not None and bias.shape != (n,):
            raise InputError(
                f"FrozenFp8Linear: `bias` has shape {tuple(bias.shape)}, but a {n}x{k} weight needs ({n},)"
            )
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, input: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers  # `Module.__getattr__` would add a quarter to the time of a call.
        bias = buffers["bias"] if "bias" in buffers else self.bias  # noqa: SIM401
        if "weight" in buffers and "weight_scale_inv" in buffers:
            return linear(input, buffers["weight"], buffers["weight_scale_inv"], "e4m3", bias, True)
        weight = self.weight
        return fp8_linear(input, weight if isinstance(weight, Mxfp4Weight) else (weight, self.weight_scale_inv), bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if isinstance(self.weight, Mxfp4Weight):
            self.weight = mxfp4.moved(self.weight, lambda x: keeping_format(fn, x))
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return super()._apply(  # type: ignore[no-untyped-call]
            lambda x: keeping_format(fn, x) if x is self.weight or x is self.weight_scale_inv else fn(x), recurse
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if isinstance(self.weight, Mxfp4Weight):
            destination[f"{prefix}weight"], destination[f"{prefix}weight_scale_inv"] = self.weight.to_checkpoint()
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        keys = f"{prefix}weight", f"{prefix}weight_scale_inv"
        try:
            if not isinstance(self.weight, Mxfp4Weight):
                state_dict = self._with_scales_ready(state_dict, *keys)
            elif any(key in state_dict for key in keys):
                label, assign = f"FrozenFp8Linear: `{keys[0]}`", local_metadata.get("assign_to_params_buffers", False)
                self.weight = mxfp4.loaded(label, self.weight, state_dict.get(keys[0]), state_dict.get(keys[1]), assign)
                state_dict = {key: value for key, value in state_dict.items() if key not in keys}
            elif strict:
                missing_keys += keys
        except InputError as error:
            error_msgs.append(str(error))  # `load_state_dict` raises them all together.
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _with_scales_ready(self, state_dict: dict[str, Any], weight_key: str, scales_key: str) -> dict[str, Any]:
        if isinstance(weight := state_dict.get(weight_key), Tensor):
            _check_weight(f"FrozenFp8Linear: `{weight_key}`", weight, self.weight.shape)
        if not isinstance(given := state_dict.get(scales_key), Tensor):
            return state_dict
        ready = scales.for_kernels(f"FrozenFp8Linear: `{scales_key}`", given, *self.weight.shape)
        if (ready.shape, ready.dtype) != (self.weight_scale_inv.shape, self.weight_scale_inv.dtype):
            self.weight_scale_inv = self.weight_scale_inv.new_empty(ready.shape, dtype=ready.dtype)
        return {**state_dict, scales_key: ready}


def keeping_format(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`model.bfloat16()` would cast a weight and round its scales. As integers, they only change device."""
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    moved = fn(bits)
    # `model.type(dtype)` casts even integers.
    return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)


def _check_weight(label: str, weight: Tensor, shape: torch.Size | None = None) -> None:
    if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        raise InputError(
            f"{label} is {weight.dtype} of shape {tuple(weight.shape)}, but must be a torch.float8_e4m3fn matrix. "
            "`deep_gemm.per_block_cast_to_fp8` gives one, with its scales"
        )
    if shape is not None and weight.shape != shape:
        raise InputError(f"{label} has shape {tuple(weight.shape)}, but the layer's has {tuple(shape)}")
