"""One call of an operation, as its function sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from deep_gemm._C import Plan
from deep_gemm.configs.launch import Arg, Limits, Size, Step, View
from deep_gemm.configs.problem import bucket
from deep_gemm.ops.checks import MAX_SIZE, Checker
from deep_gemm.runtime import plan
from deep_gemm.runtime.reader import Role
from deep_gemm.runtime.results import ReturningPlan

M = Arg("m")


@dataclass(slots=True)
class Call:
    operation: Callable[..., Any]
    op: str  # What errors call the operation.
    roles: Mapping[str, tuple[int, Role]]  # By name: each parameter's position and role.
    args: tuple[Any, ...]
    layouts: bytes  # The tensors' part of the signature.
    arguments: dict[str, Any]  # For the launch: each tensor's address and each number, under its parameter's name.
    device: int
    stream: int
    gpu_limits: Limits | None
    alignment: int  # As `key` holds it. Another thread may have changed the setting since.
    key: Hashable
    compile_only: bool

    @property
    def check(self) -> Checker:
        return Checker(self.op)

    @property
    def on_gpu(self) -> bool:
        """False where the reference must run."""
        return self.gpu_limits is not None

    @property
    def limits(self) -> Limits:
        assert self.gpu_limits is not None
        return self.gpu_limits

    def __getitem__(self, name: str) -> Any:
        """An argument, or None if the operation has no such parameter."""
        return self.args[self.roles[name][0]] if name in self.roles else None

    def view(self, name: str) -> View:
        """A tensor argument, with an `Arg` for each size and stride that the signature leaves out."""
        role, view = self.roles[name][1], view_of(name, self[name])
        shape: list[Size] = [*view.shape]
        strides: list[Size] = [*view.strides]
        if role.row_axis:
            shape[role.row_axis] = M
        for axis, argument in role.any_strides:
            if -axis <= len(strides):
                strides[axis] = Arg(argument)
        return view._replace(shape=tuple(shape), strides=tuple(strides))

    def optional_view(self, name: str) -> View | None:
        return None if self[name] is None else self.view(name)

    def run(self, steps: Iterable[Step]) -> None:
        """Plans and launches. Later calls with this signature and range launch the same plan, with no checks."""
        assert self.key is not None
        made = plan.remember(self.key, plan.make_plan(steps, self.device, self.limits.pdl))
        if not self.compile_only:
            made.launch_with(self.stream, self.arguments)

    def run_by_key(self, key: Hashable, steps: Callable[[], Iterable[Step]], **more: int) -> None:
        """For a function that runs on every call. `key` holds all that `steps` depends on, apart from the limits."""
        found = self.plan_by_key(key, steps)
        if not self.compile_only:
            found.launch_with(self.stream, self.arguments | more)

    def run_returning(self, returning: ReturningPlan) -> Any:
        """`run` for an operation that allocates its results."""
        assert self.key is not None
        return plan.remember(self.key, returning).launch(self.device, self.stream, self.arguments)

    def plan_by_key(self, key: Hashable, steps: Callable[[], Iterable[Step]]) -> Plan:
        key = self.operation, self.device, self.gpu_limits, key
        return plan.cache.get(key) or plan.remember(key, plan.make_plan(steps(), self.device, self.limits.pdl))

    def again(self, **copies: Tensor | str) -> None:
        """Does the work of this call with copies in place of some inputs."""
        self.operation(*(copies.get(name, value) for name, value in zip(self.roles, self.args, strict=True)))


@lru_cache(maxsize=1 << 15)
def most_rows(m: int) -> int:
    """The top of the range of M that shares a GEMM's plan with `m`. No range holds 0, or reaches past the limit."""
    return min(bucket(m), MAX_SIZE) if 0 < m <= MAX_SIZE else m


def range_of_m(arguments: dict[str, Any]) -> int:
    return most_rows(arguments["m"])


def no_range(arguments: dict[str, Any]) -> None:
    """For an operation that has all its sizes in the signature."""


def view_of(name: str, x: Tensor) -> View:
    """A tensor whose address is the launch argument `name`, and whose sizes and strides are fixed."""
    return View(Arg(name), dtype_name(x.dtype), tuple(x.shape), x.stride())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
