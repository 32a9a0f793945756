"""Casts to and from block-scaled FP8 and FP4. Those that are defined here are plain PyTorch, on any device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.ops.quantize import (
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_channel_cast_to_fp8,
    per_token_cast_to_fp8,
    per_token_cast_to_fp8_and_transpose,
)
from deep_gemm.reference.quantize import (
    FP8_MAX,
    CastError,
    ceil_to_ue8m0,
    pack_scales,
    pack_ue8m0_to_int,
    scales_for,
    unpack_ue8m0_from_int,
)

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_block_cast_to_fp8_and_transpose",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "per_token_cast_to_fp8_and_transpose",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # What the low three bits of an E2M1 code index.
_FP4_SIGN = 0b1000


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Quantises `x` with one scale for each index into `dims`, and returns `(data, scales)`, the scales squeezed."""
    if not all(-x.dim() <= dim < x.dim() for dim in dims):
        raise CastError(f"per_custom_dims_cast_to_fp8: `dims` is {tuple(dims)}, but `x` has {x.dim()} dimensions")
    shared = [dim for dim in range(x.dim()) if dim not in dims and dim - x.dim() not in dims]
    x = x.detach().float()
    amax = x.abs().amax(dim=shared, keepdim=True) if shared else x.abs()  # To torch, no dimensions means all.
    scales = scales_for(amax, FP8_MAX, use_ue8m0)
    return (x * scales.reciprocal()).to(torch.float8_e4m3fn), scales.squeeze()


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises `x` [M, K] to E2M1 in blocks of 1 x `gran_k`, and returns int8 data [M, K / 2] and the scales.

    The even element of a pair is in the low nibble. Ties round toward zero, and there is no negative zero.
    """
    op = "per_token_cast_to_fp4"
    if x.dim() != 2 or x.shape[1] % 2:
        raise CastError(f"{op}: `x` has shape {tuple(x.shape)}, but must be a matrix with an even number of columns")
    if use_packed_ue8m0 and not use_ue8m0:
        raise CastError(f"{op}: `use_packed_ue8m0` keeps only exponents, so it needs `use_ue8m0=True`")
    _check_block(op, gran_k)
    k = x.shape[1]
    blocks = pad(x.detach().float(), (0, -k % gran_k)).unflatten(1, (ceil_div(k, gran_k), gran_k))
    scales = scales_for(blocks.abs().amax(dim=2), _FP4_MAGNITUDES[-1], use_ue8m0)
    values = (blocks * scales.reciprocal().unsqueeze(2)).flatten(1)[:, :k]

    magnitudes = values.new_tensor(_FP4_MAGNITUDES)
    codes = torch.bucketize(values.abs().contiguous(), (magnitudes[:-1] + magnitudes[1:]) / 2).to(torch.uint8)
    codes = torch.where((values < 0) & (codes != 0), codes | _FP4_SIGN, codes)
    return _pack_nibbles(codes), pack_scales(scales) if use_packed_ue8m0 else scales


def cast_back_from_fp4(packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """The FP32 matrix that a result of `per_token_cast_to_fp4` stands for."""
    op = "cast_back_from_fp4"
    codes = _unpack_nibbles(op, "packed", packed)
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])[codes.long()]
    return _apply_scales(op, values, sf, gran_k, use_packed_ue8m0)


def cast_back_from_fp8(x: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """The FP32 matrix that a result of `per_token_cast_to_fp8` stands for."""
    if x.dim() != 2:
        raise CastError(f"cast_back_from_fp8: `x` has shape {tuple(x.shape)}, but must be a matrix")
    return _apply_scales("cast_back_from_fp8", x.float(), sf, gran_k, use_packed_ue8m0)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """Transposes FP4 data: [M, N / 2] to [N, M / 2]."""
    codes = _unpack_nibbles("transpose_packed_fp4", "a", a)
    if a.shape[0] % 2:
        raise CastError(f"transpose_packed_fp4: `a` has {a.shape[0]} rows, but needs an even number")
    return _pack_nibbles(codes.T)


def _apply_scales(op: str, values: Tensor, scales: Tensor, gran_k: int, packed: bool) -> Tensor:
    _check_block(op, gran_k)
    rows, k = values.shape
    expected = rows, ceil_div(k, 4 * gran_k if packed else gran_k)
    if scales.shape != expected:
        raise CastError(f"{op}: `sf` has shape {tuple(scales.shape)}, but a {rows}x{k} matrix needs {expected}")
    if not packed and not scales.is_floating_point():
        raise CastError(f"{op}: `sf` is {scales.dtype}, but must be floating-point unless `use_packed_ue8m0=True`")
    scales = unpack_ue8m0_from_int(scales) if packed else scales
    return values * scales.repeat_interleave(gran_k, dim=1)[:, :k]


def _check_block(op: str, gran_k: int) -> None:
    if gran_k < 1:
        raise CastError(f"{op}: `gran_k` is {gran_k}, but must be positive")


def _pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int8)


def _unpack_nibbles(op: str, name: str, packed: Tensor) -> Tensor:
    if packed.dim() != 2 or packed.dtype not in (torch.int8, torch.uint8):
        raise CastError(f"{op}: `{name}` is {packed.dtype} of shape {tuple(packed.shape)}, but must be an int8 matrix")
    pairs = packed.view(torch.uint8)
    return torch.stack([pairs & 0xF, pairs >> 4], dim=2).flatten(1)
