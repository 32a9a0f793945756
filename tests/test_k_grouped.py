"""The K-grouped GEMMs, which give the weight gradients of experts."""

import random

import pytest
import torch

from tests.support.cases import KGrouped
from tests.support.checks import assert_same_bits
from tests.support.tensors import SCALE_LAYOUTS, awkward_size, bits

FORMS = ["nt", "tn", "prefix_sums"]


@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize("sizes", [[128], [256, 128, 384], [0, 0, 256, 0, 128, 0], [4096, 128]], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_group_sizes(device, form, sizes, values):
    KGrouped(device, form, sizes, 208, 272, values=values).run()


@pytest.mark.parametrize(("m", "n"), [(1, 1), (8, 8), (100, 257), (193, 100), (400, 520)])
@pytest.mark.parametrize("form", FORMS)
def test_any_m_and_n(device, form, m, n):
    KGrouped(device, form, [256, 0, 128], m, n, values="integer").run()


@pytest.mark.parametrize(("m", "n"), [(0, 128), (128, 0)])
@pytest.mark.parametrize("form", FORMS)
def test_empty_output_does_nothing(device, form, m, n):
    KGrouped(device, form, [128, 128], m, n).run()


@pytest.mark.parametrize("sizes", [[256, 0, 128], [0, 0]], ids=str)
@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_output_dtype_and_c(device, form, dtype, c, sizes):
    """An empty group gives its part of `c`, or zeros."""
    KGrouped(device, form, sizes, 200, 136, dtype=dtype, c=c, values="integer").run()


@pytest.mark.parametrize("form", FORMS)
def test_1024_groups(device, form):
    rng = random.Random(0)
    sizes = [rng.choice([0] * 8 + [128, 256]) for _ in range(1022)]
    KGrouped(device, form, [128, *sizes, 128], 16, 16, values="integer").run()


@pytest.mark.parametrize("form", ["nt", "tn"])
def test_small_groups_with_an_all_zero_channel_repeat_exactly(device, form):
    """Each thread block changes group many times here, which is fatal if a tensor map is rewritten while in use."""
    side, repeats = (2048, 20) if device == "cuda" else (256, 1)
    case = KGrouped(device, form, [256, 128, 128, 256], side, side)
    if form == "nt":
        bits(case.a)[: side * 256].view(side, 256)[7] = 0
        case.scale_a[7, :2] = 2.0**-126
    else:
        bits(case.a)[:256, 7] = 0
        case.scale_a[:2, 7] = 2.0**-126
    expected = case.run()
    assert_same_bits(expected[0, 7], case.addend[0, 7])
    for repeat in range(repeats):
        assert_same_bits(case.output(), expected, f"in repeat {repeat}")


@pytest.mark.parametrize("form", FORMS)
def test_odd_number_of_tiles_in_a_group(device, form):
    """A cluster that spanned two groups would wait for ever here."""
    KGrouped(device, form, [128, 256], 192, 3072).run()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("form", FORMS)
def test_model_experts(form):
    KGrouped("cuda", form, [2048, 1408, 0, 2688], 4096, 2048).run()


@pytest.mark.gpu
@pytest.mark.heavy
def test_repeats_under_load():
    """If a stage's scales can be overwritten while a warp still reads them, about one such call in 200 is wrong."""
    case = KGrouped("cuda", "nt", [2048] * 8, 7168, 2048).lay_out(scale_a="column_aligned", scale_b="column_aligned")
    expected, differing = case.run(), 0
    for _ in range(1000):
        case.reset()
        case.launch()
        differing += (case.d != expected).any()
    assert differing == 0


@pytest.mark.parametrize("block_k", [32, 128])
@pytest.mark.parametrize("alignment", [16, 32, 128, 192])
def test_tn_groups_each_start_a_row_of_scales(device, alignment, block_k):
    sizes = [alignment * blocks for blocks in (1, 0, 5, 3, 2)]
    KGrouped(device, "tn", sizes, 144, 136, block_k=block_k, alignment=alignment, values="integer").run()


@pytest.mark.parametrize("block_k", [32, 128])
@pytest.mark.parametrize("alignment", [1, 16, 48, 128, 256])
def test_prefix_sums_of_any_sizes(device, alignment, block_k):
    sizes = [1, 0, 127, 129, 300, 0, 33]
    KGrouped(device, "prefix_sums", sizes, 144, 136, block_k=block_k, alignment=alignment, values="integer").run()


@pytest.mark.parametrize("ks_cpu", [None, []], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_sizes_may_live_on_the_device_only(device, form, ks_cpu):
    case = KGrouped(device, form, [200, 0, 77] if form == "prefix_sums" else [256, 0, 128], 144, 136)
    expected = case.run()
    case.ks_cpu = ks_cpu
    assert_same_bits(case.output(), expected)


@pytest.mark.parametrize("form", FORMS)
def test_data_past_the_last_group_is_ignored(device, form):
    case = KGrouped(device, form, [256, 256, 256], 144, 136, values="integer")
    case.route([128, 0, 256])
    case.ks_cpu = None
    case.run()


@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
@pytest.mark.parametrize("form", FORMS)
def test_scale_layout_never_changes_bits(device, form, name):
    case = KGrouped(device, form, [256, 0, 384], 202, 136)
    expected = case.run()
    for layout in SCALE_LAYOUTS:
        assert_same_bits(case.lay_out(**{name: layout}).output(), expected, f"with {name} {layout}")


@pytest.mark.parametrize("seed", range(40))
def test_random_sizes_shapes_and_dtypes(device, seed):
    rng = random.Random(seed)
    form = rng.choice(FORMS)
    alignment = 128 if form == "nt" else rng.choice([32, 64, 128])
    step = 1 if form == "prefix_sums" else alignment
    sizes = [rng.choice([0, 1, 1]) * step * rng.randint(1, 600 // step) for _ in range(rng.randint(1, 6))]
    shape = awkward_size(rng, 400), awkward_size(rng, 400)
    options = {
        "alignment": alignment,
        "block_k": 128 if form == "nt" else rng.choice([32, 128]),
        "dtype": rng.choice([torch.float32, torch.bfloat16]),
        "c": rng.choice([None, "separate", "in_place"]),
        "values": rng.choice(["gaussian", "integer"]),
    }
    layouts = {"scale_a": rng.choice(SCALE_LAYOUTS), "scale_b": rng.choice(SCALE_LAYOUTS)}
    print(form, sizes, shape, options, layouts)
    KGrouped(device, form, sizes, *shape, **options, seed=seed).lay_out(**layouts).run()
