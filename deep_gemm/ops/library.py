"""Registration with `torch.library`, so that `torch.compile` can put our operations in its graphs.

The dispatcher costs about as much as the rest of a warm call, so only traced code goes through it:

    @operator("scale", mutates=("d",))
    def _scale(d: torch.Tensor, factor: float) -> None: ...

    def scale(d: torch.Tensor, factor: float) -> None:
        (_scale.traced if torch.compiler.is_compiling() else _scale.eager)(d, factor)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

import torch

NAMESPACE = "deepgemm_hopper"  # DeepGEMM's forks own `deep_gemm`, and may be loaded beside us.

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Operator(Generic[P, R]):
    """The two ways to call one operation."""

    eager: Callable[P, R]  # The plain function.
    traced: Callable[P, R]  # `torch.ops.deepgemm_hopper.<name>.default`, which ends in the same function.


def operator(
    name: str, mutates: tuple[str, ...] = (), fake: Callable[..., object] | None = None
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Registers a function of tensors, optional tensors and scalars, whose annotations give its schema.

    `mutates` names the arguments that it writes. `fake` takes the same arguments, with symbolic sizes, and returns
    empty tensors with the real results' sizes and strides; a function that returns None needs none.
    """

    def register(function: Callable[P, R]) -> Operator[P, R]:
        namespace, qualified = getattr(torch.ops, NAMESPACE), f"{NAMESPACE}::{name}"
        if not hasattr(namespace, name):  # Registrations last as long as the process, so they outlive a reload.
            schema = torch.library.infer_schema(function, mutates_args=mutates)
            torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
            torch.library.impl(qualified, ("cpu", "cuda"), function)
            # As in eager calls, autograd records nothing: gradients are the business of `deep_gemm.nn`.
            torch.library.impl(qualified, "Autograd", torch.library.fallthrough_kernel)
            torch.library.register_fake(qualified, fake or _no_result)
        return Operator(function, getattr(namespace, name).default)

    return register


def _no_result(*args: object, **kwargs: object) -> None:
    return None
