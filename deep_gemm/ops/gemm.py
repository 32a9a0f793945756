"""The tensors of one GEMM, and what the kernels can make of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm.configs.formats import E4M3, Bf16, Formats
from deep_gemm.configs.gemm import Store
from deep_gemm.configs.launch import Limits
from deep_gemm.ops import repack
from deep_gemm.runtime import device, settings


class Gemm(NamedTuple):
    """`d = alpha * a @ b.mT + bias + c`. BF16 operands have no scales. Each matrix may be a batch of them."""

    a: Tensor
    scale_a: Tensor | None
    b: Tensor
    scale_b: Tensor | None
    d: Tensor
    c: Tensor | None = None
    bias: Tensor | None = None

    def for_kernels(self, transposable: str = "ab") -> Gemm:
        """The same product with inputs that the kernels can read: `self`, unless some had to be copied.

        BF16 operands named in `transposable` may keep their unit stride along M or N.
        """
        a, scale_a, b, scale_b, d, c, bias = self
        if a.shape[-1] == 0:  # A tensor map cannot be empty, and zeros add nothing.
            a, b = (x.new_zeros(*x.shape[:-1], 16) for x in (a, b))
            scale_a, scale_b = (x if x is None else x.new_zeros(*x.shape[:-1], 1) for x in (scale_a, scale_b))
        a, b = _readable(a, "a" in transposable), _readable(b, "b" in transposable)
        if c is not None and (c.stride(-1) != 1 or (c.data_ptr() == d.data_ptr() and c.stride() != d.stride())):
            c = c.clone(memory_format=torch.contiguous_format)
        ready = Gemm(a, scale_a, b, scale_b, d, c, None if bias is None else bias.contiguous())
        return self if all(new is old for new, old in zip(ready, self, strict=True)) else ready

    def formats(self, blocks: Sequence[int]) -> Formats:
        """`blocks` are the recipe's, as `arguments.blocks_of` gives them."""
        if self.scale_a is None:
            return Formats(Bf16(not fits_tma(self.a)), Bf16(not fits_tma(self.b)))
        return Formats(E4M3(*blocks[:2]), E4M3(*blocks[2:]))

    def limits(self) -> Limits:
        sms = device.sm_budget(self.d.get_device())
        return Limits(sms, sms == device.sm_count(self.d.get_device()), batch_invariant=settings.batch_invariant())

    def route(self) -> Store:
        """The fastest way for staged rows to reach `d`."""
        d, c = self.d, self.c
        if not fits_tma(d) or d.shape[-1] * d.element_size() % 16:
            return Store.BY_THREADS
        if c is None:
            return Store.TMA_STORE
        return Store.TMA_ADD if d.dtype == torch.float32 and c.data_ptr() == d.data_ptr() else Store.BY_THREADS

    def signature(self) -> Hashable:
        """Equal for calls that pass the same checks and can share a plan."""
        in_place = self.c is not None and self.c.data_ptr() == self.d.data_ptr()
        return *map(signature, self), in_place, settings.num_sms, settings.batch_invariant()


def signature(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)


def fits_tma(x: Tensor) -> bool:
    """Whether a tensor map can describe `x` with its last dimension innermost."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in outer)
    return aligned and inner == 1 and outer[-1] >= x.shape[-1]


def aligned_copy(x: Tensor) -> Tensor:
    """A copy of `x` that `fits_tma`."""
    if x.element_size() == 1:
        return repack.k_major(x)
    *outer, inner = x.shape
    return x.new_empty(*outer, inner + -inner % 8)[..., :inner].copy_(x)


def _readable(x: Tensor, transposable: bool) -> Tensor:
    return x if fits_tma(x) or (transposable and x.element_size() == 2 and fits_tma(x.mT)) else aligned_copy(x)
