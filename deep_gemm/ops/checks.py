"""Checks on tensors. Each error names the argument, what came and what was expected."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.errors import InputError
from deep_gemm.ops.gemm import Gemm

MAX_SIZE = 2**30 - 2**22  # Of one dimension: kernels count its bytes in 32 bits, and step a little past the end.
MAX_GROUPS = 1024
OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DENSE_RECIPES = ((1, 128, 128), (1, 1, 128), (1, 32, 32))

Recipe = tuple[int, int, int]


class Checker:
    """Checks the tensors of one call. All must be on the device of the first."""

    def __init__(self, op: str, first: Tensor) -> None:
        self.op, self.device = op, first.device

    def fail(self, message: str) -> InputError:
        return InputError(f"{self.op}: {message}")

    def tensor(self, label: str, x: Tensor, dtypes: Sequence[torch.dtype], dims: int | None) -> None:
        """`label` is "`name`" or "the scales of `name`"."""
        has, is_ = ("have", "are") if label.startswith("the scales") else ("has", "is")
        if x.device != self.device:
            raise self.fail(f"{label} {is_} on {x.device}, but must be on {self.device} like the first operand")
        if x.dtype not in dtypes:
            raise self.fail(f"{label} {has} dtype {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if dims is None:  # A flat buffer, of any shape and size.
            return
        if x.dim() != dims:
            raise self.fail(f"{label} {has} shape {tuple(x.shape)}, but must have {dims} dimensions")
        if max(x.shape) > MAX_SIZE:
            raise self.fail(f"{label} {has} shape {tuple(x.shape)}, but no dimension may exceed {MAX_SIZE}")

    def shape(self, label: str, x: Tensor, expected: Sequence[int], reason: str) -> None:
        if x.shape != tuple(expected):
            has = "have" if label.startswith("the scales") else "has"
            raise self.fail(f"{label} {has} shape {tuple(x.shape)}, but {reason} {tuple(expected)}")

    def operands(
        self, gemm: Gemm, blocks: Sequence[int], a_dims: int, b_dims: int, recipes: Sequence[Recipe] = DENSE_RECIPES
    ) -> None:
        """Both operands and their scales, each on its own and against the other."""
        a, scale_a, b, scale_b = gemm[:4]
        self.operand("a", a, scale_a, a_dims)
        self.operand("b", b, scale_b, b_dims)
        if a.shape[-1] != b.shape[-1]:
            raise self.fail(f"`b` has K = {b.shape[-1]}, but `a` has K = {a.shape[-1]}, and they must be equal")
        if scale_a is not None and scale_b is not None:
            self.recipe(blocks, *recipes)
            self.scales("a", a, scale_a, *blocks[:2])
            self.scales("b", b, scale_b, *blocks[2:])

    def operand(self, name: str, data: Tensor, scales: Tensor | None, dims: int | None) -> None:
        if scales is None:
            return self.tensor(f"`{name}`", data, (torch.bfloat16,), dims)
        if data.dtype == torch.int8:
            raise NotImplementedError(
                f"{self.op}: `{name}` is packed FP4 (int8), which Hopper cannot multiply; use FP8"
            )
        if scales.dtype == torch.int32:
            raise NotImplementedError(f"{self.op}: the scales of `{name}` are packed UE8M0 (int32); Hopper needs FP32")
        self.tensor(f"`{name}`", data, (torch.float8_e4m3fn,), dims)
        self.tensor(f"the scales of `{name}`", scales, (torch.float32,), dims or 2)

    def recipe(self, blocks: Sequence[int], *allowed: Recipe) -> None:
        block_m, block_k, block_n, block_k_b = blocks
        if block_k != block_k_b or (block_m, block_n, block_k) not in allowed:
            given = (
                (block_m, block_n, block_k) if block_k == block_k_b else f"{tuple(blocks[:2])} by {tuple(blocks[2:])}"
            )
            raise self.fail(f"`recipe` is {given}, but must be {' or '.join(map(str, allowed))}")

    def scales(self, name: str, data: Tensor, scales: Tensor, block_rows: int, block_k: int) -> None:
        *batch, rows, k = data.shape
        expected = (*batch, ceil_div(rows, block_rows), ceil_div(k, block_k))
        reason = f"a {'x'.join(map(str, data.shape))} operand in {block_rows}x{block_k} blocks needs"
        self.shape(f"the scales of `{name}`", scales, expected, reason)

    def same_batches(self, gemm: Gemm, noun: str) -> None:
        if len(gemm.a) != len(gemm.b):
            raise self.fail(f"`a` has {len(gemm.a)} {noun}, but `b` has {len(gemm.b)}, and they must be equal")

    def writable(self, label: str, x: Tensor) -> None:
        if x.numel() and _overlaps_itself(x):
            raise self.fail(f"the strides of {label} are {x.stride()}, but no two of its elements may overlap")

    def output(self, d: Tensor, shape: Sequence[int], c: Tensor | None = None) -> None:
        self.tensor("`d`", d, OUTPUT_DTYPES, len(shape))
        self.shape("`d`", d, shape, "the operands give")
        if d.numel() and ((d.stride(-1) != 1 and d.shape[-1] > 1) or _overlaps_itself(d)):
            raise self.fail(f"`d` has strides {d.stride()}, but needs a last stride of 1 and rows that do not overlap")
        if c is not None:
            self.tensor("`c`", c, (d.dtype,), len(shape))
            self.shape("`c`", c, shape, "must match `d`, which has")

    def indices(self, name: str, x: Tensor, count: int, reason: str) -> None:
        self.tensor(f"`{name}`", x, (torch.int32,), 1)
        self.shape(f"`{name}`", x, (count,), reason)
        if not x.is_contiguous():
            raise self.fail(f"`{name}` has stride {x.stride(0)}, but must be contiguous")

    def groups(self, name: str, count: int) -> None:
        if not 1 <= count <= MAX_GROUPS:
            raise self.fail(f"`{name}` has {count} groups, but must have 1 to {MAX_GROUPS}")


def _overlaps_itself(x: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False
