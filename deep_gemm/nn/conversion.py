"""Turns a model's linear layers and experts into FP8 ones, and says which it could not."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from deep_gemm.jit.environment import logger
from deep_gemm.nn import in_place, selection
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
        elif linear is not None and selection.is_router_or_adapter(model, name):
            counts["spared"] += 1
        elif obstacle := _obstacle(layer):
            left.setdefault(obstacle, []).append(name or "the model itself")
        elif linear is not None:
            _convert_layer(layer, requantize_weight)
            counts["converted"] += 1

    reasons = selection.reasons(left)
    if not counts["converted"]:
        reasons += [text.format(_layers(counts[key])) for key, text in _REASONS.items() if counts[key]]
        reasons = reasons or [f"{type(model).__name__} holds no nn.Linear and no experts"]
    share = f"{_share(model):.1%} of the parameters are in layers that run in FP8"
    logger.info("convert converted %s: %s", _layers(counts["converted"]), share)
    if reasons:
        done = f"{_layers(counts['converted'])} and left others" if counts["converted"] else "nothing"
        warnings.warn(f"deep_gemm.nn.convert converted {done}: {'; '.join(reasons)}. {share}", stacklevel=2)
    return model


def _stand_in(experts: nn.Module) -> nn.Linear:
    """A filter may read whatever an `nn.Linear` has."""
    *_, weight = (x for x in experts.parameters(recurse=False) if x.dim() == 3)
    n, k = reversed(weight.shape[1:]) if getattr(experts, "is_transposed", False) else weight.shape[1:]
    return nn.Linear(k, n, bool(getattr(experts, "has_bias", False)), "meta").requires_grad_(weight.requires_grad)


def _share(model: nn.Module) -> float:
    layers = nn.ModuleList(layer for layer in model.modules() if isinstance(layer, (Fp8Linear, Fp8Experts)))
    return _size(layers) / max(_size(model), 1)


def _size(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))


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
    if in_place.forward_was_replaced(layer):
        return "`forward` was replaced on the layer, and would not run in FP8"
    return None


def _convert_layer(layer: Any, requantize_weight: bool) -> None:
    if isinstance(layer, nn.Linear):
        in_place.change_class(layer, Fp8Linear)
        layer.requantize_weight = requantize_weight  # type: ignore[assignment]
    else:
        layer.fp8_layout = layout_of(layer)
        in_place.change_class(layer, fp8_class_of(type(layer)))


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"
