"""Turns a model's linear layers and experts into FP8 ones, and says which it could not."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from deep_gemm.jit.environment import logger
from deep_gemm.nn.converted_experts import Fp8Experts, fp8_class_of
from deep_gemm.nn.expert_modules import Unsupported, holds_experts, layout_of
from deep_gemm.nn.linear import Fp8Linear

Model = TypeVar("Model", bound=nn.Module)

_REASONS = {
    "filtered": "`filter` refused {}",
    "spared": "it left {} of routers and adapters",
    "already": "it found {} in FP8 already",
}


def convert(
    model: Model, filter: Callable[[str, nn.Linear], bool] | None = None, *, requantize_weight: bool = True
) -> Model:
    """Makes the linear layers and the experts that `filter(name, layer)` accepts run in FP8, in place.

    For one of transformers' modules of experts, `filter` sees a meta `nn.Linear` with the sizes of an expert's last
    weight. Routers and adapters inside `model` stay as they are. So does any layer that may compute something else
    than ours: a warning names those, or says why nothing was converted. The share of the parameters that now run in FP8
    is in that warning, and is logged at the level INFO. Returns `model`.
    """
    counts: Counter[str] = Counter()
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        linear = layer if isinstance(layer, nn.Linear) else _stand_in(layer) if holds_experts(layer) else None
        if isinstance(layer, (Fp8Linear, Fp8Experts)):
            counts["already"] += 1
        elif linear is not None and filter is not None and not filter(name, linear):
            counts["filtered"] += 1
        elif linear is not None and is_router_or_adapter(model, name):
            counts["spared"] += 1
        elif obstacle := _obstacle(layer):
            left.setdefault(obstacle, []).append(name or "the model itself")
        elif linear is not None:
            _convert_layer(layer, requantize_weight)
            counts["converted"] += 1

    reasons = [f"{obstacle} ({_some(names)})" for obstacle, names in left.items()]
    if not counts["converted"]:
        reasons += [text.format(_layers(counts[key])) for key, text in _REASONS.items() if counts[key]]
        reasons = reasons or [f"{type(model).__name__} holds no nn.Linear and no experts"]
    share = f"{_share(model):.1%} of the parameters are in layers that run in FP8"
    logger.info("convert converted %s: %s", _layers(counts["converted"]), share)
    if reasons:
        done = f"{_layers(counts['converted'])} and left others" if counts["converted"] else "nothing"
        warnings.warn(f"deep_gemm.nn.convert converted {done}: {'; '.join(reasons)}. {share}", stacklevel=2)
    return model


def is_router_or_adapter(model: nn.Module, name: str) -> bool:
    """Whether the layer is part of either. They are small, and rounding would change a router's choices."""
    owner = model
    for child in name.split(".") if name else ():
        if "router" in child or ((child == "gate" or child.endswith("_gate")) and "expert" in " ".join(owner._modules)):
            return True
        if "lora" in child.lower().split("_") or "adapter" in child or child == "modules_to_save":
            return True
        if hasattr(owner, "adapter_layer_names") and child != "base_layer":  # Any of peft's layers.
            return True
        owner = owner.get_submodule(child)
    return False


def _stand_in(experts: nn.Module) -> nn.Linear:
    """A filter may read whatever an `nn.Linear` has."""
    *_, weight = (x for x in experts.parameters(recurse=False) if x.dim() == 3)
    n, k = reversed(weight.shape[1:]) if getattr(experts, "is_transposed", False) else weight.shape[1:]
    return nn.Linear(k, n, bool(getattr(experts, "has_bias", False)), "meta").requires_grad_(weight.requires_grad)


def _share(model: nn.Module) -> float:
    layers = nn.ModuleList(layer for layer in model.modules() if isinstance(layer, (Fp8Linear, Fp8Experts)))
    return sum(x.numel() for x in layers.parameters()) / max(sum(x.numel() for x in model.parameters()), 1)


def _obstacle(layer: nn.Module) -> str | None:
    """Why a layer that multiplies by a weight cannot run in FP8."""
    kind = type(layer).__name__
    if holds_experts(layer):
        try:
            layout_of(layer)
        except Unsupported as reason:
            return str(reason)
    elif not isinstance(layer, nn.Linear):
        # GPT-2's, from transformers.
        return f"{kind} is no nn.Linear, and stores its weight transposed" if kind == "Conv1D" else None
    elif type(layer) is not nn.Linear:
        return f"{kind} is a subclass of nn.Linear, which may compute something else"
    if getattr(layer, _innermost_forward(layer)) != MethodType(type(layer).forward, layer):
        return "`forward` was replaced on the layer, and would not run in FP8"
    return None


def _innermost_forward(layer: nn.Module) -> str:
    """The attribute that holds the product itself. accelerate's hooks wrap `forward`, and call `_old_forward`."""
    hooked = hasattr(layer, "_hf_hook") and hasattr(layer, "_old_forward")
    return "_old_forward" if hooked and getattr(layer.forward, "__wrapped__", None) == layer._old_forward else "forward"


def _convert_layer(layer: Any, requantize_weight: bool) -> None:
    """It stays the same object, so hooks, tied weights, shared layers and optimisers all carry over."""
    attribute = _innermost_forward(layer)
    if isinstance(layer, nn.Linear):
        layer.__class__ = Fp8Linear
        layer.requantize_weight = requantize_weight  # type: ignore[assignment]
    else:
        layer.fp8_layout = layout_of(layer)
        layer.__class__ = fp8_class_of(type(layer))
    if attribute in vars(layer):  # A method that was bound before does not follow the class.
        setattr(layer, attribute, MethodType(type(layer).forward, layer))


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
