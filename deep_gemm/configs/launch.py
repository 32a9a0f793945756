"""A launch as a value: what Python decides once, with holes for what changes from call to call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from deep_gemm.jit.spec import KernelSpec


class Arg(NamedTuple):
    """Stands for `ceil(value / per) * times` in `plan.launch(stream, name=value)`."""

    name: str
    times: int = 1
    per: int = 1
    multiple_of: int = 1  # A launch raises InputError unless this divides the argument: a pointer's alignment.


Size = int | Arg


def times(size: Size, factor: int) -> Size:
    return size._replace(times=size.times * factor) if isinstance(size, Arg) else size * factor


def count_blocks(size: Size, length: int) -> Size:
    """How many blocks of `length` cover `size`."""
    if not isinstance(size, Arg):
        return -(-size // length)
    if size.times != 1:
        raise ValueError(f"a launch divides before it multiplies, so it cannot divide {size}")
    return size._replace(per=size.per * length)


def product(*sizes: Size) -> Size:
    """At most one of the sizes may be an `Arg`."""
    varying = [size for size in sizes if isinstance(size, Arg)]
    if len(varying) > 1:
        raise ValueError(f"a launch cannot multiply its arguments {varying}")
    return times(varying[0] if varying else 1, math.prod(size for size in sizes if not isinstance(size, Arg)))


_ITEM_SIZES = {"uint8": 1, "float8_e4m3fn": 1, "float8_e8m0fnu": 1, "bfloat16": 2, "float16": 2, "float32": 4}
_ITEM_SIZES |= {"int8": 1, "int32": 4, "int64": 8}


class View(NamedTuple):
    """A tensor as a plan knows it."""

    address: Arg
    dtype: str  # torch's name, such as "bfloat16".
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # In elements.

    @property
    def itemsize(self) -> int:
        return _ITEM_SIZES[self.dtype]


class Limits(NamedTuple):
    """What the settings and the stream's context allow a call. The defaults are a whole H100 SXM or H200."""

    sms: int = 132
    all_sms: bool = True  # False under a budget: no more CTAs than `sms` may then exist.
    max_cluster: int = 8
    batch_invariant: bool = False  # A row's bits must not depend on M.
    pdl: bool = True


class TensorMap(NamedTuple):
    """A TMA descriptor of rank 1 to 5, innermost dimension first. Reads beyond its sizes give zeros."""

    dtype: str  # "uint8", "bfloat16", "float16" or "float32".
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


class Scratch(NamedTuple):
    """Memory that lasts for one call of a plan. `Arg(name)` is its address."""

    name: str
    bytes: Size


Step = Launch | Scratch  # A plan is a sequence of these.
