"""Block-wise FP8 quantisation in plain PyTorch. It gives the same bits on every device, and the kernels match it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_gemm.configs.quantize import Blocks
from deep_gemm.errors import InputError

FP8_MAX = 448.0
MIN_SCALE = 2.0**-126  # The least normal FP32 value, so that a scale's reciprocal is finite.
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1


class CastError(InputError, AssertionError):
    """Bad input to a cast. Existing programs expect an AssertionError from these functions."""


def cast_to_fp8(x: Tensor, block_rows: int, block_columns: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Quantises a matrix with one scale for each block. Partial blocks count as zero-padded.

    A block that holds a NaN or an infinity gets a NaN scale, and all its elements become NaN.
    """
    rows, columns = x.shape
    padded = pad(x.detach().float(), (0, -columns % block_columns, 0, -rows % block_rows))
    blocks = padded.reshape(padded.shape[0] // block_rows, block_rows, padded.shape[1] // block_columns, block_columns)
    amax = blocks.abs().amax(dim=(1, 3), keepdim=True)
    scales = scales_for(amax, FP8_MAX, use_ue8m0)

    # Arithmetic would leave the sign and payload of a NaN to the device.
    poisoned = ~amax.isfinite()
    data = (blocks * scales.reciprocal()).masked_fill_(poisoned, torch.nan).to(torch.float8_e4m3fn)
    scales = scales.masked_fill_(poisoned, torch.nan)
    return data.reshape(padded.shape)[:rows, :columns].contiguous(), scales[:, 0, :, 0].contiguous()


def cast_into(data: Tensor, scales: Tensor, x: Tensor, blocks: Blocks) -> None:
    values, factors = cast_to_fp8(x, blocks.rows, blocks.columns, blocks.power_of_two)
    data.copy_(values)
    scales.copy_(pack_scales(factors) if blocks.packed else factors)


def scales_for(amax: Tensor, largest: float, use_ue8m0: bool) -> Tensor:
    """The scales that bring blocks of magnitude `amax` into a format whose greatest value is `largest`."""
    # On CUDA, torch turns a division by a Python number into a product with its reciprocal, which rounds differently.
    scales = (amax / torch.full_like(amax, largest)).clamp(min=MIN_SCALE)
    return ceil_to_ue8m0(scales) if use_ue8m0 else scales


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two that is at least `abs(x)`, clamped to 2^-126..2^127, in FP32."""
    bits = x.float().abs().view(torch.int32)
    exponents = (bits >> _MANTISSA_BITS) + ((bits & _MANTISSA_MASK) != 0).int()
    return (exponents.clamp(1, 254) << _MANTISSA_BITS).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Packs the exponents of every four FP32 powers of two along the last dimension into an int32, lowest first."""
    if x.dtype != torch.float32 or x.dim() == 0 or x.shape[-1] % 4:
        raise CastError(
            f"pack_ue8m0_to_int: `x` is {x.dtype} of shape {tuple(x.shape)}, "
            "but must be torch.float32 with a multiple of 4 as its last dimension"
        )
    packed = x.new_empty((*x.shape[:-1], x.shape[-1] // 4), dtype=torch.int32)
    _bytes_of(packed).copy_((x.view(torch.int32) >> _MANTISSA_BITS).flatten())
    return packed


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The inverse of `pack_ue8m0_to_int`. The exponent 255, which a NaN packs to, comes back as infinity."""
    if packed_sf.dtype != torch.int32 or packed_sf.dim() == 0:
        raise CastError(
            f"unpack_ue8m0_from_int: `packed_sf` is {packed_sf.dtype} of shape {tuple(packed_sf.shape)}, "
            "but must be torch.int32 with at least one dimension"
        )
    exponents = _bytes_of(packed_sf.clone(memory_format=torch.contiguous_format)).int()
    return (exponents << _MANTISSA_BITS).view(torch.float32).view(*packed_sf.shape[:-1], packed_sf.shape[-1] * 4)


def pack_scales(scales: Tensor) -> Tensor:
    """`pack_ue8m0_to_int` for any number of scales in a row: the last word is padded with 1.0."""
    return pack_ue8m0_to_int(pad(scales, (0, -scales.shape[-1] % 4), value=1.0))


def _bytes_of(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
