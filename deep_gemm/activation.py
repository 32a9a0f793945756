"""Values for the `activation` argument of the expert layer and of the `*_swiglu` GEMMs.

Calling one on FP32 tensors gives its plain formula. Below, g is the gate product and u is the up product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from deep_gemm.configs.gemm import Activation as _Constants
from deep_gemm.errors import InputError
from deep_gemm.ops import arguments

__all__ = ["Activation", "GeGLU", "ReLU2", "SoftCappedGLU", "SwiGLU"]

_SMALLEST, _LARGEST = 1e-30, 1e30  # The kernels hold each constant, and a cap's reciprocal, in FP32.


@dataclass(frozen=True)
class Activation:
    """The base of the four values, for annotations. The kernels know no others."""

    gated: ClassVar[bool] = True  # Whether the first weight has gate rows before its up rows.
    if TYPE_CHECKING:  # No real field: torch.compile up to 2.11 would count it among the positional arguments.
        _constants: tuple[float, ...] = field(init=False)

    def _set(self, constants: _Constants) -> None:
        """As plain floats, which an operator's schema can hold and a plan's key hashes quickly."""
        object.__setattr__(self, "_constants", tuple([float(value) for value in constants]))

    def _number(self, name: str, value: float, least: float = _SMALLEST) -> float:
        op = type(self).__name__
        if not least <= (number := arguments.real(op, name, value)) <= _LARGEST:
            raise InputError(f"{op}: `{name}` is {value}, but must be between {least} and {_LARGEST}")
        return number


@dataclass(frozen=True)
class SwiGLU(Activation):
    """`g' sigmoid(alpha g') (clip(u, ±limit) + beta)`, with `g' = min(g, limit)`.

    With `limit_after`, the limit applies to `g sigmoid(alpha g)` in place of g.
    """

    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    limit_after: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.limit_after, bool):
            raise TypeError(f"SwiGLU: `limit_after` is {type(self.limit_after).__name__}, but must be a bool")
        limit = math.inf if self.limit is None or self.limit == math.inf else self._number("limit", self.limit)
        before, after = (math.inf, limit) if self.limit_after else (limit, math.inf)
        alpha, beta = self._number("alpha", self.alpha, -_LARGEST), self._number("beta", self.beta, -_LARGEST)
        self._set(_Constants(gate_limit=before, up_limit=limit, output_limit=after, alpha=alpha, beta=beta))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
            gate = gate if self.limit_after else gate.clamp(max=self.limit)
        swish = gate * torch.sigmoid(self.alpha * gate)
        if self.limit is not None and self.limit_after:
            swish = swish.clamp(max=self.limit)
        return swish * (up + self.beta)


@dataclass(frozen=True)
class SoftCappedGLU(Activation):
    """`gate_cap tanh(g / gate_cap) sigmoid(g) up_cap tanh(u / up_cap)`."""

    gate_cap: float
    up_cap: float

    def __post_init__(self) -> None:
        gate_cap, up_cap = self._number("gate_cap", self.gate_cap), self._number("up_cap", self.up_cap)
        self._set(_Constants(gate_limit=gate_cap, up_limit=up_cap, soft_caps=True))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        capped_gate = self.gate_cap * torch.tanh(gate / self.gate_cap)
        return capped_gate * torch.sigmoid(gate) * (self.up_cap * torch.tanh(up / self.up_cap))


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(g) u`, with GELU in its tanh form."""

    def __post_init__(self) -> None:
        alpha = math.sqrt(8 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z).
        self._set(_Constants(alpha=alpha, cubic=0.044715 * alpha))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True)
class ReLU2(Activation):
    """`relu(u)²`. There is no gate."""

    gated: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._set(_Constants(gated=False))

    def __call__(self, up: Tensor) -> Tensor:
        return up.relu().square()
