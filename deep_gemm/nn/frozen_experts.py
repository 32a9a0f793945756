"""A layer of experts whose weights are quantised and constant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deep_gemm.activation import Activation
from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4
from deep_gemm.nn.experts import fp8_experts
from deep_gemm.nn.linear import keeping_format
from deep_gemm.ops import activations
from deep_gemm.ops.checks import SCALE_DTYPES, Checker
from deep_gemm.ops.gemm.operands import Weights, fp8
from deep_gemm.ops.moe import fp8_moe

_CHECK = Checker("FrozenFp8Experts")


class FrozenFp8Experts(nn.Module):
    """`fp8_moe` with its weights, called as `layer(x, topk_ids, topk_weights)`. Gradients reach `x` and `topk_weights`.

    The `state_dict` has transformers' names: `gate_up_proj` (`up_proj` with no gate) and `down_proj`, each also with
    `_scale_inv` and `_bias`. For MXFP4 it has a checkpoint's codes and E8M0 bytes, on the CPU.
    """

    def __init__(
        self,
        w_gate_up: Weights,
        w_down: Weights,
        *,
        activation: Activation = activations.DEFAULT,
        bias_gate_up: Tensor | None = None,
        bias_down: Tensor | None = None,
    ) -> None:
        super().__init__()
        activations.pack(_CHECK.op, activation)
        self.activation = activation
        self.names = "gate_up_proj" if activation.gated else "up_proj", "down_proj"
        self._mxfp4_k: dict[str, int] = {}
        # Even MXFP4 is held in buffers: compiled CUDA graphs copy any other tensor at each call.
        for name, weight, bias in zip(self.names, (w_gate_up, w_down), (bias_gate_up, bias_down), strict=True):
            if isinstance(weight, Mxfp4Weight):
                self._mxfp4_k[name] = weight.shape[-1]
            data, scales = _tensors(name, weight)
            self.register_buffer(name, data)
            self.register_buffer(f"{name}_scale_inv", scales)
            self.register_buffer(f"{name}_bias", None if bias is None else bias.detach())

    def quantized(self, name: str) -> Weights:
        """One of the weights in `names`, as `fp8_moe` takes it."""
        data, scales = getattr(self, name), getattr(self, f"{name}_scale_inv")
        return Mxfp4Weight(data, scales, self._mxfp4_k[name]) if name in self._mxfp4_k else (data, scales)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, down = self.names
        x = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
        needs_grad = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
        y = (fp8_experts if needs_grad else fp8_moe)(
            x,
            self.quantized(first),
            self.quantized(down),
            top_k_index,
            top_k_weights,
            activation=self.activation,
            bias_gate_up=getattr(self, f"{first}_bias"),
            bias_down=getattr(self, f"{down}_bias"),
        )
        return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        down = self.quantized("down_proj")
        experts, hidden, inner = (down if isinstance(down, Mxfp4Weight) else down[0]).shape
        return f"{experts=}, {hidden=}, {inner=}, {'MXFP4' if self._mxfp4_k else 'FP8'}, {self.activation}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        fixed = {id(self._buffers[name + suffix]) for name in self.names for suffix in ("", "_scale_inv")}
        return super()._apply(lambda x: keeping_format(fn, x) if id(x) in fixed else fn(x), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.names:
            if isinstance(weight := self.quantized(name), Mxfp4Weight):
                # These are copies, and a GPU that a model fills has no room for a second one.
                codes, scales = (x if x.is_meta else x.cpu() for x in weight.to_checkpoint())
                destination[prefix + name], destination[f"{prefix}{name}_scale_inv"] = codes, scales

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
        """torch would cast any weight to FP8 with no scale."""
        state_dict = dict(state_dict)
        try:
            for name in self.names:
                key, scales_key = prefix + name, f"{prefix}{name}_scale_inv"
                if (key in state_dict) != (scales_key in state_dict):
                    raise _CHECK.fail(f"`{key}` and `{scales_key}` must be loaded together")
                if key in state_dict:
                    pair = state_dict[key], state_dict[scales_key]
                    weight = prepare_mxfp4(*pair) if name in self._mxfp4_k else pair
                    if isinstance(weight, Mxfp4Weight) and weight.shape[-1] != (k := self._mxfp4_k[name]):
                        raise _CHECK.fail(f"`{key}` has K = {weight.shape[-1]}, but the layer's has {k}")
                    state_dict[key], state_dict[scales_key] = _tensors(key, weight)
        except InputError as error:
            error_msgs.append(str(error))  # `load_state_dict` raises them all together.
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _tensors(name: str, weight: Weights) -> tuple[Tensor, Tensor]:
    if isinstance(weight, Mxfp4Weight):
        return weight._units, weight._row_scales
    data, scales, _ = fp8(_CHECK.op, name, weight)
    _CHECK.tensor(name, data, (torch.float8_e4m3fn,), 3)
    _CHECK.tensor(f"{name}_scale_inv", scales, SCALE_DTYPES, 3)
    return data.detach(), scales.detach().float()
