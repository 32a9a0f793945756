"""Which layers `freeze` and `convert` leave alone: those that checkpoints skip, and those that they would break."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from deep_gemm.nn import in_place
from deep_gemm.nn.expert_modules import Unsupported, holds_experts, layout_of
from deep_gemm.nn.linear import Fp8Linear

_HEADS = "lm_head", "head", "embed_out", "score", "classifier", "qa_outputs"


def is_skipped(model: nn.Module, name: str) -> bool:
    """For `freeze`: whether the layer is in an output head, a router or an adapter, or its model wants it in FP32."""
    layer = model.get_submodule(name)
    for owner, path in _owners(model, name):
        if path[0] in _HEADS or (owner is model and name == "output"):
            return True
        if hasattr(type(owner), "get_output_embeddings") and owner.get_output_embeddings() is layer:
            return True
        kept = [*(getattr(owner, "_keep_in_fp32_modules", None) or ())]
        kept += getattr(owner, "_keep_in_fp32_modules_strict", None) or ()
        if any(f".{pattern}." in f".{'.'.join(path)}.weight." for pattern in kept):
            return True
    return is_router_or_adapter(model, name)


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


def obstacle(model: nn.Module, name: str) -> str | None:
    """Why a frozen layer cannot stand in for this linear layer or module of experts."""
    layer = model.get_submodule(name)
    if holds_experts(layer):
        try:
            weights: tuple[str, ...] = layout_of(layer).names
        except Unsupported as reason:
            return str(reason)
    elif type(layer) not in (nn.Linear, Fp8Linear):
        return f"{type(layer).__name__} may compute something else than nn.Linear does"
    elif set(layer.state_dict()) - {"bias"} != {"weight"} or type(layer.weight) is not nn.Parameter:
        return "the weight is no plain parameter: it is sharded, quantised or computed"
    else:
        weights = ("weight",)
    if in_place.forward_was_replaced(layer):
        return "`forward` was replaced on the layer"
    for owner, path in _owners(model, name):
        if any((path[-1], weight) in reads for reads in _reads_of_forward(owner) for weight in weights):
            return f"{type(owner).__name__} reads the weight itself"
    return None


def reasons(left: dict[str, list[str]]) -> list[str]:
    """For a warning: each obstacle, with the first few of the layers that have it."""
    return [f"{obstacle} ({_some(names)})" for obstacle, names in left.items()]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _owners(model: nn.Module, name: str) -> Iterator[tuple[Any, list[str]]]:
    """Each module above the layer, with the path from there."""
    path = name.split(".") if name else []
    for depth in range(len(path)):
        yield model.get_submodule(".".join(path[:depth])), path[depth:]


def _reads_of_forward(module: nn.Module) -> Iterator[frozenset[tuple[str, str]]]:
    """`_reads` of the module's `forward`, and of each of its methods that this may call."""
    methods, seen = [module.forward], {"forward"}
    for method in methods:
        if code := getattr(inspect.unwrap(method), "__code__", None):
            yield _reads(code)
            called = (getattr(type(module), name, None) for name in set(code.co_names) - seen)
            methods += [method for method in called if inspect.isfunction(method)]
            seen.update(code.co_names)


@functools.cache
def _reads(code: CodeType) -> frozenset[tuple[str, str]]:
    """Each `("a", "b")` for which the code has `x.a.b`, unless it only wants a device or a shape, which we keep."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for step in steps]
    chains = zip(names, names[1:], names[2:], strict=False)
    return frozenset((a, b) for a, b, c in chains if a and b and c not in ("device", "shape"))
