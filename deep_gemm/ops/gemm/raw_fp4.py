"""DeepGEMM's FP4 weights and packed UE8M0 scales, turned on each call into what our GEMMs take."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.mxfp4 import prepare_mxfp4
from deep_gemm.ops.call import Call
from deep_gemm.ops.mxfp4 import k_of
from deep_gemm.ops.strides import dense_copy
from deep_gemm.reference.mxfp4 import GROUP, pack_nibbles, powers_of_two, unpack_nibbles
from deep_gemm.runtime.device import user_stacklevel


def replacements(call: Call, b_dims: int) -> dict[str, Any]:
    """The arguments with which to call a GEMM again. Empty if its operands are in our own formats."""
    a, b, found = call["a"], call["b"], dict[str, Any]()
    is_raw = b.dtype == torch.int8 and call["format_b"] == "e4m3"
    if not (is_raw or k_of(call["format_b"])) or a.dtype != torch.float8_e4m3fn or a.dim() < 2:
        return found
    blocks = tuple(call["blocks"] or ())
    if blocks and blocks[:2] != (1, BLOCK):
        raise NotImplementedError(
            f"{call.op}: `recipe` gives `a` blocks of {blocks[0]}x{blocks[1]}, but on Hopper FP4 weights need 1x128. "
            "Quantise `a` so, and pass recipe_a=(1, 128), recipe_b=(1, 32)"
        )
    if call["scale_a"].dtype == torch.int32:
        found["scale_a"] = powers_of_two(_scales(call, "scale_a", a.shape, BLOCK))
    if is_raw:
        call.check.tensor("b", b, (torch.int8,), b_dims)
        codes = _packed_along_k(call, b.view(torch.uint8), k := a.shape[-1])
        shape = *codes.shape[:-1], k
        if blocks[2:] not in ((), (1, GROUP), (1, BLOCK)):
            raise call.check.fail(f"`recipe` gives `b` blocks of {blocks[2]}x{blocks[3]}, but FP4 needs 1x32 or 1x128")
        fits_blocks = call["scale_b"].shape == _scales_shape(call["scale_b"], shape, BLOCK)
        block_k = blocks[3] if blocks else BLOCK if fits_blocks else GROUP
        scales = _scales(call, "scale_b", shape, block_k)
        if block_k != GROUP:
            scales = scales.repeat_interleave(block_k // GROUP, dim=-1)[..., : k // GROUP]
        _warn_once()
        found["b"], found["scale_b"], found["format_b"] = prepare_mxfp4(codes, scales)._operand
    return found


def _packed_along_k(call: Call, b: Tensor, k: int) -> Tensor:
    """DeepGEMM packs along whichever dimension has the unit stride."""
    if k == 0 or k % GROUP:
        raise call.check.fail(f"`a` has K = {k}, but FP4 weights need a positive multiple of {GROUP}")
    if b.shape[-1] == k and b.stride(-2) == 1:
        return pack_nibbles(unpack_nibbles(b.mT).mT)
    if 2 * b.shape[-1] != k:
        raise call.check.fail(f"`b` is FP4 with K = {2 * b.shape[-1]}, but `a` has K = {k}, and they must be equal")
    return b


def _scales_shape(scales: Tensor, shape: tuple[int, ...], block_k: int) -> tuple[int, ...]:
    return *shape[:-1], ceil_div(shape[-1], block_k * (4 if scales.dtype == torch.int32 else 1))


def _scales(call: Call, name: str, shape: tuple[int, ...], block_k: int) -> Tensor:
    """One for each block of an operand of this shape. Packed ones come back as their bytes."""
    scales: Tensor = call[name]
    reason = f"a {'x'.join(map(str, shape))} operand in 1x{block_k} blocks needs"
    call.check.shape(name, scales, _scales_shape(scales, shape, block_k), reason)
    if scales.dtype != torch.int32:
        return scales
    return dense_copy(scales).view(torch.uint8)[..., : ceil_div(shape[-1], block_k)]


@cache
def _warn_once() -> None:
    warnings.warn(
        "deep_gemm repacks FP4 weights on every call, which takes longer than a small GEMM. Call "
        "deep_gemm.prepare_mxfp4(codes, scales) once, and pass its result as `b`",
        stacklevel=user_stacklevel(),
    )
