"""Whatever the shape, the chosen tactic is one that the hardware can run, on a kernel that the bundle holds."""

import random

import pytest

from deep_gemm.configs import catalog, dense, formats, grouped, params
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.configs.tactic import persistent
from deep_gemm.configs.thin import ThinConfig
from deep_gemm.configs.wide import WideConfig

FORMATS = list(dict.fromkeys(config.format for config in dense.WIDE))
BUNDLED = set(catalog.all_specs())


def random_problem(rng):
    def size(bits):
        return rng.randint(1, 2 ** rng.randint(0, bits))

    operands, sms = rng.choice([formats.FP8] * 6 + FORMATS), rng.choice([132, 132, 132, 114, 129, 7, 2, 1])
    return Problem(
        bucket(size(18)),
        size(18),
        size(22),
        batches=rng.choice([1, 1, size(8)]),
        format=operands,
        epilogue=rng.choice(["packed", "general", "swiglu" if operands == formats.FP8 else "packed"]),
        sms=sms,
        all_sms=sms in (132, 114),
        may_split_k=operands == formats.FP8 and rng.random() < 0.7,
        column_multiple=rng.choice([16, 16, 64]),
    )


def assert_runnable(problem, tactic):
    config = tactic.config
    assert config.spec in BUNDLED
    assert config.format == problem.format
    assert config.fixed_bytes + tactic.stages * config.stage_bytes <= tactic.shared_bytes <= params.SHARED_BYTES
    assert 1 <= tactic.stages <= getattr(config, "max_stages", params.MAX_STAGES)
    assert tactic.grid[0] % tactic.cluster == 0
    assert tactic.cluster <= params.MAX_PARTS
    assert max(tactic.grid[1:], default=1) < 2**16
    assert tactic.box_rows % 8 == tactic.tail_box_rows % 8 == tactic.box_columns % 8 == 0
    assert problem.may_split_k or tactic.along_k == 1
    if not problem.all_sms:
        assert tactic.grid[0] * (tactic.grid[1] * tactic.grid[2] if len(tactic.grid) > 1 else 1) <= problem.sms


@pytest.mark.parametrize("seed", range(4))
def test_dense_choice(seed):
    rng = random.Random(seed)
    for _ in range(400):
        problem = random_problem(rng)
        tactic = dense.choose(problem)
        assert_runnable(problem, tactic)
        config = tactic.config
        if isinstance(config, ThinConfig) or tactic.along_k > 1:  # Each CTA takes one tile, and some of its K.
            tiles = problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
            assert (
                tactic.grid[0] * (tactic.grid[1] * tactic.grid[2] if len(tactic.grid) > 1 else 1)
                == tiles * tactic.along_k
            )
            assert ceil_div(problem.k_blocks, getattr(config, "stage_blocks", 1)) >= tactic.along_k
        else:
            assert config.epilogue == problem.epilogue
            assert config.columns % problem.column_multiple == 0


@pytest.mark.parametrize("config", [*grouped.M_GROUPED, *grouped.K_GROUPED], ids=lambda config: config.spec.name)
def test_grouped_choice(config):
    rng = random.Random(0)
    for _ in range(30):
        problem = random_problem(rng)._replace(format=config.format, epilogue=config.epilogue, may_split_k=False)
        choose = grouped.choose_m_grouped if config.scheduler == "m_grouped" else grouped.choose_k_grouped
        tactic = choose(problem)
        assert_runnable(problem, tactic)
        assert tactic.config.epilogue == problem.epilogue
        assert config.scheduler == "k_grouped" or tactic.along_m == 1  # Or a pair could span two groups.


@pytest.mark.parametrize(
    ("problem", "clusters", "uses"),
    [
        (Problem(4096, 32768, 512), 132, 43),  # Six CTAs for each of 22 rows of tiles, though 131 would do.
        (Problem(4096, 32768, 640), 131, 1),  # The ring is too short for all of K.
        (Problem(4096, 128, 512, batches=12), 132, 1),  # A CTA's next tile is in another matrix.
    ],
)
def test_a_is_held_only_by_ctas_that_keep_their_rows(problem, clusters, uses):
    tactic = persistent(problem, WideConfig(192, 128))
    assert (tactic.grid, tactic.uses_of_a) == ((clusters,), uses)


def test_a_bucket_holds_its_m_and_wastes_little():
    for m in [*range(1, 5000), 2**20 + 1, 2**29 - 1]:
        assert m <= bucket(m) == bucket(bucket(m)) < m + max(64, m / 16)
    assert len(list(catalog.buckets(16384))) < 200


def test_the_dense_fp8_kernels_are_a_small_set():
    assert sum(config.format == formats.FP8 for config in (*dense.THIN, *dense.WIDE)) <= 60


def test_kernel_names_are_unique():
    assert len({spec.name for spec in catalog.all_specs()}) == len(catalog.all_specs())


def test_precompiling_a_shape_covers_every_m():
    specs = catalog.dense_specs(4096, 7168, 700)
    assert {dense.choose(Problem(bucket(m), 4096, 7168)).config.spec for m in range(1, 701)} == set(specs)
