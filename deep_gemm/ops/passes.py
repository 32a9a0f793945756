"""Operations that return new tensors, and whose time on the host is what counts.

All that follows from a signature is worked out once. A later call with it only allocates and launches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.gemm import Gemm
from deep_gemm.configs.launch import Arg, Launch, Limits, Scratch, Step
from deep_gemm.ops.call import most_rows
from deep_gemm.ops.gemm import planning
from deep_gemm.ops.operation import Operation, R
from deep_gemm.runtime import device, plan

Result = tuple[str, tuple[int, ...], torch.dtype]  # The name of its address, its shape and its dtype.
Part = tuple[str, str, int]  # An address inside a tensor: its name, that of the tensor, and the offset in bytes.

_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


class Pass(NamedTuple):
    count: int  # type: ignore[assignment]  # Of results, with those that are None.
    tensors: list[tuple[int, str, tuple[int, ...], tuple[int, ...], torch.dtype]]  # Results by position, then scratch.
    m: int
    parts: list[Part]
    plan_key: str  # A string remembers its hash.
    steps: list[Launch | Gemm]


def describe(results: list[Result | None], m: int, parts: list[Part], steps: list[Step | Gemm], key: object) -> Any:
    """What a function returns in place of its results. The text of `key` holds all that `steps` depends on."""
    end, parts = 0, parts.copy()
    for name, size in (step for step in steps if isinstance(step, Scratch)):
        parts.append((name, "scratch", end))
        end += align(ceil_div(m, size.per) * size.times if isinstance(size, Arg) else size, 256)
    wanted = enumerate([*results, ("scratch", (end,), torch.uint8)])
    tensors = [(position, each[0], each[1], _strides(each[1]), each[2]) for position, each in wanted if each]
    launches = [step for step in steps if not isinstance(step, Scratch)]
    return Pass(len(results), tensors, m, parts, repr((key, most_rows(m))), launches)


class PassOperation(Operation[R]):
    """Its function returns either its results or, from `describe`, how kernels compute them."""

    def __init__(self, function: Callable[..., R], name: str, label: str, results: Callable[..., Any]) -> None:
        super().__init__(function, name, label=label, fake=lambda *args: empty(args[0], results(*args)))
        self._known: dict[Hashable, Pass] = {}

    def _run(self, args: tuple[Any, ...], reading: tuple[tuple[Any, ...], torch.device, int, dict[str, Any]]) -> Any:
        signature, where, index, values = reading
        known: Any = self._known.get(signature)
        if known is None or not device.runs_kernels(self._label or "", where):
            if type(known := super()._run(args, reading)) is not Pass:
                return known
            if len(self._known) >= plan.MAX_PLANS:
                self._known.clear()
            self._known[signature] = known
        count, tensors, values["m"], parts, plan_key, _ = known
        stream = device.current_stream(index)
        limits = device.limits(index, stream)
        if (found := plan.cache.get(key := (plan_key, index, limits))) is None:
            found = plan.remember(key, plan.make_plan(_launches(known, limits), index, limits.pdl))

        # Inductor's allocators skip the dispatcher, and take a fraction of the time.
        allocate = _empty_strided_cpu if index < 0 else _empty_strided_cuda
        if index >= 0 and index != _current_device():
            allocate = partial(_empty_on, where)
        made: list[Tensor | None] = [None] * (count + 1)
        for position, name, shape, strides, dtype in tensors:
            made[position] = tensor = allocate(shape, strides, dtype)
            values[name] = tensor.data_ptr()
        for name, whole, offset in parts:
            values[name] = values[whole] + offset
        found.launch_with(stream, values)
        made.pop()  # torch gives freed memory only to later work on the same stream.
        return tuple(made)


def pass_operation(name: str, label: str, results: Callable[..., Any]) -> Callable[[Callable[..., R]], Operation[R]]:
    """`results` takes the function's arguments, with symbolic sizes, and returns a `Result` or None for each."""
    return lambda function: PassOperation(function, name, label, results)


def empty(like: Tensor, results: list[Result | None]) -> Any:
    return tuple(None if each is None else like.new_empty(each[1], dtype=each[2]) for each in results)


def _launches(known: Pass, limits: Limits) -> list[Launch]:
    launches = []
    for step in known.steps:
        if isinstance(step, Gemm):
            rows = most_rows(known.m) if isinstance(step.m, Arg) else step.m
            launches += planning.choose_dense(step, rows, limits).launches(step)
        else:
            launches.append(step)
    return launches


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _empty_on(where: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=where)
