"""A layer for a few tokens, in two launches: both GEMMs read the router's ids and cast their own rows."""

from __future__ import annotations

from deep_gemm.configs import epilogues, loaders, params, schedulers
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.experts.layer import Buffers, Layer
from deep_gemm.configs.formats import FP8, MXFP4, Formats
from deep_gemm.configs.gemm import ActivatedOutput, Gemm, LinearOutput, Operand, Routes, Store, fixed
from deep_gemm.configs.launch import Limits, Step
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.configs.swap_ab import SwapAbConfig
from deep_gemm.configs.tactic import ClusterShape, Tactic

ROWS = {FP8: (8, 16), MXFP4: (8,)}  # With more, sorting the pairs is faster.

_CASTING = loaders.Casting()


def _first(formats: Formats, rows: int, gated: bool) -> SwapAbConfig:
    epilogue = epilogues.Bf16Gated() if gated else epilogues.Bf16Ungated()
    return SwapAbConfig(rows, WGMMA_M, formats, epilogue, schedulers.ROUTED, _CASTING)


def _second(formats: Formats, rows: int) -> SwapAbConfig:
    return SwapAbConfig(rows, WGMMA_M, formats, epilogues.SPLIT_K, schedulers.ROUTED_ALONG_K, _CASTING)


CONFIGS = tuple(
    config
    for formats in ROWS
    for rows in ROWS[formats]
    for config in (_first(formats, rows, True), _first(formats, rows, False), _second(formats, rows))
)


def tactic(config: SwapAbConfig, ctas: int, splits: int = 1, room: int = params.HALF_SHARED_BYTES) -> Tactic:
    stages = max(min((room - config.fixed_bytes) // config.stage_bytes, config.max_stages), config.scale_loader.warps)
    stages -= stages % config.teams
    shared_bytes = config.fixed_bytes + stages * config.stage_bytes
    return Tactic(config, ctas, stages, shared_bytes, config.rows, ClusterShape(k=splits), stream_b=True)


def suits(layer: Layer, limits: Limits) -> bool:
    """A token's bits here depend on the others, since they decide where K is split."""
    most = min(max(ROWS[formats]) for formats in _formats(layer))
    fits = layer.max_tokens <= most and layer.max_tokens * align(layer.top_k, 8) <= schedulers.Routed.max_slots
    # An expert that a token names twice is run once, which needs both weights to come after it.
    linear = layer.top_k == 1 or not layer.weights_on_input
    within_budget = limits.all_sms or ceil_div(layer.hidden, WGMMA_M) <= limits.sms
    return fits and linear and within_budget and not limits.batch_invariant


def choose(layer: Layer, limits: Limits) -> tuple[Tactic, Tactic]:
    up, down = _formats(layer)
    rows = min(rows for rows in ROWS[up] if rows >= layer.max_tokens)
    columns = ceil_div(layer.hidden, WGMMA_M)
    splits = max(min(limits.sms // columns, limits.max_cluster), 1)
    second = tactic(
        _second(down, rows),
        columns * splits,
        splits,
        params.HALF_SHARED_BYTES if down.packed else params.THIRD_SHARED_BYTES,
    )
    return _choose_first(layer, limits, _first(up, rows, layer.activation.gated)), second


def _choose_first(layer: Layer, limits: Limits, config: SwapAbConfig) -> Tactic:
    """One CTA on each SM leaves room for the second GEMM's, which then loads its first weights meanwhile."""
    columns = ceil_div(fixed(layer.gate_up.data.shape[1]), WGMMA_M)
    tiles, most = layer.expected_experts * columns, min(layer.max_pairs, layer.choices.experts) * columns
    if 2 * tiles <= limits.sms and limits.max_cluster > 1:
        return tactic(config, min(2 * most, limits.sms // 2 * 2), 2)
    if (
        limits.all_sms
        and layer.hidden < 4096
        and limits.sms < tiles
        and (config.formats.packed or tiles <= 3 * limits.sms)
    ):
        return tactic(config, min(most, 2 * limits.sms), room=params.THIRD_SHARED_BYTES)  # Too short for two waves.
    return tactic(config, min(most, limits.sms))


def _formats(layer: Layer) -> tuple[Formats, Formats]:
    return Formats(FP8.a, layer.gate_up.format), Formats(FP8.a, layer.down.format)


def steps(layer: Layer, first: Tactic, second: Tactic) -> list[Step]:
    scratch, experts = Buffers(), min(layer.max_pairs, layer.choices.experts)
    inner = scratch.new("inner", "bfloat16", experts, layer.max_tokens, layer.inner)
    inner = inner._replace(shape=(experts, layer.x.shape[0], layer.inner))
    up = Gemm(
        Operand(FP8.a, layer.x),
        layer.gate_up,
        ActivatedOutput(inner, None, layer.activation, layer.bias_gate_up),
        Routes(layer.choices, layer.weights_on_input),
    )
    down = Gemm(
        Operand(FP8.a, inner),
        layer.down,
        LinearOutput(layer.out, Store.TMA_STORE),
        Routes(layer.choices, not layer.weights_on_input, layer.bias_down),
        starts_early=True,
    )
    return [*scratch, *first.launches(up), *second.launches(down)]
