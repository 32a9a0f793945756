"""MXFP4 tensors as checkpoints hold them, and what they mean. This shares no code with the package."""

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def checkpoint(device, *shape, exponents=(124, 127), seed=0):
    """Random codes and scale bytes for a weight of shape `[..., N, K]`."""
    *rows, k = shape
    options = {"dtype": torch.uint8, "device": device, "generator": torch.Generator(device).manual_seed(seed)}
    codes = torch.randint(256, (*rows, k // 2), **options)
    return codes, torch.randint(exponents[0], exponents[1] + 1, (*rows, k // 32), **options)


def packed(codes):
    """Two codes a byte, from one."""
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def factors(scales):
    """The FP64 value of each E8M0 byte."""
    table = [2.0 ** (byte - 127) for byte in range(255)] + [torch.nan]
    return torch.tensor(table, dtype=torch.float64, device=scales.device)[scales.long()]


def decoded(codes, scales):
    """In FP64."""
    table = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)
    values = table[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()]
    return values * factors(scales).repeat_interleave(32, -1)


def awkward_checkpoint(*shape):
    """On the CPU. Rows span up to 20 exponents anywhere in E8M0's range, with groups of zeros and a few NaNs."""
    codes, spread = checkpoint("cpu", *shape, exponents=(0, 20))
    generator = torch.Generator().manual_seed(1)
    scales = (spread + torch.randint(-20, 240, (*shape[:-1], 1), generator=generator)).clamp(0, 250).to(torch.uint8)
    zeros = torch.rand(scales.shape, generator=generator) < 0.2
    codes.unflatten(-1, (-1, 16))[zeros] &= 0x88
    scales[zeros] = torch.randint(255, scales.shape, dtype=torch.uint8, generator=generator)[zeros]
    scales[..., 5::13, -1] = 255
    return codes, scales


def assert_same_values(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True)
