"""A launch as a value: what Python decides once, with holes for what changes from call to call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from deep_gemm.jit.spec import KernelSpec


class Arg(NamedTuple):
    """Stands for `ceil(arguments[index] / per) * times` in `plan.launch(stream, *arguments)`."""

    index: int  # type: ignore[assignment]  # Hides `tuple.index`.
    times: int = 1
    per: int = 1
    multiple_of: int = 1  # A launch raises InputError unless this divides the argument: a pointer's alignment.


Size = int | Arg


def times(size: Size, factor: int) -> Size:
    return size._replace(times=size.times * factor) if isinstance(size, Arg) else size * factor


class TensorMap(NamedTuple):
    """A TMA descriptor of rank 1 to 5, innermost dimension first. Reads beyond its sizes give zeros."""

    dtype: Literal["uint8", "bfloat16", "float16", "float32"]
    address: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]  # In bytes, for every dimension but the innermost.
    box: tuple[int, ...]
    swizzle: int = 0  # In bytes: 0, 32, 64 or 128.
    l2_promotion: int = 0  # In bytes: 0, 64, 128 or 256.


Values = Mapping[str, int | float | Arg | TensorMap]  # By the dotted paths of a kernel's parameters.


def under(prefix: str, values: Values) -> Values:
    """The same values, as fields of the struct called `prefix`."""
    return {f"{prefix}.{path}": value for path, value in values.items()}


class Launch(NamedTuple):
    """Parameters that `values` leaves out are zero. `grid` counts CTAs, and clusters lie along its first dimension."""

    spec: KernelSpec
    values: Values
    grid: tuple[Size, ...]
    shared_bytes: int | None = None  # By default the spec's.
    cluster: int = 1
