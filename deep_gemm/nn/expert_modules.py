"""Recognises the modules in which transformers keeps a layer's experts, by their attributes and by trying numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deep_gemm.activation import Activation, GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.ops.activations import SIZE_MULTIPLE

# A class that has them promises that `forward(x, topk_ids, topk_weights)` is the usual layer of experts.
_FLAGS = "has_gate", "has_bias", "is_transposed", "is_concatenated"
_FAR = 2.0**20  # Past any limit or cap.


class Unsupported(Exception):
    """Says why our kernels cannot compute what a module does."""


@dataclass(frozen=True)
class ExpertLayout:
    """What a module computes, and how it holds its tensors. A weight's bias has the weight's name and `_bias`."""

    activation: Activation
    transposed: bool  # Weights are `[experts, K, N]`.
    interleaved: bool  # Gate and up rows alternate.

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.activation.gated else "up_proj", "down_proj"

    def weights(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """Both weights as `fp8_moe` orders them, though perhaps not contiguous. Gradients reach the module's own."""
        first, down = (getattr(module, name).mT if self.transposed else getattr(module, name) for name in self.names)
        return self.gates_first(first), down

    def biases(self, module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        first, down = (getattr(module, f"{name}_bias", None) for name in self.names)
        return None if first is None else self.gates_first(first), down

    def gates_first(self, rows: Tensor) -> Tensor:
        """Reorders `[experts, 2 * inner, ...]` from the module's order to ours."""
        return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if self.interleaved else rows

    def module_order(self, rows: Tensor) -> Tensor:
        """The inverse of `gates_first`."""
        return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if self.interleaved else rows


def holds_experts(module: nn.Module) -> bool:
    """Whether it has a stack of experts' weights, be it one that `layout_of` accepts or not."""
    return "Experts" in type(module).__name__ and any(x.dim() == 3 for x in module.parameters(recurse=False))


def layout_of(module: Any) -> ExpertLayout:
    """Raises `Unsupported` unless `fp8_moe` computes what `module` does. It reads no weight, so they may be meta."""
    kind = type(module).__name__
    forward = vars(type(module)).get("original_class", type(module)).forward  # That from before `convert`.
    # transformers wraps the `forward` of such a class. Any other may compute anything. `__module__` would not tell
    # them apart, since a decorator copies it.
    defined_in = getattr(forward, "__globals__", {}).get("__name__", "")
    if not all(hasattr(module, flag) for flag in _FLAGS) or not defined_in.startswith("transformers.integrations."):
        raise Unsupported(f"{kind} does not follow transformers' interface for experts")
    if getattr(module, "has_post_expert_norm", False):
        raise Unsupported(f"{kind} normalises each expert's output")
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    expected = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    if (found := set(module.state_dict())) != expected:
        raise Unsupported(f"{kind} holds {', '.join(sorted(found))}, and not just {', '.join(sorted(expected))}")
    if hasattr(module.down_proj, "device_mesh") or getattr(module, "_is_expert_parallel", False):
        raise Unsupported(f"{kind} is split between processes")
    _, hidden, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    if hidden % SIZE_MULTIPLE or inner % SIZE_MULTIPLE:
        raise Unsupported(f"{kind} has sizes {hidden} and {inner}, which must be multiples of {SIZE_MULTIPLE}")

    interleaved = module.has_gate and not module.is_concatenated

    def gated(gate: Tensor, up: Tensor) -> Any:
        return module._apply_gate(torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1))

    activation = recognise(gated if module.has_gate else module.act_fn, inner, module.has_gate)
    if activation is None:
        raise Unsupported(f"{kind} has an activation that is none of deep_gemm.activation")
    return ExpertLayout(activation, module.is_transposed, interleaved)


@torch.no_grad()
def recognise(function: Callable[..., Tensor], width: int, gated: bool = True) -> Activation | None:
    """The activation that agrees with `function(gate, up)`, or `function(up)`, on CPU matrices of `width` columns."""
    sizes = torch.cat([torch.arange(-6, 6, 0.25, device="cpu"), torch.arange(6, 21, device="cpu")]).double().exp2()
    values = torch.cat([-sizes, sizes.new_zeros(1), sizes])
    pairs = torch.cartesian_prod(values, values)
    gate, up = pairs[torch.arange(-len(pairs) % width + len(pairs), device="cpu") % len(pairs)].T.reshape(2, -1, width)
    inputs = (gate, up) if gated else (up,)

    def at(gate: float, up: float) -> float:
        return float(function(values.new_full((1, width), gate), values.new_full((1, width), up))[0, 0])

    try:
        got = function(*(x.clone() for x in inputs)).view(up.shape)
        candidates: list[Activation] = list(_gated_candidates(at)) if gated else [ReLU2()]
    except Exception:  # It is the model's code, and may need tensors that are on another device.
        return None

    def error(candidate: Any) -> float:
        """1 is loose enough for a function that computes in FP32, and too tight for GELU to pass as its tanh form."""
        expected = candidate(*inputs)
        return float(((got - expected).abs() / (1e-4 * expected.abs() + 1e-6 * (1 + up.abs()))).nan_to_num(2).max())

    best = min(candidates, key=error)
    return best if error(best) <= 1 else None


def _gated_candidates(at: Callable[[float, float], float]) -> Iterator[Activation]:
    """Each kind with the constants that it would have, solved from a few values. `InputError` is a `ValueError`."""
    yield SwiGLU()
    yield GeGLU()
    step = 0.25
    with suppress(ArithmeticError, ValueError):
        slope = (at(_FAR, step) - at(_FAR, 0)) / step
        limit, beta = _tidy((at(_FAR, _FAR) - at(_FAR, 0)) / slope), _tidy(at(_FAR, 0) / slope)
        sigmoid = (at(-1, 0) - at(-1, step)) / step
        for after in False, True:
            yield SwiGLU(limit if limit < _FAR / 2 else None, _tidy(math.log(1 / sigmoid - 1)), beta, after)
    with suppress(ArithmeticError, ValueError):
        up_cap = step / math.atanh(at(_FAR, step) / at(_FAR, _FAR))
        yield SoftCappedGLU(_tidy(at(_FAR, _FAR) / up_cap), _tidy(up_cap))


def _tidy(constant: float) -> float:
    """Without the noise of solving for it."""
    return float(f"{constant:.6g}")
