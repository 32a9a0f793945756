"""Turns a model's linear layers into FP8 ones, and says which it could not."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import MethodType
from typing import TypeVar

from torch import nn

from deep_gemm.nn.linear import Fp8Linear

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model, filter: Callable[[str, nn.Linear], bool] | None = None, *, requantize_weight: bool = True
) -> Model:
    """Turns each `nn.Linear` that `filter(name, layer)` accepts into an `Fp8Linear`, in place, and returns `model`.

    A subclass of `nn.Linear`, or a layer whose `forward` was replaced, may compute something else and is left alone.
    A warning names such layers, or says why nothing was converted.
    """
    converted = filtered = already = 0
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Fp8Linear):
            already += 1
        elif isinstance(layer, nn.Linear) and filter is not None and not filter(name, layer):
            filtered += 1
        elif obstacle := _obstacle(layer):
            left.setdefault(obstacle, []).append(name or "the model itself")
        elif isinstance(layer, nn.Linear):
            _convert_layer(layer, requantize_weight)
            converted += 1

    reasons = [f"{obstacle} ({_some(names)})" for obstacle, names in left.items()]
    if not converted:
        reasons += [f"`filter` refused {_layers(filtered)}"] if filtered else []
        reasons += [f"it found {_layers(already)} in FP8 already"] if already else []
        reasons = reasons or [f"{type(model).__name__} holds no nn.Linear"]
    if reasons:
        done = f"{_layers(converted)} and left others" if converted else "nothing"
        warnings.warn(f"deep_gemm.nn.convert converted {done}: {'; '.join(reasons)}", stacklevel=2)
    return model


def _obstacle(layer: nn.Module) -> str | None:
    """Why a layer that multiplies by a weight cannot become an `Fp8Linear`."""
    kind = type(layer).__name__
    if not isinstance(layer, nn.Linear):
        # GPT-2's, from transformers.
        return f"{kind} is no nn.Linear, and stores its weight transposed" if kind == "Conv1D" else None
    if type(layer) is not nn.Linear:
        return f"{kind} is a subclass of nn.Linear, which may compute something else"
    if getattr(layer, _innermost_forward(layer)) != MethodType(nn.Linear.forward, layer):
        return "`forward` was replaced on the layer, and would not run in FP8"
    return None


def _innermost_forward(layer: nn.Linear) -> str:
    """The attribute that holds the product itself. accelerate's hooks wrap `forward`, and call `_old_forward`."""
    hooked = hasattr(layer, "_hf_hook") and hasattr(layer, "_old_forward")
    return "_old_forward" if hooked and getattr(layer.forward, "__wrapped__", None) == layer._old_forward else "forward"


def _convert_layer(layer: nn.Linear, requantize_weight: bool) -> None:
    """It stays the same object, so hooks, tied weights, shared layers and optimisers all carry over."""
    attribute = _innermost_forward(layer)
    layer.__class__ = Fp8Linear
    layer.requantize_weight = requantize_weight  # type: ignore[assignment]
    if attribute in vars(layer):  # A method that was bound before does not follow the class.
        setattr(layer, attribute, MethodType(Fp8Linear.forward, layer))


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
