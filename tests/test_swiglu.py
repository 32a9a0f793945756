"""The GEMMs whose epilogue applies an activation and casts to FP8."""

from itertools import product as product_of

import pytest
import torch
import torch.nn.functional as F

from deep_gemm import InputError
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.ops.gemm import swiglu
from tests.support import gpu
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.checks import Expected, assert_guards_intact, assert_matches, assert_same_bits
from tests.support.moe import formula
from tests.support.settings import sm_budget
from tests.support.tensors import FP8, SCALE_LAYOUTS, align, bits, blank, ceil_div

PLAIN = SwiGLU()
# The plain GEMM's problem, from the rows of each group. Its `d` is not used.
FORMS = {
    "dense": lambda device, sizes, n, k, **options: Dense(device, sum(sizes), n, k, **options),
    "masked": lambda device, sizes, n, k, **options: Masked(device, sizes, max(sizes) + 9, n, k, **options),
    "ragged": lambda device, sizes, n, k, **options: Contiguous(
        device, "ragged", sizes, n, k, m=sum(sizes) + 9, **options
    ),
}
every_form = pytest.mark.parametrize("form", FORMS)


def outputs(case, data_layout="row_major", scale_layout="column_aligned", inner=None):
    *rows, n = case.d.shape
    return (
        blank((*rows, inner or n // 2), FP8, case.d.device, data_layout),
        blank((*rows, ceil_div(inner or n // 2, 128)), torch.float32, case.d.device, scale_layout),
    )


def launch(case, d, b=None, **options):
    operands = case.lhs, b or case.rhs, d
    if isinstance(case, Dense):
        swiglu.fp8_gemm_nt_swiglu(*operands, **options)
    elif isinstance(case, Masked):
        swiglu.m_grouped_fp8_gemm_nt_masked_swiglu(*operands, case.routing, case.expected_m, **options)
    else:
        swiglu.m_grouped_fp8_gemm_nt_ragged_swiglu(*operands, case.routing, **options)
    return d


def check(case, d, activation=PLAIN):
    """Scales match each block's largest activation, data is one rounding from the rest, and dead rows are untouched."""
    (data, scales), parts = d, 1 + activation.gated
    inner = data.shape[-1]
    product, error = (x.unflatten(-1, (parts, -1))[..., :inner] for x in case.expected())
    value = formula(activation, product.flatten(-2))
    # For the fast exponential and reciprocal, or the fast tanh.
    slack = (2e-3 if isinstance(activation, SoftCappedGLU) else 1e-4) * value.abs() + 1e-6 * product[..., -1, :].abs()
    if case.source.kind != "integer":
        corners = (product + error * error.new_tensor(signs)[:, None] for signs in product_of((-1, 1), repeat=parts))
        slack += 1.1 * torch.stack([(formula(activation, x.flatten(-2)) - value).abs() for x in corners]).amax(0)

    largest, its_slack = (F.pad(x, (0, -inner % 128)).unflatten(-1, (-1, 128)).amax(-1) for x in (value.abs(), slack))
    assert_matches(scales, Expected((largest / 448).clamp(min=2.0**-126), its_slack / 448))
    assert_matches(data, Expected(*(x / scales.repeat_interleave(128, -1)[..., :inner] for x in (value, slack))))
    assert_guards_intact(data)
    assert_guards_intact(scales)


def run(device, form, sizes, inner, k, activation):
    """`b` is cut from whole blocks, so that its gate and up rows each start one."""
    parts = 1 + activation.gated
    case = FORMS[form](device, sizes, parts * align(inner, 128), k)
    b = bits(case.b).unflatten(-2, (parts, -1))[..., :inner, :].flatten(-3, -2).contiguous().view(FP8)
    d = outputs(case, "row_slice", inner=inner)
    check(case, launch(case, d, (b, case.scale_b), activation=activation), activation)


@every_form
@pytest.mark.parametrize(
    "activation",
    [PLAIN, SwiGLU(7, 1.702, 1), SwiGLU(2, limit_after=True), SoftCappedGLU(4, 25), GeGLU(), ReLU2()],
    ids=repr,
)
def test_each_activation_and_partial_blocks(device, form, activation):
    for sizes, inner in ([3, 0, 17], 32), ([30, 41], 288), ([150, 0, 70], 224), ([9, 1], 320):
        run(device, form, sizes, inner, 400, activation)


@every_form
@pytest.mark.parametrize(
    ("sizes", "inner", "k", "values"),
    [
        ([1], 128, 128, "gaussian"),
        ([3, 0, 17, 1], 384, 1024, "gaussian"),
        ([64, 65, 0, 63], 256, 400, "gaussian"),
        ([300, 129, 450], 256, 256, "gaussian"),
        ([5, 0, 9], 256, 384, "integer"),
        ([200, 77, 260], 384, 128, "integer"),
    ],
)
def test_every_element(device, form, sizes, inner, k, values):
    case = FORMS[form](device, sizes, 2 * inner, k, values=values)
    if values == "integer":  # Products stay exact, and come into the range where SiLU bends.
        case.scale_b /= 64
    check(case, launch(case, outputs(case)))


@every_form
def test_layouts_do_not_change_the_bits(device, form):
    case = FORMS[form](device, [70, 0, 21], 512, 256)
    expected = launch(case, outputs(case))
    for layout in SCALE_LAYOUTS:
        case.lay_out(scale_a=layout, scale_b=layout)
        for got, wanted in zip(launch(case, outputs(case, "row_slice", layout)), expected, strict=True):
            assert_same_bits(got, wanted, layout)
            assert_guards_intact(got)


@every_form
def test_zeros_get_the_least_scale(device, form):
    case = FORMS[form](device, [20], 256, 128)
    bits(case.b)[..., 128:, :] = 0
    check(case, launch(case, outputs(case)))


@every_form
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("block", [1, 3], ids=["gate", "up"])
def test_a_block_that_is_not_finite_becomes_nan_alone(device, form, poison, block):
    case = FORMS[form](device, [20], 512, 256)
    clean = launch(case, outputs(case))
    case.scale_b[..., block, 0] = poison
    for got, wanted in zip(launch(case, outputs(case)), clean, strict=True):
        first, second = got[..., :20, :].chunk(2, dim=-1)
        assert_same_bits(first, wanted[..., :20, :].chunk(2, dim=-1)[0])
        assert second.float().isnan().all()
        assert (bits(second) != -1).all()


@every_form
@pytest.mark.parametrize(
    ("spoil", "error", "name"),
    [
        (lambda data, scales: data, TypeError, "`d`"),
        (lambda data, scales: (data.bfloat16(), scales), InputError, "`d`"),
        (lambda data, scales: (data[..., :128], scales), InputError, "`d`"),
        (lambda data, scales: (data.mT.contiguous().mT, scales), InputError, "`d`"),
        (lambda data, scales: (data, scales[..., :1]), InputError, "scales of `d`"),
        (lambda data, scales: (data, scales.double()), InputError, "scales of `d`"),
    ],
)
def test_a_bad_output_is_named(form, spoil, error, name):
    case = FORMS[form]("cpu", [20], 512, 128)
    d = outputs(case)
    with pytest.raises(error, match=name):
        launch(case, spoil(*d))
    assert all((bits(tensor) == -1).all() for tensor in d)


@every_form
@pytest.mark.parametrize(("n", "message"), [(224, "`b` has 224 rows"), (384, "scales of `b` .* each start a block")])
def test_a_bad_weight_is_named(form, n, message):
    case = FORMS[form]("cpu", [20], n, 128)
    with pytest.raises(InputError, match=message):
        launch(case, outputs(case))


@pytest.mark.gpu
@every_form
def test_few_sms_walk_over_many_tiles(form):
    case = FORMS[form]("cuda", [300, 2, 0, 190], 1024, 640)
    with sm_budget(3):
        check(case, launch(case, outputs(case)))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["masked", "ragged"])
def test_a_graph_follows_new_group_sizes(form):
    case = FORMS[form]("cuda", [100, 30, 0], 512, 256)
    d = launch(case, outputs(case))
    graph = gpu.captured(lambda: launch(case, d))
    case.route([0, 65, 41])
    for tensor in d:
        bits(tensor).fill_(-1)
    graph.replay()
    check(case, d)
