"""K-groups that only the GPU sees, and that cannot be computed: their matrices become NaN, and no other does."""

import pytest
import torch

from tests.support.cases import KGrouped
from tests.support.checks import Expected, assert_guards_intact, assert_matches

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
FP8_FORMS = ["nt", "tn", "prefix_sums"]
SIZE_FORMS = [("nt", "fp8"), ("tn", "fp8"), ("tn", "bf16")]
every_c = pytest.mark.parametrize("c", [None, "separate", "in_place"])


def problem(device, form, sizes, **options):
    """With poison around every input, so that a group which reads past one's end cannot pass for right."""
    case = KGrouped(device, form, sizes, 144, 136, values="integer", **options)
    case.lay_out(**dict.fromkeys({"a", "b", "scale_a", "scale_b"} & {*case.input_names}, "row_major"))
    case.ks_cpu = None
    return case


def check(case, broken, routing=None, expected=None):
    """`routing` replaces what the case has put on the device. The groups outside `broken` must not notice."""
    expected = expected or case.expected()
    if routing is not None:
        case.routing.copy_(torch.tensor(routing))
    case.reset()
    if not case.in_place:
        case.d.fill_(1)  # The usual poison is a NaN already.
    case.launch()
    assert [group for group, matrix in enumerate(case.d) if matrix.isnan().all()] == broken
    sound = [group for group in range(len(case.d)) if group not in broken]
    assert_matches(case.d[sound], Expected(*(part[sound] for part in expected)), exact=True)
    assert_guards_intact(case.d)


@every_c
@pytest.mark.parametrize(
    ("sizes", "broken"),
    [
        ([100, 156], [0, 1]),
        ([128, 100, 0, 156, 144], [1, 3]),
        ([8, 128, 0, 8, 16], [0, 1, 3]),
        ([16] * 31 + [1, 16, 15, 32], [31, 32, 33]),
    ],
    ids=["sizes", "among_sound_groups", "start", "many_groups"],
)
def test_nt_needs_multiples_of_16(device, sizes, broken, c):
    check(problem(device, "nt", sizes, c=c), broken)


@every_c
@pytest.mark.parametrize(
    ("routing", "broken"),
    [([-128, 256, 144, 0], [2]), ([0, 256, 512, 128], [2, 3]), ([INT_MIN, 256, INT_MAX, INT_MAX], [2, 3])],
    ids=str,
)
@pytest.mark.parametrize(("form", "operands"), SIZE_FORMS)
def test_sizes_past_the_end_of_the_data(device, form, operands, routing, broken, c):
    check(problem(device, form, [0, 256, 128, 0], operands=operands, c=c), broken, routing)


@pytest.mark.parametrize(("form", "operands"), SIZE_FORMS)
def test_sizes_whose_sum_wraps_around(device, form, operands):
    routing = [128, 2**30, 2**30, 2**30, 2**30, 128, -5]
    check(problem(device, form, [128, 128, 0, 0, 0, 0, 0], operands=operands), [1, 2, 3, 4, 5], routing)


@pytest.mark.parametrize(("form", "operands"), SIZE_FORMS)
def test_past_the_data_with_scales_to_spare(device, form, operands):
    check(problem(device, form, [128, 32], operands=operands), [1], [128, 48])


@every_c
@pytest.mark.parametrize(
    ("routing", "broken"),
    [([-5, 256, 385, 300], [2]), ([0, 256, 1000, 2000], [2, 3]), ([INT_MIN, 256, INT_MAX, INT_MAX], [2])],
    ids=str,
)
@pytest.mark.parametrize("operands", ["fp8", "bf16"])
def test_ends_past_the_end_of_the_data(device, operands, routing, broken, c):
    check(problem(device, "prefix_sums", [0, 256, 128, 0], operands=operands, c=c), broken, routing)


@pytest.mark.parametrize(("blocks", "broken"), [(4, [2]), (3, [2]), (2, [1, 2])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FP8_FORMS)
def test_past_the_end_of_the_scales(device, form, dtype, blocks, broken):
    case = problem(device, form, [128, 256, 256, 0], dtype=dtype)
    expected = case.expected()
    case.scale_a, case.scale_b = (x.narrow(int(form == "nt"), 0, blocks) for x in (case.scale_a, case.scale_b))
    check(case, broken, expected=expected)


@pytest.mark.parametrize("form", ["nt", "tn"])
def test_more_partial_blocks_than_the_scales_have(device, form):
    case = problem(device, form, [128, 128, 0])
    case.route([16, 32, 0])
    case.ks_cpu = None
    check(case, [2], [16, 32, 16])


@pytest.mark.parametrize(("form", "operands"), [*SIZE_FORMS, ("prefix_sums", "fp8"), ("prefix_sums", "bf16")])
def test_no_data_at_all(device, form, operands):
    check(problem(device, form, [0, 0], operands=operands), [1], [0, 128])


@every_c
@pytest.mark.parametrize(("form", "operands"), SIZE_FORMS)
def test_a_negative_size_counts_as_zero(device, form, operands, c):
    check(problem(device, form, [0, 256, 0, 128], operands=operands, c=c), [], [-100, 256, INT_MIN, 128])
