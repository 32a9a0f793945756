"""Checks on tensors. Each error names the argument, what came and what was expected."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.errors import InputError

MAX_SIZE = 2**30 - 2**22  # Of one dimension: kernels count its bytes in 32 bits, and step a little past the end.
MAX_GROUPS = 1024
TMA_ALIGNMENT = 16  # Bytes.
FLOAT_DTYPES = torch.bfloat16, torch.float16, torch.float32
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16) + (
    (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
)


class Checker:
    """Checks the tensors of one call. Errors speak of a tensor named `scale_x` as "the scales of `x`"."""

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(self, message: str) -> InputError:
        return InputError(f"{self.op}: {message}")

    def strided(self, name: str, x: object) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.op}: {_is(name)} {type(x).__name__}, but must be a tensor")
        # torch.compile takes neither kind, and forbids the question in a backward pass.
        if not torch.compiler.is_dynamo_compiling() and (x.is_nested or x.layout != torch.strided):
            raise self.fail(f"{_is(name)} {'nested' if x.is_nested else x.layout}, but must be a plain, strided tensor")

    def device(self, name: str, x: Tensor, expected: torch.device) -> None:
        if x.device != expected:
            raise self.fail(f"{_is(name)} on {x.device}, but must be on {expected} like the first operand")

    def allocated(self, name: str, x: Tensor) -> None:
        if x.numel() and x.untyped_storage().data_ptr() == 0:
            raise self.fail(f"{_has(name)} shape {tuple(x.shape)}, but no memory, as after FSDP has freed a weight")

    def overlap(self, name: str, x: Tensor, other: str | None) -> InputError:
        """The error for an output that overlaps another or, if `other` is None, itself."""
        if other is None:
            return self.fail(f"{_has(name)} strides {x.stride()}, but no two elements of an output may overlap")
        return self.fail(f"{_is(other)} in the memory of {_label(name)}, but outputs must not overlap")

    def tensor(self, name: str, x: Tensor, dtypes: Sequence[torch.dtype], dims: int | None) -> None:
        """With None for `dims`, `x` is a flat buffer of any shape and size."""
        if x.dtype not in dtypes:
            raise self.fail(f"{_has(name)} dtype {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if dims is None:
            return
        if len(shape := x.shape) != dims:
            raise self.fail(f"{_has(name)} shape {tuple(shape)}, but must have {dims} dimensions")
        if any(size > MAX_SIZE for size in shape):  # Under torch 2.6, `max` would specialise on the sizes' order.
            raise self.fail(f"{_has(name)} shape {tuple(shape)}, but no dimension may exceed {MAX_SIZE}")

    def shape(self, name: str, x: Tensor, expected: Sequence[int], reason: str) -> None:
        if x.shape != tuple(expected):
            raise self.fail(f"{_has(name)} shape {tuple(x.shape)}, but {reason} {tuple(expected)}")

    def exactly(self, name: str, x: Tensor, dtype: torch.dtype, shape: tuple[int, ...], reason: str) -> None:
        if x.dtype != dtype or x.shape != shape:
            self.tensor(name, x, (dtype,), None)
            self.shape(name, x, shape, reason)

    def contiguous(self, name: str, x: Tensor) -> None:
        if not x.is_contiguous():
            raise self.fail(f"{_has(name)} strides {x.stride()}, but must be contiguous")

    def aligned(self, name: str, x: Tensor) -> None:
        if x.data_ptr() % TMA_ALIGNMENT:
            raise self.fail(f"`{name}` starts at {x.data_ptr():#x}, but needs a multiple of {TMA_ALIGNMENT} bytes")

    def output(self, d: Tensor, shape: Sequence[int], c: Tensor | None = None) -> None:
        self.tensor("d", d, FLOAT_DTYPES, len(shape))
        self.shape("d", d, shape, "the operands give")
        if d.numel() and d.stride(-1) != 1 and d.shape[-1] > 1:
            raise self.fail(f"`d` has strides {d.stride()}, but needs a last stride of 1")
        if c is not None:
            self.exactly("c", c, d.dtype, d.shape, "must match `d`, which has")

    def indices(self, name: str, x: Tensor, count: int, reason: str) -> None:
        if x.dtype != torch.int32 or x.shape != (count,) or not x.is_contiguous():
            self.exactly(name, x, torch.int32, (count,), reason)
            self.contiguous(name, x)

    def groups(self, name: str, count: int) -> None:
        if not 1 <= count <= MAX_GROUPS:
            raise self.fail(f"`{name}` has {count} groups, but must have 1 to {MAX_GROUPS}")


def _label(name: str) -> str:
    return f"the scales of `{name.removeprefix('scale_')}`" if name.startswith("scale_") else f"`{name}`"


def _has(name: str) -> str:
    return f"{_label(name)} {'have' if name.startswith('scale_') else 'has'}"


def _is(name: str) -> str:
    return f"{_label(name)} {'are' if name.startswith('scale_') else 'is'}"
