"""A whole expert layer, beside those of vLLM and Humming. A case's `n` is inner and its `k` hidden."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from deep_gemm.benchmark import moe_rivals
from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import BLOCK, Contender, Libraries, Problem, check_rows, gaussian, random_operand
from deep_gemm.benchmark.results import OURS
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.ops.quantize import Quantized
from deep_gemm.testing import count_bytes

_TOP_K = 8
_TOLERANCE = 0.1  # Rounding the inputs of both GEMMs to E4M3 moves a row by about 0.05.
_PAUSE_CYCLES = 4_000_000  # Long enough for the host to queue all of a rival's launches.
_MAX_ROUTINGS = 16


def layer(case: Case, libraries: Libraries) -> Problem:
    """Every token picks its experts evenly from all of them. The first `case.groups` are on this GPU."""
    experts, total, inner, hidden = case.groups, case.total_groups or case.groups, case.n, case.k
    gate_up, down = _weights(experts, 2 * inner, hidden), _weights(experts, hidden, inner)
    x, (ids, weights) = gaussian(case.m, hidden), _route(case.m, experts, total)
    here = ids < experts
    touched, ranks = ids[here].unique(return_inverse=True)
    # In place of copies of the weights: even a single token moves on through the experts, which keeps them cold.
    count, order = min(max(experts // len(touched), 2), _MAX_ROUTINGS), torch.randperm(experts, dtype=torch.int32)
    routings = [ids.masked_scatter(here, order[(ranks + i * len(touched)) % experts]) for i in range(count)]
    expected = _fp32_layer(x, gate_up, down, routings[0], weights)

    table = torch.arange(total, dtype=torch.int32)
    table[experts:] = -1
    inputs = moe_rivals.Inputs(x, gate_up, down, weights, total, table if experts < total else None)
    ours = partial(fp8_moe, x, gate_up, down, topk_weights=weights, total_experts=total)
    # A rival is set up by its check, so that a failure there keeps only that rival out.
    rivals = {name: cache(make) for name, make in moe_rivals.installed(inputs).items()}
    errors: dict[str, float] = {}

    def call(name: str, i: int) -> Tensor:
        return ours(routings[i]) if name == OURS else rivals[name]()(routings[i])

    def check(name: str) -> None:
        y = call(name, 0)
        check_rows(y, expected, _TOLERANCE)
        errors[name] = float((y - expected).norm() / expected.norm())

    return Problem(
        {name: Contender(partial(call, name), partial(check, name)) for name in (OURS, *rivals)},
        flops=6 * len(ranks) * inner * hidden,
        bytes=count_bytes(gate_up, down) // experts * len(touched) + 2 * x.nbytes,
        copies=len(routings),
        pause_cycles=_PAUSE_CYCLES,
        errors=errors,
    )


def _weights(experts: int, rows: int, k: int) -> Quantized:
    """Scaled so that products are about as large as their inputs."""
    data, scales = zip(*(random_operand(rows, k, BLOCK) for _ in range(experts)), strict=True)
    return torch.stack(data), torch.stack(scales) / k**0.5


def _route(tokens: int, experts: int, total: int) -> tuple[Tensor, Tensor]:
    """Ids and their weights. They are drawn until this GPU gets some work, and about its mean share."""
    mean = tokens * _TOP_K * experts / total
    while True:
        scores, ids = torch.rand(tokens, total).topk(_TOP_K)
        pairs = int((ids < experts).sum())
        if pairs and abs(pairs - mean) < max(1, mean / 10):
            return ids.int(), scores.softmax(dim=1)


def _fp32_layer(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor) -> Tensor:
    def linear(rows: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        blocks = data.float().view(len(scales), BLOCK, -1, BLOCK) * scales[:, None, :, None]
        return rows @ blocks.view(data.shape).T

    y = torch.zeros(x.shape)
    for expert in ids[ids < len(down[0])].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = linear(x[tokens].float(), gate_up[0][expert], gate_up[1][expert]).chunk(2, dim=1)
        y[tokens] += weights[tokens, slots, None] * linear(silu(gate) * up, down[0][expert], down[1][expert])
    return y
