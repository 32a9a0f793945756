"""Numbered launch arguments, for the operations that do not name theirs yet."""

from __future__ import annotations

from typing import Any

from deep_gemm.configs import launch
from deep_gemm.configs.launch import TensorMap
from deep_gemm.runtime import plan, settings

__all__ = ["Arg", "Plan", "TensorMap", "make_plan"]

Arg = launch.Arg


class Plan:
    def __init__(self, named: plan.Plan, skippable: bool) -> None:
        self.named, self.skippable = named, skippable

    def launch(self, stream: int, *arguments: Any) -> None:
        if not (self.skippable and settings.this_thread.compile_only):
            self.named.launch(stream, **{str(index): value for index, value in enumerate(arguments)})


def make_plan(spec: Any, device: int, values: Any, **options: Any) -> Plan:
    def named(x: Any) -> Any:
        if isinstance(x, Arg):
            return x._replace(name=str(x.name))
        if isinstance(x, TensorMap):
            return TensorMap(*map(named, x))
        return tuple(map(named, x)) if isinstance(x, tuple) else x

    options["grid"] = named(options["grid"])
    single = launch.Launch(spec, {path: named(value) for path, value in values.items()}, **options)
    return Plan(plan.make_plan([single], device, settings.pdl), "gemm" in spec.name)
