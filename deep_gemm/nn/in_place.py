"""Changes what a layer computes while it stays the same object, so that hooks, sharing and optimisers carry over."""

from __future__ import annotations

from types import MethodType

from torch import nn


def forward_was_replaced(layer: nn.Module) -> bool:
    """Whether the layer runs something other than its class's `forward`, and so would ignore a new class."""
    return bool(getattr(layer, _innermost_forward(layer)) != MethodType(type(layer).forward, layer))


def change_class(layer: nn.Module, new: type[nn.Module]) -> None:
    attribute = _innermost_forward(layer)
    layer.__class__ = new
    if attribute in vars(layer):  # A method that was bound before does not follow the class.
        setattr(layer, attribute, MethodType(new.forward, layer))


def _innermost_forward(layer: nn.Module) -> str:
    """The attribute that holds the product itself. accelerate's hooks wrap `forward`, and call `_old_forward`."""
    hooked = hasattr(layer, "_hf_hook") and hasattr(layer, "_old_forward")
    return "_old_forward" if hooked and getattr(layer.forward, "__wrapped__", None) == layer._old_forward else "forward"
