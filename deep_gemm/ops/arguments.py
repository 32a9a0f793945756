"""Checks on the arguments that are not tensors. NumPy's scalars pass for Python's."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

from deep_gemm.errors import InputError

INTEGERS = int, torch.SymInt, Integral
_NATIVE: Any = int, torch.SymInt


def integer(op: str, name: str, value: int, least: int | None = 0) -> int:
    if type(value) is int and (least is None or value >= least):
        return value
    if not isinstance(value, INTEGERS):
        raise TypeError(f"{op}: `{name}` is {type(value).__name__}, but must be an integer")
    if least is not None and value < least:
        raise InputError(f"{op}: `{name}` is {value}, but must be at least {least}")
    return value if isinstance(value, _NATIVE) else int(value)


def integers(op: str, name: str, values: Sequence[int], count: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)) or not all(isinstance(x, INTEGERS) for x in values):
        raise TypeError(f"{op}: `{name}` is {values!r}, but must be a list or tuple of integers")
    if count is not None and len(values) != count:
        raise InputError(f"{op}: `{name}` is {values!r}, but must be {count} integers")
    return tuple([x if isinstance(x, _NATIVE) else int(x) for x in values])


def real(op: str, name: str, value: float) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: `{name}` is {type(value).__name__}, but must be a number")
    return float(value)
