"""Which layers of a model `freeze` takes: not those that checkpoints skip, nor those that it would break."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, MethodType
from typing import Any

from torch import nn

from deep_gemm.nn.conversion import _innermost_forward, is_router_or_adapter
from deep_gemm.nn.expert_modules import Unsupported, holds_experts, layout_of
from deep_gemm.nn.linear import Fp8Linear

_HEADS = "lm_head", "head", "embed_out", "score", "classifier", "qa_outputs"


def is_skipped(model: nn.Module, name: str) -> bool:
    """Whether the layer is in an output head, a router or an adapter, or is one that its model wants in FP32."""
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
    if getattr(layer, _innermost_forward(layer)) != MethodType(type(layer).forward, layer):
        return "`forward` was replaced on the layer"
    for owner, path in _owners(model, name):
        if any((path[-1], weight) in reads for reads in _reads_of_forward(owner) for weight in weights):
            return f"{type(owner).__name__} reads the weight itself"
    return None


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
