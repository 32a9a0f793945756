"""Running tests conditionally."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def get_arch_major() -> int:
    """The current GPU's major compute capability: 9 on Hopper."""
    return torch.cuda.get_device_capability()[0]


def test_filter(condition: Callable[[], bool]) -> Callable[[Callable[P, R]], Callable[P, R | None]]:
    """A decorator: the function runs only if `condition()` holds at the time of the call."""

    def decorate(function: Callable[P, R]) -> Callable[P, R | None]:
        @functools.wraps(function)
        def filtered(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if condition():
                return function(*args, **kwargs)
            print(f"{function.__name__}: filtered out")
            return None

        return filtered

    return decorate


# Otherwise pytest would collect it from every test module that imports it.
test_filter.__test__ = False  # type: ignore[attr-defined]


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator: if `condition()` holds, the environment variable `name` is unset during the call."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def without_variable(*args: P.args, **kwargs: P.kwargs) -> R:
            saved = os.environ.pop(name, None) if condition() else None
            try:
                return function(*args, **kwargs)
            finally:
                if saved is not None:
                    os.environ[name] = saved

        return without_variable

    return decorate
