"""A layer in four steps: sort the (token, slot) pairs by expert, two ragged GEMMs, and combine."""

from __future__ import annotations

import math

from deep_gemm.configs import epilogues, grouped
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.experts.layer import Buffers, Layer
from deep_gemm.configs.formats import FP8, Formats
from deep_gemm.configs.gemm import ActivatedOutput, Gemm, LinearOutput, Operand, RowGroups, Store, Tails, fixed
from deep_gemm.configs.launch import Arg, Launch, Limits, Step, Values, View, under
from deep_gemm.configs.params import (
    BLOCK,
    MATRIX,
    SCALES,
    WGMMA_M,
    GroupLayout,
    LayoutKind,
    byte_strides,
    matrix_values,
    scales_values,
)
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.schedulers import CHOICES, choices_values
from deep_gemm.configs.tactic import Tactic
from deep_gemm.jit.layout import INT32, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

MAX_TOP_K = 1024  # The dispatch gives a thread to each slot of a token, as it does to each expert.

_MOST_GATHERING_COLUMNS = 1024
_LEAST_PREFETCHED_ROWS = 1.5  # Expected for an expert. With fewer, too many experts get none.
_PREFETCHED_WEIGHTS = 8 << 20, 12 << 20  # Before the dispatch's wait, and at its end.

DISPATCH = KernelSpec(
    name="moe_dispatch",
    headers=("deep_gemm/moe/dispatch.cuh",),
    template="moe::Dispatch",
    config=(),
    params=Struct.of(
        choices=CHOICES,
        x=MATRIX,
        data=POINTER,
        scales=SCALES,
        **dict.fromkeys(("rows", "sources", "ends", "first_claimed", "second_claimed", "weights"), POINTER),
        early_lines=INT32,
        late_lines=INT32,
        hidden=INT32,
        weighs_rows=INT32,
    ),
    threads=MAX_TOP_K,
    shared_bytes=4 * (4 * MAX_TOP_K + MAX_TOP_K // 32),
)
# By the vectors of 16 bytes that a thread owns.
COMBINE = {
    vectors: KernelSpec(
        name=f"moe_combine_{vectors}",
        headers=("deep_gemm/moe/combine.cuh",),
        template="moe::Combine",
        config=(("kVectors", vectors),),
        params=Struct.of(outputs=POINTER, rows=POINTER, weights=SCALES, y=MATRIX, vectors=INT32, top_k=INT32),
        threads=128,
    )
    for vectors in (1, 4)
}


def choose(layer: Layer, limits: Limits) -> tuple[Tactic, Tactic]:
    def problem(b: Operand, epilogue: epilogues.Epilogue) -> Problem:
        _, n, k = map(fixed, b.data.shape)
        rows = math.ceil(layer.expected_rows)
        return Problem(rows, n, k, layer.expected_experts, Formats(FP8.a, b.format), epilogue, limits)

    up = problem(layer.gate_up, epilogues.GATED if layer.activation.gated else epilogues.UNGATED)
    first, second = grouped.choose_m_grouped(up), grouped.choose_m_grouped(problem(layer.down, epilogues.STAGED_16))
    if not first.config.swap_ab:
        # Each tile of columns gathers its rows again, whereas the dispatch would copy them once for each pair.
        gathers = up.n <= _MOST_GATHERING_COLUMNS and layer.expected_pairs_per_token >= 2 and not layer.weights_on_input
        gathering = grouped.suitable(grouped.GATHERING, up)
        config = gathering[0] if gathers and gathering else first.config
        first = grouped.m_grouped_tactic(config, limits.sms, False, first.stream_b)
        first = first._replace(claims_tiles=up.m > grouped.ONE_TILE_ROWS and not config.is_paired)
    return _balanced(first), _balanced(second)


def _balanced(tactic: Tactic) -> Tactic:
    """Popular experts make tiles unequal, and a tall one of MXFP4 is long enough to hide a claim whatever its K."""
    config = tactic.config
    claims = config.formats.packed and config.rows > WGMMA_M and not config.is_paired
    return tactic._replace(claims_tiles=True, even_waves=False) if claims else tactic


def steps(layer: Layer, limits: Limits, first: Tactic, second: Tactic) -> list[Step]:
    scratch, pairs, experts = Buffers(), layer.max_pairs, layer.choices.experts

    def fp8_rows(name: str, rows: int, k: int, tactic: Tactic) -> Operand:
        """With scales in the order that the GEMM's loader reads fastest."""
        by_columns = not tactic.config.scale_loader.loads_rows
        scales = scratch.new(f"{name}_scales", "float32", rows, ceil_div(k, BLOCK), column_major=by_columns)
        return Operand(FP8.a, scratch.new(name, "float8_e4m3fn", rows, k), scales)

    # A weight on the input differs among a token's pairs, so each needs a copy.
    gathers = first.config.scale_loader.loads_rows and not layer.weights_on_input
    tokens = fp8_rows("inputs", layer.max_tokens if gathers else pairs, layer.hidden, first)
    inner, outputs = (
        fp8_rows("inner", pairs, layer.inner, second),
        scratch.new("outputs", "bfloat16", pairs, layer.hidden),
    )
    rows, ends = scratch.new("rows", "int32", pairs), scratch.new("ends", "int32", experts)
    sources = scratch.new("sources", "int32", pairs).address if gathers else None

    claimed = [scratch.new(f"claimed_by_{name}", "int32", 1).address for name in ("first", "second")]
    dispatch = {
        **under("choices", choices_values(layer.choices)),
        **under("x", matrix_values(layer.x)),
        **under("scales", scales_values(tokens.scales)),
        **({"sources": sources} if sources else {}),
        "data": tokens.data.address,
        "rows": rows.address,
        "ends": ends.address,
        "first_claimed": claimed[0],
        "second_claimed": claimed[1],
        **_prefetch(layer, first),
        "hidden": layer.hidden,
        "weighs_rows": layer.weights_on_input,
    }
    layout = GroupLayout(ends.address, LayoutKind.ENDS, experts, pairs, 1)
    activated = ActivatedOutput(inner.data, inner.scales, layer.activation, layer.bias_gate_up)
    down = LinearOutput(outputs, Store.TMA_STORE, bias=layer.bias_down)
    weights = None if layer.weights_on_input else layer.choices.weights
    local_pairs = layer.expected_pairs_per_token
    return [
        *scratch,
        Launch(DISPATCH, dispatch, (min(layer.max_tokens, limits.sms),)),  # Every CTA reads all the ids.
        *_first_launches(
            Gemm(tokens, layer.gate_up, activated), RowGroups(layout, False, sources, claimed[0]), first, limits
        ),
        *second.launches(Gemm(inner, layer.down, down, RowGroups(layout, claimed=claimed[1]), starts_early=True)),
        combine(outputs, rows.address, weights, layer.out, layer.top_k, layer.max_tokens, local_pairs, limits),
    ]


def _first_launches(gemm: Gemm, groups: RowGroups, first: Tactic, limits: Limits) -> list[Step]:
    """A standard tile expands all its MXFP4 weights however few rows it has, so short ones go to the swap-AB kernel."""
    if first.config.swap_ab or not gemm.formats.packed:
        return first.launches(gemm._replace(groups=groups))
    short = grouped.choose_m_grouped(Problem.of(gemm, 1, limits))._replace(even_waves=False)
    whole, tails = (
        groups._replace(tails=Tails(first.config.rows, short.config.rows, takes)) for takes in (False, True)
    )
    return [
        *first.launches(gemm._replace(groups=whole)),
        *short.launches(gemm._replace(groups=tails, starts_early=True)),
    ]


def _prefetch(layer: Layer, first: Tactic) -> Values:
    """The start of the first GEMM's weights, if reading those sets the pace and most experts will need theirs."""
    weights = layer.gate_up
    (experts, n, k), (pitch, *_) = map(fixed, weights.data.shape), byte_strides(weights.data)
    matrix = n * k * weights.format.row_bytes // BLOCK
    if not first.config.swap_ab or layer.expected_rows < _LEAST_PREFETCHED_ROWS:
        return {}
    lines = ((experts - 1) * fixed(pitch) + matrix) // 128
    early, late = (min(count // BLOCK * weights.format.row_bytes // 128, lines // 2) for count in _PREFETCHED_WEIGHTS)
    return {"weights": weights.data.address, "early_lines": early, "late_lines": late}


def combine(
    outputs: View, rows: Arg, weights: View | None, y: View, top_k: int, tokens: int, local_pairs: float, limits: Limits
) -> Launch:
    """For up to `tokens` tokens, each of which has about `local_pairs` pairs that are not skipped."""
    vectors = fixed(y.shape[1]) // 8
    each = 4 if local_pairs < 4 and tokens * vectors > 2048 * limits.sms else 1
    values = {
        **under("weights", scales_values(weights)),
        **under("y", matrix_values(y)),
        "outputs": outputs.address,
        "rows": rows,
        "vectors": vectors,
        "top_k": top_k,
    }
    return Launch(COMBINE[each], values, (y.shape[0], ceil_div(vectors, each * COMBINE[each].threads)))
