"""Launches of kernels that have no tactic to choose, for which one plan serves any sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from deep_gemm.configs.launch import Arg, Launch, Size
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.ops.call import Call


def launch(call: Call, spec: KernelSpec, values: Mapping[str, Any], grid: tuple[Size, ...]) -> None:
    """A value is a number, a tensor for its address, an `Arg` for one of the call's arguments, or None for zero."""
    if 0 in grid:
        return
    numbers = call.arguments
    numbers.update(zip("XYZ", grid, strict=False))
    for path, value in values.items():
        if not isinstance(value, (int, float)):
            value = 0 if value is None else numbers[value.name] if isinstance(value, Arg) else value.data_ptr()
        numbers[path] = value

    def steps() -> list[Launch]:
        return [Launch(spec, {path: Arg(path) for path in values}, tuple(map(Arg, "XYZ"[: len(grid)])))]

    call.run_by_key((spec.name, *values), steps)
