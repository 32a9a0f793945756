"""Plans that allocate what they write. All that follows from a signature is worked out once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm._C import Plan
from deep_gemm.runtime import memory

Part = tuple[str, str, int]  # An address inside a tensor: its name, that of the tensor, and the offset in bytes.


class Result(NamedTuple):
    """A tensor that an operation allocates. Its address is the launch argument `name`. Sizes may be symbolic."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()  # Empty if it is contiguous.

    def empty(self, like: Tensor) -> Tensor:
        if self.strides:
            return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        return like.new_empty(self.shape, dtype=self.dtype)


def empty(like: Tensor, results: Sequence[Result | None]) -> Any:
    """For the reference and for tracing."""
    return tuple(None if result is None else result.empty(like) for result in results)


def fake_of(results_of: Callable[..., Sequence[Result | None]]) -> Callable[..., Any]:
    """The `fake` of an operation whose `ReturningPlan` has the results that follow from its arguments."""

    def fake(*args: Any) -> Any:
        made = empty(args[0], results_of(*args))
        return made[0] if len(made) == 1 else made

    return fake


class ReturningPlan:
    """A plan, with the results and further launch arguments that one signature needs."""

    def __init__(
        self, plan: Plan, results: Sequence[Result | None], numbers: dict[str, int], parts: Sequence[Part] = ()
    ) -> None:
        self._plan, self._count, self._numbers, self._parts = plan, len(results), numbers, parts
        self._results = [
            (position, each.name, each.shape, each.strides or _contiguous(each.shape), each.dtype)
            for position, each in enumerate(results)
            if each is not None
        ]

    def launch(self, device: int, stream: int, arguments: dict[str, Any]) -> Any:
        """Returns a tensor or None for each result: in a tuple, unless there is only one."""
        allocate = memory.allocator(device)
        made: list[Tensor | None] = [None] * self._count
        for position, name, shape, strides, dtype in self._results:
            made[position] = tensor = allocate(shape, strides, dtype)
            arguments[name] = tensor.data_ptr()
        for name, whole, offset in self._parts:
            arguments[name] = arguments[whole] + offset
        arguments |= self._numbers
        self._plan.launch_with(stream, arguments)
        return made[0] if self._count == 1 else tuple(made)


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
