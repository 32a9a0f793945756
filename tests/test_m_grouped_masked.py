"""The masked M-grouped GEMM. Rows past each count are NaN in `a` and its scales, and must stay untouched in `d`."""

import random

import pytest
import torch

import deep_gemm
from tests.support.cases import Masked
from tests.support.checks import assert_same_bits
from tests.support.gpu import allocations, launches
from tests.support.settings import sm_budget
from tests.support.tensors import DATA_LAYOUTS, OUTPUT_LAYOUTS, SCALE_LAYOUTS, awkward_size, ceil_div


@pytest.mark.parametrize("scale_a", ["row_major", "column_major", "column_aligned"])
@pytest.mark.parametrize("capacity", [0, 1, 8, 16, 100, 128, 257])
def test_any_capacity(device, capacity, scale_a):
    """Below a tile's height, a store that ignored the capacity would land in the next group."""
    sizes = [capacity, capacity // 2, 0, min(1, capacity)]
    Masked(device, sizes, capacity, 512, 512).lay_out(scale_a=scale_a).run()


@pytest.mark.parametrize("capacity", [8, 16, 100])
def test_every_group_full(device, capacity):
    Masked(device, [capacity] * 4, capacity, 512, 512, values="integer").run()


@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize(
    ("sizes", "capacity"),
    [([63, 64, 65, 127, 129, 191, 192, 193, 255, 257], 320), ([1, 3, 0, 7], 1024), ([0, 0], 64), ([3001, 5], 3072)],
    ids=["around_tile_heights", "a_handful_each", "all_empty", "thousands_of_rows"],
)
def test_counts(device, sizes, capacity, values):
    Masked(device, sizes, capacity, 264, 384, values=values).run()


@pytest.mark.parametrize(("n", "k"), [(8, 16), (1, 1), (100, 576), (257, 200), (768, 1168), (128, 7168)])
def test_any_n_and_k(device, n, k):
    Masked(device, [70, 0, 9], 70, n, k, values="integer").run()


def test_1024_groups(device):
    rng = random.Random(0)
    sizes = [rng.choice([0, 0, 0, 0, 0, 1, 3, 8]) for _ in range(1022)]
    Masked(device, [2, *sizes, 8], 8, 24, 128, values="integer").run()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("groups", "rows", "n", "k"), [(6, 1024, 4096, 7168), (32, 20, 7168, 2048), (128, 4, 768, 4096)]
)
def test_model_experts(groups, rows, n, k):
    rng = random.Random(0)
    sizes = [int(rows * rng.uniform(0.5, 1.5)) for _ in range(groups)]
    Masked("cuda", sizes, max(2 * rows, 128), n, k).lay_out(scale_a="column_aligned").run()


def test_counts_are_clamped(device):
    case = Masked(device, [100, 0, 100, 0, 30], 100, 136, 256)
    case.routing.copy_(torch.tensor([101, -1, 2**31 - 1, -(2**31), 30]))
    case.run()


@pytest.mark.parametrize("sizes", [[300, 0, 9], [2, 1, 5]], ids=str)
def test_expected_m_is_only_a_hint(device, sizes):
    case = Masked(device, sizes, 320, 256, 2048)
    expected = case.run()
    for hint in (0, 1, 16, 64, 200, 10_000):
        assert_same_bits(case.output(expected_m=hint), expected, f"with expected_m={hint}")


@pytest.mark.parametrize("name", ["scale_a", "scale_b", "a", "b", "d"])
def test_layout_never_changes_bits(device, name):
    case = Masked(device, [131, 0, 9], 131, 264, 512)
    expected = case.run()
    for layout in OUTPUT_LAYOUTS if name == "d" else SCALE_LAYOUTS if "scale" in name else DATA_LAYOUTS:
        assert_same_bits(case.lay_out(**{name: layout}).run(), expected, f"with {name} {layout}")


@pytest.mark.gpu
@pytest.mark.parametrize("scale_a", ["row_major", "column_major", "column_aligned"])
def test_one_launch_with_no_allocation(scale_a):
    case = Masked("cuda", [100, 131], 131, 256, 512).lay_out(scale_a=scale_a)
    case.run()
    assert allocations(case.launch) == 0
    assert len(launches(case.launch)) == 1


@pytest.mark.parametrize("max_block_n", [256, 160])
@pytest.mark.parametrize("n", [128, 904])
@pytest.mark.parametrize(
    ("sizes", "capacity"), [([0, 1, 64, 65, 128, 129, 193, 300], 300), ([16, 0, 3], 16), ([1000, 700], 1024)], ids=str
)
def test_overlap_signal(device, sizes, capacity, n, max_block_n):
    """Each block of rows with a live row in it counts up to the threshold, and every other counter stays 0."""
    case = Masked(device, sizes, capacity, n, 256)
    signal = torch.zeros(len(sizes) * ceil_div(capacity, 64), dtype=torch.int32, device=device)

    with sm_budget(deep_gemm.get_num_sms() - 3):
        block_m, threshold = case.launch(enable_overlap=True, signal=signal, max_block_n=max_block_n)

    case.check()
    assert block_m >= 64
    assert threshold >= ceil_div(n, max_block_n)
    counters = [threshold if row < size else 0 for size in sizes for row in range(0, capacity, block_m)]
    assert signal.tolist() == counters + [0] * (len(signal) - len(counters))


def test_signal_is_left_alone_without_overlap(device):
    signal = torch.zeros(4, dtype=torch.int32, device=device)
    Masked(device, [100, 3], 128, 256, 256).run(enable_overlap=False, signal=signal, max_block_n=256)
    assert not signal.any()


@pytest.mark.parametrize("seed", range(30))
def test_random_counts_shapes_and_strides(device, seed):
    rng = random.Random(seed)
    capacity = rng.choice([rng.randint(1, 40), awkward_size(rng, 400)])
    sizes = [rng.choice([0, capacity, rng.randint(0, capacity)]) for _ in range(rng.randint(1, 9))]
    shape = capacity, awkward_size(rng, 400), awkward_size(rng, 700)
    layouts = {
        "scale_a": rng.choice(SCALE_LAYOUTS),
        "scale_b": rng.choice(SCALE_LAYOUTS),
        "d": rng.choice(OUTPUT_LAYOUTS),
    }
    hint = rng.choice([0, 4, 50, 150, 1000])
    print(sizes, shape, layouts, hint)
    Masked(device, sizes, *shape, values="integer", seed=seed).lay_out(**layouts).run(expected_m=hint)
