"""Every kernel in every kind of cluster, whether or not the cost model would pick it for these small shapes."""

from functools import partial

import pytest
import torch

from deep_gemm.configs import dense, grouped, tactic
from deep_gemm.configs.formats import FP8
from deep_gemm.runtime import settings
from tests.support.cases import Contiguous, Dense, KGrouped, Masked
from tests.support.settings import sm_budget

pytestmark = pytest.mark.gpu

PAIRS = [(1, 1, 1), (2, 1, 1), (1, 2, 1)]


def named(configs, *epilogues):
    chosen = [config for config in configs if not epilogues or config.epilogue in epilogues]
    return pytest.mark.parametrize("config", chosen, ids=lambda config: config.spec.name)


@pytest.fixture
def force(monkeypatch):
    def replace(module, chooser, make_tactic):
        settings.forget_plans()
        monkeypatch.setattr(module, chooser, make_tactic)

    yield replace
    settings.forget_plans()


def dense_case(config, m, n, k, **options):
    """A case whose operands are of the config's format."""
    operands = config.format
    if operands.dtype == "fp8":
        return Dense("cuda", m, n, k, block_n=operands.scale_columns, block_k=operands.block_k, **options)
    layouts = {name: "column_aligned" for name in "ab" if getattr(operands, f"transposed_{name}")}
    return Dense("cuda", m, n, k, operands="bf16", **options).lay_out(**layouts)


@named(dense.THIN)
def test_thin(config, force):
    for parts in (1, 2, 3, 5, 8):
        force(dense, "choose", lambda problem, parts=parts: tactic.thin(problem, config, parts))
        dense_case(config, config.rows - 3, 328, 6544, values="integer").run()
        dense_case(config, 2 * config.rows + 1, 203, 2064, dtype=torch.float32, c="separate", bias=torch.float16).run()


@named(dense.WIDE, "split")
def test_split(config, force):
    for parts in (2, 3, 5, 8):
        force(dense, "choose", lambda problem, parts=parts: tactic.persistent(problem, config, (1, 1, parts)))
        dense_case(config, config.rows + 9, 328, 9232, values="integer").lay_out(scale_a="column_aligned").run()
        dense_case(config, config.rows - 3, 203, 1040, dtype=torch.float16, c="in_place", alpha=0.5).run()


@named(dense.WIDE, "packed", "general")
def test_wide(config, force):
    m, n = 2 * config.rows + 21, 4 * config.columns + 136
    packed = config.epilogue == "packed"
    extras = {"dtype": torch.float16, "alpha": 0.5} if packed else {"dtype": torch.float32, "c": "in_place"}
    aligned = {"scale_a": "column_aligned", "scale_b": "column_aligned"} if config.format.scale_columns else {}
    for team in PAIRS:
        force(dense, "choose", lambda problem, team=team: tactic.persistent(problem, config, team))
        with sm_budget(4):  # So that each CTA takes several tiles.
            dense_case(config, m, n, 5008, values="integer").lay_out(**aligned).run()
            dense_case(config, m, n, 128, bias=torch.float32, **extras).run()
            for rows in (3 * config.rows - 5, 3 * config.rows):  # The last tile needs no shorter box.
                dense_case(config, rows, n, 384, values="integer").run()
            # With a stage for each block of K, `a` stays in the ring whenever a CTA's next tile has the same rows.
            k = config.max_stages * config.format.block_k
            for rows in (2 * config.rows - 5, 5 * config.rows):
                dense_case(config, rows, n, k, values="integer").lay_out(**aligned).run()


@named([config for config in dense.WIDE if config.format == FP8], "split", "general", "packed")
def test_ctas_without_a_tile_write_nothing(config, force):
    """A plan serves a range of M, so its grid may be larger than a call needs."""

    def oversized(problem, team):
        return tactic.persistent(problem._replace(m=problem.m + 6 * config.rows), config, team)

    extras = {"c": "separate"} if config.epilogue == "general" else {}
    for team in [(1, 1, 2)] if config.epilogue == "split" else PAIRS:
        force(dense, "choose", partial(oversized, team=team))
        for k in (256, 2048):  # A CTA with no tile might finish before or after the one whose tile it spoils.
            dense_case(config, 2 * config.rows, 2 * config.columns, k, values="integer", **extras).run()


@named(grouped.M_GROUPED, "packed", "general")
def test_m_grouped(config, force):
    n, sizes = 392 if config.epilogue == "packed" else 391, [1, 0, 64, 65, 130, 700, 200, 17]
    operands = config.format.dtype
    weights = {"b": "column_aligned"} if config.format.transposed_b else {}
    scales = {"scale_a": "column_aligned"} if operands == "fp8" else {}
    for along_n in (1, 2):
        chosen = grouped.m_grouped_tactic(config, 6, along_n, False)
        force(grouped, "choose_m_grouped", lambda *_, chosen=chosen: chosen)
        for form in ("row_ids", "ragged"):
            Contiguous("cuda", form, sizes, n, 1552, operands=operands).lay_out(**weights, **scales).run()
        Masked("cuda", sizes, 702, n, 144, operands=operands).lay_out(**weights).run()


@named(grouped.K_GROUPED)
def test_k_grouped(config, force):
    dtype, operands = torch.bfloat16 if config.epilogue == "packed" else torch.float32, config.format.dtype
    form = "nt" if operands == "fp8" else "tn"
    for team in PAIRS:
        force(grouped, "choose_k_grouped", lambda problem, team=team: tactic.persistent(problem, config, team))
        with sm_budget(4):
            KGrouped("cuda", form, [256, 0, 1664, 128], 408, 392, dtype=dtype, c=None, operands=operands).run()
