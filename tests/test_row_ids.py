"""Row ids that do not keep to aligned blocks. A row with a valid id gets its own group's product, any other zeros."""

import random

import pytest

from tests.support.cases import RowIds
from tests.support.gpu import captured, launches
from tests.support.settings import sm_budget

GROUPS = 5
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def runs(*pairs):
    """Ids from pairs of an id and a count."""
    return [group for group, count in pairs for _ in range(count)]


def changed(ids, changes):
    return [changes.get(row, group) for row, group in enumerate(ids)]


def random_ids(rows, choices):
    return random.Random(rows).choices(choices, k=rows)


TIDY = runs((0, 128), (1, 228), (-1, 28), (3, 128))
LAYOUTS = {
    "groups_of_64": runs((0, 64), (1, 64), (2, 40), (-1, 24), (3, 64), (4, 128)),
    "padding_first": runs((-1, 1), (0, 127), (-1, 100), (2, 28), (-1, 64), (1, 30), (-1, 34)),
    "stray_id": changed(TIDY, {77: 4}),
    "stray_ids_at_the_edges_of_blocks": changed(TIDY, {0: 2, 127: 1, 128: 0, 383: 4, 511: 2}),
    "holes": changed(TIDY, {5: -1, 64: GROUPS, 200: INT_MIN, 201: INT_MAX, 450: -2}),
    "same_id_after_padding": runs((2, 20), (-1, 80), (2, 28), (1, 1), (-1, 126), (1, 1)),
    "runs_across_blocks": runs((0, 100), (1, 200), (2, 7), (3, 300), (-1, 3), (4, 30)),
    "lone_rows_in_padding": changed([-1] * 512, {93: 3, 255: 0, 301: 1}),
    "partial_last_block": runs((0, 128), (1, 3), (2, 2), (-1, 1), (4, 1)),
    "shorter_than_a_block": [3, -1, 0],
    "random": random_ids(301, range(GROUPS)),
    "random_with_padding": random_ids(390, [-1, -1, -1, GROUPS, *range(GROUPS)]),
}
every_dtype = pytest.mark.parametrize("operands", ["fp8", "bf16"])


@every_dtype
@pytest.mark.parametrize("alignment", [16, 128, 192])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout, alignment, operands):
    RowIds(device, LAYOUTS[layout], GROUPS, 136, 256, alignment=alignment, operands=operands, values="integer").run()


@every_dtype
@pytest.mark.parametrize("ids", [TIDY, LAYOUTS["padding_first"], [-1] * 200], ids=["tidy", "padding_first", "none"])
def test_padding_becomes_zeros_without_ensure_zero_padding(device, ids, operands):
    RowIds(device, ids, GROUPS, 136, 256, zero_padding=False, operands=operands).run()


@every_dtype
@pytest.mark.parametrize("sms", [1, 2, 7, 0])
@pytest.mark.parametrize("alignment", [1, 64, 128])
def test_faults_among_many_tidy_blocks(device, alignment, sms, operands):
    """A warp reads 32 blocks at a time, so faults lie on both sides of those rounds, and in a run that spans them."""
    blocks = runs((0, 3), (-1, 2), (1, 40), (2, 1), (3, 20), (-1, 3), (4, 2))
    ids = [*runs(*((group, alignment) for group in blocks)), 4, 0, 4]
    faults = {4: 2, 31: 0, 32: -1, 50: 4, 63: -1, 64: 1, 67: 3}
    ids = changed(ids, {block * alignment + alignment * 2 // 3: group for block, group in faults.items()})
    with sm_budget(sms):
        RowIds(device, ids, GROUPS, 40, 128, alignment=alignment, operands=operands, values="integer").run()


@pytest.mark.parametrize("alignment", [48, 128])
def test_a_stray_id_is_found_in_any_row(device, alignment):
    ids = runs((0, alignment), (1, alignment // 2), (-1, alignment * 3 // 2))
    case = RowIds(device, ids, 3, 8, 128, alignment=alignment, values="integer")
    for row in range(len(ids)):
        case.assign(changed(ids, {row: 2}))
        case.run()


@pytest.mark.parametrize("seed", range(30))
def test_random_runs_shapes_and_budgets(device, seed):
    rng = random.Random(seed)
    alignment = rng.choice([1, 8, 48, 64, 128, 256])
    lengths = [1, 2, 30, 64, alignment, 3 * alignment, rng.randint(1, 400)]
    ids = runs(*((rng.randint(-1, GROUPS), rng.choice(lengths)) for _ in range(rng.randint(1, 12))))
    shape, operands = (rng.choice([8, 100, 264, 520]), rng.choice([64, 400])), rng.choice(["fp8", "bf16"])
    with sm_budget(rng.choice([0, 0, 3, 16])):
        RowIds(device, ids, GROUPS, *shape, alignment=alignment, operands=operands, seed=seed).run()


@pytest.mark.gpu
@every_dtype
def test_wide_problem_with_every_kind_of_fault(operands):
    """Large enough for the tallest tiles and for multicast."""
    tidy = runs(*((group, 1024) for group in range(GROUPS)))
    ids = tidy + [group for layout in LAYOUTS.values() for group in layout] + tidy
    RowIds("cuda", ids, GROUPS, 2048, 512, operands=operands).run()


@pytest.mark.gpu
def test_a_graph_captured_with_tidy_ids_follows_untidy_ones():
    case = RowIds("cuda", TIDY, GROUPS, 136, 256)
    case.run()
    graph = captured(case.launch)
    for ids in (LAYOUTS["holes"], random_ids(len(TIDY), range(-1, GROUPS)), TIDY):
        case.assign(ids)
        case.reset()
        graph.replay()
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [1, 5])
def test_faults_among_tiles_that_are_claimed(sms):
    """A long K, and groups of a few tiles. A claim may then hold no run, or many."""
    ids = [group for layout in LAYOUTS.values() for group in layout]
    with sm_budget(sms):
        case = RowIds("cuda", ids, 16, 392, 4096, values="integer")
        case.run()
        assert len(launches(case.launch)) == 2  # The first zeroes the counter.
