"""Registration with `torch.library`, and what autograd makes of our operators: a backward that raises."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deep_gemm.errors import InputError

NAMESPACE = "deepgemm_hopper"  # DeepGEMM's forks own `deep_gemm`, and may be loaded beside us.

_operators = getattr(torch.ops, NAMESPACE)


def register(
    name: str,
    function: Callable[..., object],
    writes: tuple[str, ...],
    kernel: Callable[..., object],
    fake: Callable[..., object],
    label: Callable[[tuple[Any, ...]], str],
) -> Any:
    """Defines an operator with the parameters of `function` after its first. `label` names a call in errors."""
    if not hasattr(_operators, name):  # Registrations last as long as the process, so they outlive a reload.
        qualified = f"{NAMESPACE}::{name}"
        torch.library.define(qualified, _schema(function, writes), tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "CompositeExplicitAutograd", kernel)
        torch.library.register_fake(qualified, fake)
        torch.library.impl(qualified, "Autograd", _autograd_kernel(getattr(_operators, name).default, label))
        for lazy in ("Negative", "Conjugate"):  # torch resolves such views only for outputs that are also returned.
            torch.library.impl(qualified, lazy, torch.library.fallthrough_kernel)
    return getattr(_operators, name).default


def _schema(function: Callable[..., object], writes: tuple[str, ...]) -> str:
    def prototype() -> None: ...

    signature = inspect.signature(function)
    prototype.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=writes)


def _autograd_kernel(operator: Any, label: Callable[[tuple[Any, ...]], str]) -> Callable[..., object]:
    written = [i for i, parameter in enumerate(operator._schema.arguments) if parameter.alias_info is not None]

    def kernel(*args: Any) -> object:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError(f"{label(args)} has no forward-mode derivative")
        sources = [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []
        inputs = [x for i, x in enumerate(args) if i not in written and isinstance(x, Tensor)]
        outputs = [args[i] for i in written if args[i] is not None]
        if sources and torch._C._are_functorch_transforms_active():  # Those that differentiate always run backward.
            raise _no_backward_error(label(args))
        if sources and any(x.is_inference() for x in outputs):
            raise InputError(
                f"{label(args)}: an input needs a gradient, but an output was made in inference mode, so nothing could "
                "record that it is lost. Call this in inference mode too, or under torch.no_grad()"
            )
        if sources and any(map(_is_in_a_leaf, outputs)) and any(x.requires_grad for x in inputs):
            raise InputError(
                f"{label(args)}: an input needs a gradient, but an output is a leaf that needs one too, or a view of "
                "one, so nothing could record that it is lost. Write to another tensor, or under torch.no_grad()"
            )
        with torch._C._AutoDispatchBelowAutograd():
            results = operator(*args)
        if sources:
            for output in (*(results if isinstance(results, tuple) else [results]), *outputs):
                if output is not None and output.is_floating_point() and not _is_in_a_leaf(output):
                    _refuse_backward(output, [x for x in sources if x is not output], label(args))
        return results

    return kernel


def _is_in_a_leaf(x: Tensor) -> bool:
    """Whether writing to `x` changes a leaf that needs a gradient. Such a tensor cannot be given a history."""
    return any(each is not None and each.requires_grad and each.is_leaf for each in (x._base, x))


def _refuse_backward(output: Tensor, sources: list[Tensor], op: str) -> None:
    """Makes a backward pass through `output` raise, with no copy."""
    if output._is_view():  # Those from `chunk` or made under `no_grad` would refuse a new history.
        torch._C._autograd._set_creation_meta(output, torch._C._autograd.CreationMeta.DEFAULT)
    _NoBackward.apply(output, op, *sources)  # type: ignore[no-untyped-call]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, op: str, *sources: Tensor) -> Tensor:
        ctx.op, ctx.inputs = op, [(x.shape, x.dtype) for x in (output, *sources)]
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own, *others = (_operators.no_backward(grad, shape, dtype, ctx.op) for shape, dtype in ctx.inputs)
        return own, None, *others


def _no_backward(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, op: str) -> Tensor:
    raise _no_backward_error(op)


def _no_backward_error(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op} has no backward pass, but a gradient reached its result. To train, use the layers of deep_gemm.nn. "
        "If no gradient should flow here, detach the inputs or call it under torch.no_grad()"
    )


# An operator, so that torch.compile can trace the backward pass, and the error comes only if that runs.
if not hasattr(_operators, "no_backward"):
    torch.library.custom_op(f"{NAMESPACE}::no_backward", _no_backward, mutates_args=()).register_fake(
        lambda grad, shape, dtype, op: grad.new_empty(shape, dtype=dtype)
    )
