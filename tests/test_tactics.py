"""Every kernel in every kind of cluster, whether or not the cost model would pick it for these small shapes."""

from functools import partial

import pytest
import torch

from deep_gemm.activation import ReLU2, SwiGLU
from deep_gemm.configs import dense, grouped, tactic
from deep_gemm.configs.epilogues import DIRECT, GATED, SPLIT_K, STAGED_16, STAGED_16_SUM, STAGED_32, UNGATED, Linear
from deep_gemm.configs.experts import few_tokens, sorted_pairs
from deep_gemm.configs.formats import BF16, FP8
from deep_gemm.configs.params import SHARED_BYTES
from deep_gemm.configs.problem import NARROW_SEGMENTS
from deep_gemm.configs.standard import StandardConfig
from deep_gemm.configs.tactic import ClusterShape
from deep_gemm.runtime import plan
from tests import test_swiglu
from tests.support import moe
from tests.support.cases import Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_same_bits
from tests.support.gpu import poison_shared_memory
from tests.support.settings import sm_budget
from tests.support.tensors import align

pytestmark = pytest.mark.gpu

PAIRS = [ClusterShape(), ClusterShape(m=2), ClusterShape(n=2)]


def named(configs, *epilogues):
    chosen = [config for config in configs if not epilogues or config.epilogue in epilogues]
    return pytest.mark.parametrize("config", chosen, ids=lambda config: config.spec.name)


@pytest.fixture
def force(monkeypatch):
    def replace(module, chooser, make_tactic):
        plan.cache.clear()
        monkeypatch.setattr(module, chooser, make_tactic)

    yield replace
    plan.cache.clear()


def dense_case(config, m, n, k, **options):
    """A case whose operands are of the config's format."""
    formats = config.formats
    if formats.packed:
        return Dense("cuda", m, n, align(k, 32), **options).in_mxfp4()
    if formats.scaled:
        return Dense("cuda", m, n, k, block_n=formats.b.block_rows, block_k=formats.b.block_k, **options)
    layouts = {name: "column_aligned" for name in "ab" if getattr(formats, name).transposed}
    return Dense("cuda", m, n, k, operands="bf16", **options).lay_out(**layouts)


@named([config for config in dense.CONFIGS if config.one_tile], DIRECT, SPLIT_K)
def test_one_tile(config, force):
    for splits in (1, 2, 3, 5, 8) if config.epilogue == SPLIT_K else (1,):
        force(dense, "choose", lambda problem, splits=splits: tactic.one_tile(problem, config, splits, SHARED_BYTES))
        dense_case(config, config.rows - 3, 328, 6544, values="integer").run()
        dense_case(config, 2 * config.rows + 1, 203, 2064, dtype=torch.float32, c="separate", bias=torch.float16).run()


@named(dense.ONE_TILE, STAGED_16)
def test_one_staged_tile(config, force):
    force(dense, "choose", lambda problem: tactic.one_tile(problem, config, room=SHARED_BYTES))
    for m, k in (config.rows - 19, 128), (2 * config.rows + 5, 656), (2 * config.rows - 1, 4112):
        dense_case(config, m, 328, k, values="integer").lay_out(scale_a="column_aligned").run()
        dense_case(config, m, 200, k, dtype=torch.float16, alpha=0.5, bias=torch.float32).run()
    # A plan serves a range of M, so its grid may be larger than a call needs.
    force(dense, "choose", lambda problem: tactic.one_tile(problem._replace(m=4 * config.rows), config))
    dense_case(config, config.rows + 1, 328, 384, values="integer").run()


@named([config for config in dense.ONE_TILE if config.formats == FP8], STAGED_16)
def test_one_tile_has_the_bits_of_the_persistent_kernel(config, force):
    case = dense_case(config, 200, 328, 1424, dtype=torch.float16)
    force(dense, "choose", lambda problem: tactic.persistent(problem, StandardConfig(128, 128)))
    expected = case.run()
    force(dense, "choose", lambda problem: tactic.one_tile(problem, config))
    assert_same_bits(case.output(), expected, "in one tile")


@named([config for config in dense.CONFIGS if config.one_tile and config.formats.scaled])
def test_a_stage_that_reaches_past_k_takes_no_stale_scales(config, force):
    force(dense, "choose", lambda problem: tactic.one_tile(problem, config))
    for blocks in (1, 3, 7):
        case = dense_case(config, config.rows, 8192, blocks * config.formats.a.block_k, values="integer")
        case.run()  # Loads the kernel, so that nothing comes between the poison and the next launch.
        case.reset()
        poison_shared_memory()
        case.launch()
        case.check()


@named(dense.STANDARD, SPLIT_K)
def test_split_k(config, force):
    aligned = {"scale_a": "column_aligned"} if config.formats.scaled else {}
    for splits in (2, 3, 5, 8):
        force(
            dense, "choose", lambda problem, splits=splits: tactic.persistent(problem, config, ClusterShape(k=splits))
        )
        dense_case(config, config.rows + 9, 328, 9232, values="integer").lay_out(**aligned).run()
        dense_case(config, config.rows - 3, 203, 1040, dtype=torch.float16, c="in_place", alpha=0.5).run()


@named([config for config in dense.CONFIGS if config.formats == BF16], SPLIT_K)
def test_a_bf16_cluster_has_the_bits_of_one_cta(config, force):
    """Even the sign of a sum whose terms are all -0."""
    case = dense_case(config, 150, 576, 2120, dtype=torch.float32)
    case.a[3], case.b[5] = 0, -1
    segmented = StandardConfig(64, 64, BF16, STAGED_32, k_segments=NARROW_SEGMENTS)
    force(dense, "choose", lambda problem: tactic.persistent(problem, segmented))
    expected = case.output()
    if config.one_tile:
        force(dense, "choose", lambda problem: tactic.one_tile(problem, config, NARROW_SEGMENTS))
    else:
        force(dense, "choose", lambda problem: tactic.persistent(problem, config, ClusterShape(k=NARROW_SEGMENTS)))
    assert_same_bits(case.output(), expected, "in a cluster")


@named(dense.STANDARD, STAGED_16, STAGED_32)
def test_standard(config, force):
    m, n = 2 * config.rows + 21, 4 * config.columns + 136
    in_16_bits = config.epilogue == STAGED_16
    extras = {"dtype": torch.float16, "alpha": 0.5} if in_16_bits else {"dtype": torch.float32, "c": "in_place"}
    aligned = {"scale_a": "column_aligned", "scale_b": "column_aligned"} if config.formats.scaled else {}
    for cluster in (pair for pair in PAIRS if pair.m == 1 or not config.formats.packed):  # No pair shares MXFP4.
        force(dense, "choose", lambda problem, cluster=cluster: tactic.persistent(problem, config, cluster))
        with sm_budget(4):  # So that each CTA takes several tiles.
            dense_case(config, m, n, 5008, values="integer").lay_out(**aligned).run()
            short = 2048 * (config.k_segments > 1)  # Every segment needs some of K.
            dense_case(config, m, n, short or 128, bias=torch.float32, **extras).run()
            for rows in (3 * config.rows - 5, 3 * config.rows):  # The last tile needs no shorter box.
                dense_case(config, rows, n, short or 384, values="integer").run()
            # With a stage for each block of K, `a` stays in the ring whenever a CTA's next tile has the same rows.
            k = short or config.max_stages * config.formats.a.block_k
            for rows in (2 * config.rows - 5, 5 * config.rows):
                dense_case(config, rows, n, k, values="integer").lay_out(**aligned).run()


@named(dense.STANDARD, STAGED_16_SUM)
def test_a_16_bit_c(config, force):
    m, n = 2 * config.rows + 21, 4 * config.columns + 136
    for cluster in PAIRS:
        force(dense, "choose", lambda problem, cluster=cluster: tactic.persistent(problem, config, cluster))
        with sm_budget(4):
            dense_case(config, m, n, 1552, c="separate", values="integer").run()
            dense_case(
                config, m, n, 128 * config.k_segments, c="in_place", dtype=torch.float16, alpha=0.5, bias=torch.float32
            ).run()


@named([config for config in dense.STANDARD if config.formats == FP8], SPLIT_K, STAGED_32, STAGED_16)
def test_ctas_without_a_tile_write_nothing(config, force):
    """A plan serves a range of M, so its grid may be larger than a call needs."""

    def oversized(problem, cluster):
        return tactic.persistent(problem._replace(m=problem.m + 6 * config.rows), config, cluster)

    extras = {"c": "separate"} if config.epilogue == STAGED_32 else {}
    for cluster in [ClusterShape(k=2)] if config.epilogue == SPLIT_K else PAIRS:
        force(dense, "choose", partial(oversized, cluster=cluster))
        for k in (256, 2048):  # A CTA with no tile might finish before or after the one whose tile it spoils.
            dense_case(config, 2 * config.rows, 2 * config.columns, k, values="integer", **extras).run()


@named(
    [c for c in (*grouped.M_GROUPED, *grouped.SWAP_AB) if not c.formats.scale_for_each_column],
    STAGED_16,
    STAGED_32,
    DIRECT,
)
def test_m_grouped(config, force):
    n, sizes = 391 if config.epilogue == STAGED_32 else 392, [1, 0, 64, 65, 130, 700, 200, 17]
    operands, k_multiple = config.formats.a.name, 32 if config.formats.packed else 1
    weights = {"b": "column_aligned"} if config.formats.b.transposed else {}
    scales = {"scale_a": "column_aligned"} if operands == "fp8" else {}
    plain = grouped.m_grouped_tactic(config, 6, False, False)
    multicast = [] if config.row_loader else [grouped.m_grouped_tactic(config, 6, True, False)]
    for chosen in plain, plain._replace(claims_tiles=True), *multicast:
        force(grouped, "choose_m_grouped", lambda *_, chosen=chosen: chosen)
        cases = [
            Contiguous("cuda", form, sizes, n, align(1552, k_multiple), operands=operands).lay_out(**weights, **scales)
            for form in ("row_ids", "ragged")
        ]
        cases.append(Masked("cuda", sizes, 702, n, align(144, k_multiple), operands=operands).lay_out(**weights))
        for case in cases:
            (case.in_mxfp4() if config.formats.packed else case).run()


@named(grouped.K_GROUPED)
def test_k_grouped(config, force):
    dtype, operands = torch.bfloat16 if config.epilogue == STAGED_16 else torch.float32, config.formats.a.name
    form = "nt" if operands == "fp8" else "tn"
    for cluster in PAIRS:
        force(grouped, "choose_k_grouped", lambda problem, cluster=cluster: tactic.persistent(problem, config, cluster))
        with sm_budget(4):
            KGrouped("cuda", form, [256, 0, 1664, 128], 408, 392, dtype=dtype, c=None, operands=operands).run()


def in_fp8(*lists):
    return [config for configs in lists for config in configs if config.formats == FP8]


def is_first(config):
    """Whether it can be the first GEMM of an expert layer. The others can be the second."""
    return not isinstance(config.epilogue, Linear)


def activation_for(config):
    return ReLU2() if is_first(config) and not config.epilogue.gated else SwiGLU(2, 1.702, 1)


def grouped_tactics(config):
    """On 6 SMs, so that each CTA takes several tiles."""
    plain = grouped.m_grouped_tactic(config, 6, False, False)
    yield from (plain, plain._replace(even_waves=True, stream_b=True), plain._replace(claims_tiles=True))
    yield plain._replace(even_waves=True, claims_tiles=True, ctas=40)
    if not config.row_loader:
        yield grouped.m_grouped_tactic(config, 6, True, False)


def expert_layers(config, tokens, top_k):
    """With partial blocks everywhere: one with block scales, and one with row scales and weights on the input."""
    options = {"hidden": 1440, "inner": 416, "total": 8, "activation": activation_for(config)}
    more = {"row_scales": True, "biases": torch.bfloat16, "weights_on_input": True}
    calls = moe.layer("cuda", tokens, top_k, 7, **options), moe.layer("cuda", tokens, 1, 7, **options, **more)
    for call in calls:
        call["topk_ids"][::2, 0] = 5  # A hot expert, an empty one, and id 7 is skipped.
        call["topk_ids"].masked_fill_(call["topk_ids"] == 2, 0)
    return calls


IN_LAYERS = [c for c in in_fp8(grouped.SWAP_AB, grouped.GATHERING, grouped.M_GROUPED) if c.epilogue != STAGED_32]


@named(in_fp8(dense.STANDARD), GATED, UNGATED)
def test_dense_activations(config, force):
    for cluster in PAIRS:
        force(dense, "choose", lambda problem, cluster=cluster: tactic.persistent(problem, config, cluster))
        with sm_budget(4):
            test_swiglu.run("cuda", "dense", [2 * config.rows + 21], 544, 1552, activation_for(config))


@named(filter(is_first, IN_LAYERS))
def test_grouped_activations(config, force):
    for chosen in grouped_tactics(config):
        force(grouped, "choose_m_grouped", lambda *_, chosen=chosen: chosen)
        for form in ("ragged", "masked"):
            test_swiglu.run("cuda", form, [1, 0, 64, 65, 300, 17], 416, 1040, activation_for(config))


@named(IN_LAYERS)
def test_a_layer_of_four_launches(config, force):
    usual, calls = sorted_pairs.choose, expert_layers(config, 2 * config.rows + 37, 3)
    for chosen in grouped_tactics(config):

        def choose(layer, limits, chosen=chosen):
            first, second = usual(layer, limits)
            return (chosen, second) if is_first(config) else (first, chosen)

        force(sorted_pairs, "choose", choose)
        for call in calls:
            moe.run(call)


@named(in_fp8(few_tokens.CONFIGS))
def test_a_layer_of_two_launches(config, force):
    usual, calls = few_tokens.choose, [*expert_layers(config, 1, 3), *expert_layers(config, config.rows - 1, 3)]
    force(sorted_pairs, "choose", None)  # It must not come to that.
    for count in (1, 2, 3, 8):

        def choose(layer, limits, count=count):
            first, second = usual(layer, limits)
            if is_first(config):
                return few_tokens.tactic(config, count**2, 2 - count % 2), second
            return first, few_tokens.tactic(config, -(-layer.hidden // config.columns) * count, count)

        force(few_tokens, "choose", choose)
        for call in calls:
            moe.run(call)
