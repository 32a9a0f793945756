"""Launches of kernels that have no tactic to choose, for which one plan serves any sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from deep_gemm.configs.launch import Arg, Launch, Values
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.ops.call import Call
from deep_gemm.runtime.results import Result, ReturningPlan


def launch(call: Call, spec: KernelSpec, values: Values, grid: tuple[Any, ...], results: Sequence[Result]) -> Any:
    """Allocates and returns `results`. Later calls with the same signature do so without their function.

    A value is a number, or an `Arg` for the address of one of the call's tensors or results.
    """
    addresses = {path: value for path, value in values.items() if isinstance(value, Arg)}
    sizes = dict(zip(("grid.x", "grid.y", "grid.z"), grid, strict=False))
    numbers: dict[str, Any] = {f".{path}": value for path, value in values.items() if path not in addresses}

    def steps() -> list[Launch]:
        return [Launch(spec, {path: Arg(f".{path}") for path in values} | addresses, tuple(map(Arg, sizes)))]

    plan = call.plan_by_key((spec.name, *values, *addresses.items()), steps)
    return call.run_returning(ReturningPlan(plan, results, numbers | sizes))


def addresses(call: Call, *names: str) -> dict[str, Arg]:
    """Of those of these tensors that the call has, for the kernel's parameters of the same names."""
    return {name: Arg(name) for name in names if call[name] is not None}
