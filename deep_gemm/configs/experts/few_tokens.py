"""A layer for a few tokens, in two launches: both GEMMs read the router's ids and cast their own rows."""

from __future__ import annotations

from deep_gemm.configs import epilogues, loaders, schedulers
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.experts.layer import Buffers, Layer
from deep_gemm.configs.formats import FP8, MXFP4, Formats
from deep_gemm.configs.gemm import ActivatedOutput, Gemm, LinearOutput, Operand, Routes, Store, fixed
from deep_gemm.configs.launch import Limits, Step
from deep_gemm.configs.params import HALF_SHARED_BYTES, THIRD_SHARED_BYTES, WGMMA_M, sms_for_clusters
from deep_gemm.configs.swap_ab import SwapAbConfig
from deep_gemm.configs.tactic import ClusterShape, Tactic

ROWS = {FP8: (8, 16), MXFP4: (8,)}  # With more, sorting the pairs is faster.

_WHOLE_SM_BYTES = 146_000  # No second CTA of this size fits beside it, but one of the first GEMM does.
_LONG_K = 4096  # From here, pairs of CTAs split the first GEMM's K however many tiles it has.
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


def tactic(config: SwapAbConfig, ctas: int, splits: int = 1, room: int = HALF_SHARED_BYTES) -> Tactic:
    """Each casting warp needs a stage, even if the CTA then takes more than `room` bytes."""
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
    """With little work, the second GEMM is small, to start as early as it can. With more, it takes whole SMs."""
    up, down = _formats(layer)
    rows = min(rows for rows in ROWS[up] if rows >= layer.max_tokens)
    first, second = _first(up, rows, layer.activation.gated), _second(down, rows)
    tiles = layer.expected_experts * ceil_div(fixed(layer.gate_up.data.shape[1]), WGMMA_M)
    is_little = 2 * tiles <= 3 * limits.sms and layer.max_tokens == 1
    splits = min(2, limits.sms, limits.max_cluster) if is_little or layer.hidden >= _LONG_K else 1

    if not limits.all_sms or rows > 8 or (up.packed and 2 * tiles <= limits.sms):
        one_each = tactic(first, limits.sms // splits * splits, splits)
        return one_each, _split(layer, limits, second, HALF_SHARED_BYTES if down.packed else THIRD_SHARED_BYTES)
    two_each = tactic(first, 2 * limits.sms, splits, THIRD_SHARED_BYTES)
    return two_each, _split(layer, limits, second, THIRD_SHARED_BYTES if is_little else _WHOLE_SM_BYTES)


def _split(layer: Layer, limits: Limits, config: SwapAbConfig, room: int) -> Tactic:
    """Splits K as far as gives each CTA an SM."""
    columns = ceil_div(layer.hidden, WGMMA_M)

    def fits(splits: int) -> bool:
        return columns * splits <= (limits.sms if room <= HALF_SHARED_BYTES else sms_for_clusters(limits.sms, splits))

    splits = max(filter(fits, range(1, limits.max_cluster + 1)), default=1)
    if splits == 1 and config.formats.packed and limits.all_sms and limits.max_cluster > 1 and columns <= limits.sms:
        return tactic(config, 2 * columns, 2, THIRD_SHARED_BYTES)  # Two CTAs on an SM expand faster than one.
    return tactic(config, columns * splits, splits, room if fits(splits) else THIRD_SHARED_BYTES)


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
