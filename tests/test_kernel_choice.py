"""Whatever the shape, the chosen tactic is one that the hardware can run, on a kernel that the bundle holds."""

import random

import pytest

from deep_gemm.configs import catalog, dense, epilogues, formats, grouped, params, schedulers
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.launch import Limits
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.configs.standard import StandardConfig
from deep_gemm.configs.tactic import persistent
from deep_gemm.jit import key

FORMATS = list(dict.fromkeys(config.formats for config in dense.STANDARD))
BUNDLED = set(catalog.all_specs())


def random_problem(rng):
    def size(bits):
        return rng.randint(1, 2 ** rng.randint(0, bits))

    operands, sms = rng.choice([formats.FP8] * 6 + FORMATS), rng.choice([132, 132, 132, 114, 129, 7, 2, 1])
    activated = [epilogues.GATED, epilogues.UNGATED] if operands == formats.FP8 else []
    return Problem(
        bucket(size(18)),
        size(18),
        size(22),
        batches=rng.choice([1, 1, size(8)]),
        formats=operands,
        epilogue=rng.choice([epilogues.STAGED_16, epilogues.STAGED_16, epilogues.STAGED_32, *activated]),
        limits=Limits(sms, sms in (132, 114), rng.choice([8, 8, 2, 1]), batch_invariant=rng.random() < 0.3),
        column_multiple=rng.choice([16, 16, 64]),
    )


def assert_runnable(problem, tactic):
    config = tactic.config
    assert config.spec in BUNDLED
    assert config.formats == problem.formats
    fixed = config.fixed_bytes + config.resident_bytes(problem.k_blocks, tactic.cluster.k)
    assert fixed + tactic.stages * config.stage_bytes <= tactic.shared_bytes <= params.SHARED_BYTES
    assert 1 <= tactic.stages <= config.max_stages
    assert tactic.ctas % tactic.cluster.size == 0
    assert tactic.ctas < 2**31
    assert tactic.cluster.size <= problem.limits.max_cluster
    assert tactic.box_rows % 8 == tactic.tail_box_rows % 8 == tactic.box_columns % 8 == 0 or config.row_loader
    assert problem.limits.all_sms or tactic.ctas <= problem.sms


@pytest.mark.parametrize("seed", range(4))
def test_dense_choice(seed):
    rng = random.Random(seed)
    for _ in range(400):
        problem = random_problem(rng)
        tactic = dense.choose(problem)
        assert_runnable(problem, tactic)
        config = tactic.config
        if problem.limits.batch_invariant or not problem.formats.scaled:  # M may not decide how K is summed.
            assert tactic.cluster.k * config.k_segments == problem._replace(m=1, limits=Limits()).k_segments
        if config.one_tile or config.epilogue == epilogues.SPLIT_K:  # Each CTA takes one tile, and some of its K.
            tiles = problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
            assert tactic.ctas == tiles * tactic.cluster.k
            assert ceil_div(problem.k_blocks, config.stage_blocks) >= tactic.cluster.k
        if config.epilogue not in (epilogues.DIRECT, epilogues.SPLIT_K):
            assert config.epilogue == problem.epilogue
            assert config.columns % problem.column_multiple == 0


@pytest.mark.parametrize("config", [*grouped.M_GROUPED, *grouped.K_GROUPED], ids=lambda config: config.spec.name)
def test_grouped_choice(config):
    rng = random.Random(0)
    for _ in range(30):
        problem = random_problem(rng)._replace(formats=config.formats, epilogue=config.epilogue)
        by_rows = config.scheduler == schedulers.M_GROUPED
        tactic = grouped.choose_m_grouped(problem) if by_rows else grouped.choose_k_grouped(problem)
        assert_runnable(problem, tactic)
        assert tactic.config.epilogue in (problem.epilogue, epilogues.SWAP_AB[problem.epilogue])
        assert tactic.cluster.k == 1
        assert not by_rows or tactic.cluster.m == 1  # Or a pair could span two groups.


@pytest.mark.parametrize(
    ("problem", "clusters", "uses"),
    [
        (Problem(4096, 32768, 512), 132, 43),  # Six CTAs for each of 22 rows of tiles, though 131 would do.
        (Problem(4096, 32768, 640), 131, 1),  # The ring is too short for all of K.
        (Problem(4096, 128, 512, batches=12), 132, 1),  # A CTA's next tile is in another matrix.
    ],
)
def test_a_is_held_only_by_ctas_that_keep_their_rows(problem, clusters, uses):
    tactic = persistent(problem, StandardConfig(192, 128))
    assert (tactic.ctas, tactic.uses_of_a) == (clusters, uses)


def test_a_bucket_holds_its_m_and_wastes_little():
    for m in [*range(1, 5000), 2**20 + 1, 2**29 - 1]:
        assert m <= bucket(m) == bucket(bucket(m)) < m + max(64, m / 16)
    assert len(list(catalog.buckets(16384))) < 200


def test_the_dense_fp8_kernels_are_a_small_set():
    assert sum(config.formats == formats.FP8 for config in dense.CONFIGS) <= 60


def test_kernel_names_are_unique():
    assert len({spec.name for spec in catalog.all_specs()}) == len(catalog.all_specs())


def test_precompiling_a_shape_covers_every_m():
    specs = catalog.dense_specs(4096, 7168, 700)
    assert {dense.choose(Problem(bucket(m), 4096, 7168)).config.spec for m in range(1, 701)} == set(specs)


def test_editing_an_epilogue_rebuilds_only_the_kernels_that_use_it():
    gemms = [*dense.CONFIGS, *grouped.SWAP_AB, *grouped.M_GROUPED, *grouped.K_GROUPED]
    for header in {config.epilogue.header for config in gemms}:
        path = (key.INCLUDE / "deep_gemm" / header).resolve()
        rebuilt = {config for config in gemms if path in key._own_headers(config.spec.includes)}
        assert rebuilt == {config for config in gemms if config.epilogue.header == header}
