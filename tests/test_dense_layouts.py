"""The dense GEMM takes its tensors however they lie in memory."""

import random

import pytest
import torch

from tests.support.cases import Dense
from tests.support.checks import assert_same_bits
from tests.support.gpu import allocations, launches
from tests.support.tensors import DATA_LAYOUTS, OUTPUT_LAYOUTS, SCALE_LAYOUTS, awkward_size

FORMS = ["nt", "nn", "tn", "tt"]
MAJORS = ["row_major", "column_major"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("shape", [(144, 272, 400), (5, 101, 203)], ids=str)
@pytest.mark.parametrize("b", MAJORS)
@pytest.mark.parametrize("a", MAJORS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_either_major_order(device, form, a, b, shape):
    Dense(device, *shape, form=form, values="integer").lay_out(a=a, scale_a=a, b=b, scale_b=b).run()


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("name", ["a", "b"])
def test_data_layout_never_changes_bits(device, name, m):
    """The shapes stay the same throughout, so a plan made for an aligned tensor must not be used for the next one."""
    case = Dense(device, m, 136, 384)
    expected = case.run()
    for layout in DATA_LAYOUTS:
        assert_same_bits(case.lay_out(**{name: layout}).output(), expected, f"with {name} {layout}")


@pytest.mark.parametrize("shape", [(3, 264, 4096), (67, 264, 640), (202, 264, 1024), (1030, 520, 400)], ids=str)
@pytest.mark.parametrize("block_n", [128, 1])
@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
def test_scale_layout_never_changes_bits(device, name, block_n, shape):
    case = Dense(device, *shape, block_n=block_n, dtype=torch.float32)
    expected = case.run()
    for layout in SCALE_LAYOUTS:
        assert_same_bits(case.lay_out(**{name: layout}).output(), expected, f"with {name} {layout}")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 264, 4096), (202, 264, 1024), (1030, 520, 400)], ids=str)
@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
def test_any_scale_layout_is_one_launch_with_no_allocation(layout, shape):
    case = Dense("cuda", *shape).lay_out(scale_a=layout, scale_b=layout)
    case.run()
    assert allocations(case.launch) == 0
    assert len(launches(case.launch)) == 1


@pytest.mark.parametrize("m", [5, 200])
def test_one_scale_expanded_to_all_blocks(device, m):
    case = Dense(device, m, 264, 512)
    case.scale_a, case.scale_b = case.scale_a[:1, :1].expand(m, 4), case.scale_b[:1, :1].expand(3, 4)
    case.run()


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("n", [264, 101])
@pytest.mark.parametrize("c", [None, "in_place"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", OUTPUT_LAYOUTS)
def test_output_as_a_slice_of_a_wider_tensor(device, layout, dtype, c, n, m):
    Dense(device, m, n, 256, dtype=dtype, c=c, values="integer").lay_out(d=layout).run()


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("name", ["d", "addend"])
def test_c_and_d_have_their_own_strides(device, name, m):
    case = Dense(device, m, 136, 256, c="separate", values="integer")
    for layout in OUTPUT_LAYOUTS:
        case.lay_out(**{name: layout}).run()


@pytest.mark.parametrize("m", [5, 200])
def test_c_may_be_another_view_of_d(device, m):
    case = Dense(device, m, 136, 256, c="in_place", values="integer")
    case.run(c=case.d[:])


def test_strides_of_unit_dimensions_mean_nothing(device):
    case = Dense(device, 1, 136, 128)
    for name in ("a", "scale_a", "d"):
        tensor = getattr(case, name)
        setattr(case, name, tensor.as_strided(tensor.shape, (1, 1)))
    case.run()


@pytest.mark.parametrize("seed", range(100))
def test_random_shapes_strides_and_dtypes(device, seed):
    rng = random.Random(seed)
    m = rng.randint(1, 40) if rng.random() < 0.4 else awkward_size(rng, 700)
    shape = m, awkward_size(rng, 600), awkward_size(rng, 1500)
    options = {
        "form": rng.choice(FORMS),
        "dtype": rng.choice(DTYPES),
        "c": rng.choice([None, None, "separate", "in_place"]),
        "alpha": rng.choice([None, None, 0.5, -2.0]),
        "bias": rng.choice([None, None, None, *DTYPES]),
        "block_n": rng.choice([128, 128, 1]),
        "values": rng.choice(["gaussian", "integer"]),
    }
    choices = {"a": DATA_LAYOUTS, "b": DATA_LAYOUTS, "scale_a": SCALE_LAYOUTS, "scale_b": SCALE_LAYOUTS}
    layouts = {name: rng.choice(names) for name, names in (choices | {"d": OUTPUT_LAYOUTS}).items()}
    print(shape, options, layouts)
    Dense(device, *shape, **options, seed=seed).lay_out(**layouts).run()
