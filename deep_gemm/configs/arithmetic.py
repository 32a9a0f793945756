"""Integer rounding."""

from __future__ import annotations

from typing import Any, TypeVar

Integral = TypeVar("Integral", bound=Any)  # Python integers and integer tensors alike.


def ceil_div(x: Integral, y: int) -> Integral:
    """The least integer not below x / y."""
    quotient: Integral = (x + y - 1) // y
    return quotient


def align(x: Integral, y: int) -> Integral:
    """The least multiple of y not below x."""
    multiple: Integral = ceil_div(x, y) * y
    return multiple
