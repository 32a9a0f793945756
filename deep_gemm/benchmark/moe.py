"""A whole expert layer, beside the same layer built from contiguous GEMMs. A case's `n` is inner and its `k` hidden."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.padded_moe import padded_moe
from deep_gemm.benchmark.problem import BLOCK, Contender, Libraries, Problem, check_rows, random_operand
from deep_gemm.benchmark.results import OURS
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.ops.quantize import Quantized
from deep_gemm.testing import count_bytes

_TOP_K = 8
_TOLERANCE = 0.1  # Rounding the inputs of both GEMMs to E4M3 moves a row by about 0.05.
_TUNING_TOKENS = 4096
_PAUSE_CYCLES = 4_000_000  # Long enough for the host to queue all of the baseline's launches.


def layer(case: Case, libraries: Libraries) -> Problem:
    """Every token picks its experts evenly from those that are here. Without a peer, the baseline has our GEMMs."""
    experts, inner, hidden = case.groups, case.n, case.k
    gate_up, down = _weights(experts, 2 * inner, hidden), _weights(experts, hidden, inner)
    x, ids, weights = _tokens(case.m, hidden, experts)
    expected = _fp32_layer(x, gate_up, down, ids, weights)
    # In place of copies of the weights: even a single token moves on through all the experts, which keeps them cold.
    routings = [(ids + shift) % experts for shift in range(0, experts, _TOP_K)]

    if "DeepGEMM" in libraries:
        rival, gemm = "DeepGEMM", libraries["DeepGEMM"].m_grouped_fp8_gemm_nt_contiguous
    else:
        rival, gemm = "padded", partial(libraries[OURS].m_grouped_fp8_gemm_nt_contiguous, ensure_zero_padding=False)
    layers: dict[str, Callable[..., Tensor]] = {OURS: fp8_moe, rival: partial(padded_moe, gemm)}
    errors: dict[str, float] = {}

    def call(name: str, i: int) -> Tensor:
        return layers[name](x, gate_up, down, routings[i], weights)

    def check(name: str) -> None:
        if name == rival and x.is_cuda:  # Inductor lays its kernels out for the first size that it sees.
            with x.device:
                many, *routing = _tokens(_TUNING_TOKENS, hidden, experts)
            layers[name](many, gate_up, down, *routing)
        y = call(name, 0)
        check_rows(y, expected, _TOLERANCE)
        errors[name] = float((y - expected).norm() / expected.norm())

    return Problem(
        {name: Contender(partial(call, name), partial(check, name)) for name in layers},
        flops=6 * ids.numel() * inner * hidden,
        bytes=count_bytes(gate_up, down) // experts * len(ids.unique()) + 2 * x.nbytes,
        copies=len(routings),
        pause_cycles=_PAUSE_CYCLES,
        errors=errors,
    )


def _weights(experts: int, rows: int, k: int) -> Quantized:
    """Scaled so that products are about as large as their inputs."""
    data, scales = zip(*(random_operand(rows, k, BLOCK) for _ in range(experts)), strict=True)
    return torch.stack(data), torch.stack(scales) / k**0.5


def _tokens(count: int, hidden: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their ids and their weights. The first token takes the first experts."""
    scores = torch.randn(count, experts)
    scores[0, :_TOP_K] += 100
    best, ids = scores.topk(_TOP_K)
    return torch.randn(count, hidden, dtype=torch.bfloat16), ids, best.softmax(dim=1)


def _fp32_layer(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor) -> Tensor:
    def linear(rows: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        blocks = data.float().view(len(scales), BLOCK, -1, BLOCK) * scales[:, None, :, None]
        return rows @ blocks.view(data.shape).T

    y = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = linear(x[tokens].float(), gate_up[0][expert], gate_up[1][expert]).chunk(2, dim=1)
        y[tokens] += weights[tokens, slots, None] * linear(silu(gate) * up, down[0][expert], down[1][expert])
    return y
