"""An activation on its way through an operator, whose schema holds it as a list of floats."""

from __future__ import annotations

from collections.abc import Sequence

from deep_gemm import activation
from deep_gemm.configs.gemm import Activation
from deep_gemm.ops.checks import Checker

DEFAULT = activation.SwiGLU()
SIZE_MULTIPLE = 32  # Of the values that an activation gives for a row.

# Not their subclasses, whose formulas the kernels would ignore.
_KINDS = activation.SwiGLU, activation.SoftCappedGLU, activation.GeGLU, activation.ReLU2


def pack(op: str, value: activation.Activation) -> tuple[float, ...]:
    if type(value) not in _KINDS:
        raise TypeError(f"{op}: `activation` is {value!r}, but must be a value of deep_gemm.activation, like SwiGLU()")
    return value._constants


def unpack(constants: Sequence[float]) -> Activation:
    gated, gate_limit, up_limit, output_limit, alpha, cubic, beta, soft_caps = constants
    return Activation(bool(gated), gate_limit, up_limit, output_limit, alpha, cubic, beta, bool(soft_caps))


def check_inner(check: Checker, name: str, rows: int, gated: bool) -> int:
    """Returns the width after the activation, for a weight with this many rows in each matrix."""
    if rows % (SIZE_MULTIPLE * (1 + gated)):
        needed = "2 * inner" if gated else "inner"
        raise check.fail(f"`{name}` has {rows} rows, but needs {needed}, with inner a multiple of {SIZE_MULTIPLE}")
    return rows // (1 + gated)
