"""A case made concrete, and the inputs and checks that the builders share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.ops.quantize import Quantized
from deep_gemm.reference.quantize import FP8_MAX

Call = Callable[[int], object]  # Runs the problem once, on that copy of its weights.
Libraries = Mapping[str, ModuleType]  # Modules with DeepGEMM's interface.

BLOCK = 128
GEMM_TOLERANCE = 5e-3  # Rounding to BF16 moves one element by up to 3.9e-3, and a long row by about 1.7e-3.
_COLD_BYTES = 512 << 20  # Ten times the L2.
_MAX_COPIES = 256


@dataclass(frozen=True)
class Contender:
    call: Call
    check: Callable[[], None]  # Runs the problem, and raises if the result is wrong.


@dataclass(frozen=True)
class Problem:
    contenders: dict[str, Contender]
    flops: int
    bytes: int  # The least traffic: each input read once, and each output written once.
    copies: int = 1
    rival_share: float = 1.0  # How much of our work the other contenders do.
    in_graph: bool = True  # Whether back-to-back calls are replayed from a CUDA graph.
    saved_bytes: dict[str, int] = field(default_factory=dict)  # Kept for the backward pass.
    errors: dict[str, float] = field(default_factory=dict)  # Relative to FP32. The contenders' checks fill it in.
    pause_cycles: int = 400_000  # The least rest before a lone call, during which the host queues it.


def gaussian(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def random_operand(rows: int, k: int, block_rows: int, block_k: int = BLOCK) -> Quantized:
    """Gaussian blocks that fill E4M3's range, since data decides power. Scales vary 4x, so a misplaced one shows."""
    blocks = torch.randn(ceil_div(rows, block_rows), block_rows, ceil_div(k, block_k), block_k)
    blocks *= FP8_MAX / blocks.abs().amax(dim=(1, 3), keepdim=True)
    data = blocks.flatten(2).flatten(0, 1)[:rows, :k].to(torch.float8_e4m3fn).contiguous()
    return data, torch.empty(blocks.shape[0], blocks.shape[2]).uniform_(-8, -6).exp2_()


def exact_product(a: Quantized, b: Quantized, block: int = BLOCK) -> Tensor:
    """`a @ b.T` in FP32. Each operand has scales for single rows or for square blocks."""

    def dequantized(data: Tensor, scales: Tensor) -> Tensor:
        rows, k = data.shape
        per_row = scales if len(scales) == rows else scales.repeat_interleave(block, dim=0)[:rows]
        return data.float() * per_row.repeat_interleave(block, dim=1)[:, :k]

    return dequantized(*a) @ dequantized(*b).T


def row_ids(sizes: list[int]) -> Tensor:
    """The contiguous layout of groups of these sizes."""
    runs = ([group] * size + [-1] * (-size % BLOCK) for group, size in enumerate(sizes))
    return torch.tensor([group for run in runs for group in run], dtype=torch.int32)


def cold_copies(tensor: Tensor) -> list[Tensor]:
    """Enough copies that each has left the L2 before its turn comes again, as a model's layers have."""
    return [tensor, *(tensor.clone() for _ in range(min(_COLD_BYTES // tensor.nbytes, _MAX_COPIES - 1)))]


def check_rows(result: Tensor, expected: Tensor, tolerance: float = GEMM_TOLERANCE) -> float:
    """Returns the worst row's relative error, or raises. An average over all rows would hide a wrong tile."""
    norms = expected.norm(dim=-1)
    error = float(((result - expected).norm(dim=-1) / norms.maximum(norms.mean())).max())
    if not error <= tolerance:
        raise AssertionError(f"wrong result: a row is off by {error:.1e}")
    return error


def accumulating(calls: dict[str, Call], d: Tensor, product: Tensor, total_k: int, input_bytes: int) -> Problem:
    """A problem whose contenders must add `product` to `d`."""
    m, n = d.shape[-2:]
    start = float(product.std())  # Large enough that failing to add it shows.
    contenders = checked(calls, d, product + start, start=start)
    return Problem(contenders, 2 * m * n * total_k, input_bytes + 2 * d.nbytes)


def each(libraries: Libraries, call: Callable[[ModuleType, int], object]) -> dict[str, Call]:
    return {name: partial(call, library) for name, library in libraries.items()}


def checked(
    calls: dict[str, Call], d: Tensor, expected: Tensor, live: Any = ..., start: float = torch.nan
) -> dict[str, Contender]:
    """Contenders that must turn `d[live]` from `start` into `expected`."""

    def check(call: Call) -> None:
        d.fill_(start)
        call(0)
        check_rows(d[live], expected)

    return {name: Contender(call, partial(check, call)) for name, call in calls.items()}
