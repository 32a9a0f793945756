"""The contiguous M-grouped GEMMs: row ids, prefix sums and ragged offsets.

In every case here the padding rows of `a` and their scales are NaN.
"""

import random

import pytest
import torch

import deep_gemm
from deep_gemm.ops.gemm import row_groups
from tests.stub_driver import fake_hopper
from tests.support.cases import Contiguous
from tests.support.checks import assert_same_bits
from tests.support.gpu import allocations, launches
from tests.support.tensors import DATA_LAYOUTS, OUTPUT_LAYOUTS, SCALE_LAYOUTS, awkward_size, bits

PADDED_FORMS = ["row_ids", "prefix_sums"]
FORMS = [*PADDED_FORMS, "ragged"]
ALIGNMENTS = [1, 8, 16, 48, 64, 128, 192, 256]
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

ROUTINGS = {
    "one_group": [300],
    "whole_blocks": [128, 256, 128],
    "around_tile_heights": [63, 64, 65, 127, 129, 191, 192, 193, 255, 257],
    "a_handful_each": [1, 3, 2, 7, 1, 5, 8, 4],
    "empty_groups": [0, 0, 130, 0, 0, 0, 9, 0],
    "thousands_of_rows": [3001, 5, 2048],
}


@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("form", FORMS)
def test_group_sizes(device, form, routing, values):
    Contiguous(device, form, ROUTINGS[routing], 264, 384, values=values).run()


@pytest.mark.parametrize("zero_padding", [True, False])
@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize("form", PADDED_FORMS)
def test_alignment_and_padding(device, form, alignment, zero_padding):
    """Padding rows of `d` become zeros. Only prefix sums may be asked to leave them untouched."""
    sizes = [1, 0, alignment, alignment + 1, 300, 0, 47]
    Contiguous(device, form, sizes, 136, 256, alignment=alignment, zero_padding=zero_padding, values="integer").run()


@pytest.mark.parametrize("form", PADDED_FORMS)
def test_alignment_is_read_at_each_call(device, form):
    case = Contiguous(device, form, [70, 10, 30], 136, 256, m=512)
    for case.alignment in (128, 16, 64, 128):
        case.route(case.sizes)
        case.run()


def test_an_alignment_that_another_thread_sets_during_a_call_spoils_no_plan(monkeypatch):
    case, check = Contiguous("cpu", "prefix_sums", [70, 10, 30], 136, 256), row_groups.check_inputs

    def interrupted(*args):
        deep_gemm.set_mk_alignment_for_contiguous_layout(16)
        return check(*args)

    with fake_hopper() as driver:
        with monkeypatch.context() as patch:
            patch.setattr(row_groups, "check_inputs", interrupted)
            case.launch()
        case.launch()
    assert [value for path, value in driver.launches[-1].values.items() if path.endswith("alignment")] == [128]


@pytest.mark.parametrize("form", PADDED_FORMS)
@pytest.mark.parametrize("scale", [0.0, 1.0, torch.inf])
@pytest.mark.parametrize("code", [0x00, 0x7E], ids=["zero", "448"])
def test_padding_may_hold_anything(device, form, scale, code):
    case = Contiguous(device, form, [100, 0, 130], 136, 256)
    bits(case.a)[~case.live] = code
    case.scale_a[~case.live] = scale
    case.run()


@pytest.mark.parametrize("scale_a", ["row_major", "column_major"])
@pytest.mark.parametrize("m", [257, 259, 262, 384, 1001])
@pytest.mark.parametrize("form", FORMS)
def test_any_total(device, form, m, scale_a):
    """M may end inside the last group's padding, or far past it. Only row ids then write the spare rows."""
    Contiguous(device, form, [100, 129], 136, 256, m=m).lay_out(scale_a=scale_a).run()


@pytest.mark.parametrize("m", [0, 300])
@pytest.mark.parametrize("form", FORMS)
def test_no_live_rows(device, form, m):
    Contiguous(device, form, [0, 0, 0], 136, 256, m=m).run()


@pytest.mark.parametrize(("n", "k"), [(8, 16), (1, 1), (100, 576), (257, 200), (768, 1168), (128, 7168)])
@pytest.mark.parametrize("form", FORMS)
def test_any_n_and_k(device, form, n, k):
    Contiguous(device, form, [130, 0, 9], n, k, values="integer").run()


@pytest.mark.parametrize("form", FORMS)
def test_1024_groups(device, form):
    rng = random.Random(0)
    sizes = [rng.choice([0, 0, 0, 0, 0, 1, 3, 20]) for _ in range(1022)]
    Contiguous(device, form, [2, *sizes, 70], 24, 128, alignment=16, values="integer").run()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("groups", "rows", "n", "k"), [(4, 4096, 4096, 2048), (32, 200, 7168, 2048), (128, 4, 768, 4096)]
)
@pytest.mark.parametrize("form", FORMS)
def test_model_experts(form, groups, rows, n, k):
    rng = random.Random(0)
    sizes = [int(rows * rng.uniform(0.5, 1.5)) for _ in range(groups)]
    Contiguous("cuda", form, sizes, n, k).lay_out(scale_a="column_aligned").run()


@pytest.mark.parametrize("zero_padding", [True, False])
@pytest.mark.parametrize("alignment", [1, 16, 64, 128, 192])
def test_row_id_blocks_in_any_order(device, alignment, zero_padding):
    """A group may come back later, even right after its own partly filled block, with dead blocks anywhere."""
    order = [-1, 2, 0, 0, -1, 2, 1, 0, 1, -1]
    sizes = [alignment, alignment, 3, 2 * alignment, 300, 5, alignment, alignment, 70, 1]
    options = {"alignment": alignment, "order": order, "zero_padding": zero_padding, "values": "integer"}
    Contiguous(device, "row_ids", sizes, 136, 256, **options).run()


@pytest.mark.parametrize("padding_id", [-2, 3, 1 << 20, INT_MIN, INT_MAX])
def test_row_id_out_of_range_is_padding(device, padding_id):
    case = Contiguous(device, "row_ids", [100, 128, 130, 5], 136, 256, order=[0, -1, 2, 1])
    case.routing[~case.live] = padding_id
    case.run()


@pytest.mark.parametrize(
    ("ends", "sizes"),
    [
        ([-5, 100, INT_MIN, 200], [0, 100, 0, 72]),
        ([256, 10, 0, 300], [256, 0, 0, 44]),
        ([100, 110, 128, 130], [100, 0, 0, 2]),
        ([128, 501, 600, 200], [128, 372, 0, 0]),
        ([INT_MAX, INT_MAX, 5, INT_MAX], [500, 0, 0, 0]),
    ],
    ids=["negative", "decreasing", "inside_padding", "past_m", "largest"],
)
def test_prefix_sums_out_of_range(device, ends, sizes):
    case = Contiguous(device, "prefix_sums", sizes, 136, 256, m=500)
    case.routing.copy_(torch.tensor(ends))
    case.run()


@pytest.mark.parametrize(
    ("ends", "sizes"),
    [
        ([-5, 100, INT_MIN, 203], [0, 100, 0, 103]),
        ([77, 10, 501, 90], [77, 0, 423, 0]),
        ([INT_MAX] * 4, [500, 0, 0, 0]),
    ],
    ids=["negative", "decreasing_and_past_m", "largest"],
)
def test_ragged_offsets_out_of_range(device, ends, sizes):
    case = Contiguous(device, "ragged", sizes, 136, 256, m=500)
    case.routing.copy_(torch.tensor(ends))
    case.run()


def test_expected_m_is_only_a_hint(device):
    case = Contiguous(device, "prefix_sums", [300, 0, 9], 136, 2048)
    expected = case.run()
    for hint in (0, 1, 64, 10_000):
        assert_same_bits(case.output(expected_m_for_psum_layout=hint), expected, f"with the hint {hint}")


@pytest.mark.parametrize("b", ["row_major", "column_major"])
@pytest.mark.parametrize("form", PADDED_FORMS)
def test_nn(device, form, b):
    case = Contiguous(device, form, [130, 0, 9], 272, 400, values="integer").lay_out(b=b, scale_b=b)
    rhs = case.b.mT, case.scale_b.mT
    deep_gemm.m_grouped_fp8_gemm_nn_contiguous(case.lhs, rhs, case.d, case.routing, use_psum_layout=form != "row_ids")
    case.check()


@pytest.mark.parametrize("name", ["scale_a", "scale_b", "a", "b", "d"])
@pytest.mark.parametrize("form", FORMS)
def test_layout_never_changes_bits(device, form, name):
    case = Contiguous(device, form, [131, 0, 9], 264, 512)
    expected = case.run()
    for layout in OUTPUT_LAYOUTS if name == "d" else SCALE_LAYOUTS if "scale" in name else DATA_LAYOUTS:
        assert_same_bits(case.lay_out(**{name: layout}).run(), expected, f"with {name} {layout}")


@pytest.mark.gpu
@pytest.mark.parametrize("scale_a", ["row_major", "column_major", "column_aligned"])
@pytest.mark.parametrize("form", FORMS)
def test_one_launch_with_no_allocation(form, scale_a):
    case = Contiguous("cuda", form, [100, 131], 256, 512, m=259).lay_out(scale_a=scale_a)
    case.run()
    assert allocations(case.launch) == 0
    assert len(launches(case.launch)) == 1


@pytest.mark.parametrize("seed", range(60))
def test_random_routing_shapes_and_strides(device, seed):
    rng = random.Random(seed)
    form = rng.choice(FORMS)
    sizes = [rng.choice([0, rng.randint(1, 20), awkward_size(rng, 400)]) for _ in range(rng.randint(1, 9))]
    shape = awkward_size(rng, 400), awkward_size(rng, 700)
    options = {"alignment": rng.choice(ALIGNMENTS), "zero_padding": rng.random() < 0.7, "values": "integer"}
    if form == "row_ids":
        options["order"] = [rng.randint(-1, 3) for _ in sizes[1:]] + [3]
    layouts = {
        "scale_a": rng.choice(SCALE_LAYOUTS),
        "scale_b": rng.choice(SCALE_LAYOUTS),
        "d": rng.choice(OUTPUT_LAYOUTS),
    }
    print(form, sizes, shape, options, layouts)
    Contiguous(device, form, sizes, *shape, **options, seed=seed).lay_out(**layouts).run()
