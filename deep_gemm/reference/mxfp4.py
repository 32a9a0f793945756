"""To and from the prepared layout of MXFP4 weights, which `mxfp4.cuh` describes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 32  # Values that share a scale.
SPAN = 11  # How far below its row's top exponent a group's may be, and keep its codes.
NAN = 255

_GAIN = 6  # The top group's codes expand to 2^6 times their values.
_CODE_BYTES = 512  # Of a unit. Its exponents follow.
_SIGN = 8
# Row i has the magnitude nearest to each one over 2^i, with ties to even.
_HALVED = (
    (0, 1, 2, 3, 4, 5, 6, 7),
    (0, 0, 1, 2, 2, 3, 4, 5),
    (0, 0, 0, 1, 1, 2, 2, 3),
    (0, 0, 0, 0, 0, 1, 1, 2),
    (0, 0, 0, 0, 0, 0, 0, 1),
    (0, 0, 0, 0, 0, 0, 0, 0),
)


def prepare(codes: Tensor, scales: Tensor, units: Tensor, row_scales: Tensor) -> None:
    """Fills `units` and `row_scales` from uint8 `codes` `[batch?, N, K / 2]` and uint8 or FP32 `scales`."""
    if codes.dim() > 2:
        for i in range(len(codes)):
            prepare(codes[i], scales[i], units[i], row_scales[i])
        return
    (n, groups), (unit_rows, blocks, _) = scales.shape, units.shape
    padding = 0, 4 * blocks - groups, 0, 8 * unit_rows - n
    exponents = pad(_exponents(scales), padding)
    values = unpack_nibbles(pad(codes.unflatten(1, (groups, GROUP // 2)), (0, 0, *padding)))

    nonzero = (values & 7).amax(2) != 0
    top = (exponents * (nonzero | (exponents == NAN))).amax(1, keepdim=True)
    distance = (top - exponents) * nonzero
    far = distance > SPAN
    times, moved = (distance[far] - SPAN).clamp(max=len(_HALVED) - 1), values[far]
    values[far] = values.new_tensor(_HALVED)[times[:, None].long(), (moved & 7).long()] | (moved & _SIGN)

    # From (unit, row, block, group, half, word, j) to (unit, block, group, row, word, half, j).
    words = values.reshape(unit_rows, 8, blocks, 4, 2, 4, 4).permute(0, 2, 3, 1, 5, 4, 6)
    signs = words.flip(-2).mT
    units[..., :_CODE_BYTES] = pack_nibbles((words.flatten(2) & 7) | (signs.flatten(2) & _SIGN))
    relative = 8 * (SPAN + 1 - distance.clamp(max=SPAN))
    units[..., _CODE_BYTES:] = relative.reshape(unit_rows, 8, blocks, 4).transpose(1, 2).flatten(2)
    row_scales.copy_(powers_of_two(top[:n], _GAIN))


def export(units: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The uint8 codes and E8M0 bytes of a checkpoint with the same values as one matrix."""
    values, distance = _unpack(units, len(row_scales), k)
    top = _exponents(row_scales * 2**_GAIN)
    return pack_nibbles(values.flatten(1)), torch.where(top == NAN, top, top - distance).to(torch.uint8)


def expand(units: Tensor, n: int, k: int) -> Tensor:
    """The E4M3 values that the tensor cores multiply. Times their rows' scales, they are the weights."""
    if units.dim() > 3:
        batch = units.new_empty((*units.shape[:-3], n, k), dtype=torch.float8_e4m3fn)
        for index, each in enumerate(units):
            batch[index] = expand(each, n, k)
        return batch
    values, distance = _unpack(units, n, k)
    magnitudes = values & 7
    # An E2M1 code has one bit of mantissa to E4M3's three. Code 1, the denormal 0.5, has none set in E4M3.
    data = 8 * (SPAN + 1 - distance[..., None]).to(torch.uint8) + 4 * magnitudes * (magnitudes > 1)
    return (data * (magnitudes > 0) | (values & _SIGN) << 4).flatten(1).view(torch.float8_e4m3fn)


def powers_of_two(exponents: Tensor, less: int = 0) -> Tensor:
    """The FP32 values of E8M0 bytes, over `2^less`."""
    biased = exponents.int() - less
    bits = torch.where(biased > 0, biased << 23, 1 << (22 + biased.clamp(max=0)))
    return bits.masked_fill(exponents == NAN, 0x7FC00000).view(torch.float32)


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)


def pack_nibbles(values: Tensor) -> Tensor:
    return values[..., 0::2] | values[..., 1::2] << 4


def _exponents(scales: Tensor) -> Tensor:
    """E8M0 bytes as int32. An FP32 scale that E8M0 cannot hold is NaN."""
    if scales.dtype == torch.uint8:
        return scales.int()
    bits = scales.view(torch.int32)
    exact = ((bits > 0) & (bits & 0x7FFFFF == 0)) | (bits == 0x400000)
    return (bits >> 23).masked_fill(~exact, NAN)


def _unpack(units: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Codes `[N, K / 32, 32]`, and how far each group's exponent is below its row's top one."""
    unit_rows, blocks, _ = units.shape
    nibbles = unpack_nibbles(units[..., :_CODE_BYTES]).unflatten(2, (4, 8, 4, 8))
    words = (nibbles & 7).unflatten(-1, (2, 4)) | (nibbles & _SIGN).unflatten(-1, (4, 2)).mT.flip(-2)
    values = words.permute(0, 3, 1, 2, 5, 4, 6).reshape(8 * unit_rows, 4 * blocks, GROUP)
    relative = units[..., _CODE_BYTES:].unflatten(2, (8, 4)).transpose(1, 2).reshape(8 * unit_rows, 4 * blocks)
    return values[:n, : k // GROUP], SPAN + 1 - relative[:n, : k // GROUP].int() // 8
