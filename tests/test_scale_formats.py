"""Scales as checkpoints hold them: in BF16, FP16 or E8M0, and repeated for each row of a weight."""

import pytest
import torch

import deep_gemm
from deep_gemm.reference import dense as dense_reference
from deep_gemm.reference import k_grouped as k_grouped_reference
from deep_gemm.reference import m_grouped as m_grouped_reference
from tests.stub_driver import fake_hopper
from tests.support import gpu
from tests.support.cases import Case, Contiguous, Dense, KGrouped, Masked, PerHead, SkipHeadMid
from tests.support.checks import assert_same_bits
from tests.support.experts import Layer, SwiGlu
from tests.support.tensors import SCALE_LAYOUTS, bits, laid_out

E8M0 = getattr(torch, "float8_e8m0fnu", None)  # From torch 2.7 on.
needs_e8m0 = pytest.mark.skipif(E8M0 is None, reason="this torch has no float8_e8m0fnu")
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, pytest.param(E8M0, marks=needs_e8m0)], ids=["bf16", "fp16", "e8m0"]
)

SIZES = [150, 0, 21]
GEMMS = {
    "few_rows": lambda device: Dense(device, 7, 264, 2048),
    "some_rows": lambda device: Dense(device, 100, 264, 2048),
    "many_rows": lambda device: Dense(device, 601, 520, 400),
    "few_rows_row_scales": lambda device: Dense(device, 7, 264, 640, block_n=1),
    "row_scales": lambda device: Dense(device, 201, 264, 640, block_n=1, dtype=torch.float32, c="in_place"),
    "few_rows_fine_blocks": lambda device: Dense(device, 7, 264, 288, block_n=32, block_k=32),
    "fine_blocks": lambda device: Dense(device, 201, 264, 288, block_n=32, block_k=32),
    "transposed": lambda device: Dense(device, 72, 264, 384, form="tn"),
    "row_ids": lambda device: Contiguous(device, "row_ids", SIZES, 264, 384),
    "prefix_sums": lambda device: Contiguous(device, "prefix_sums", SIZES, 264, 384),
    "ragged": lambda device: Contiguous(device, "ragged", SIZES, 264, 384),
    "masked": lambda device: Masked(device, SIZES, 191, 264, 384),
    "k_grouped_nt": lambda device: KGrouped(device, "nt", [256, 0, 144], 201, 136),
    "k_grouped_tn": lambda device: KGrouped(device, "tn", [256, 0, 128], 201, 136, block_k=32),
    "k_prefix_sums": lambda device: KGrouped(device, "prefix_sums", [200, 0, 77], 201, 136),
    "per_head": lambda device: PerHead(device, "bhr,hdr->bhd", 71, 3, 256, 384, operands="fp8"),
    "per_head_transposed": lambda device: PerHead(device, "bhd,hdr->bhr", 5, 3, 256, 384, operands="fp8"),
    "skip_head_mid": lambda device: SkipHeadMid(device, 70, 2, (128, 64, 128), 384),
}
FAMILIES = GEMMS | {
    "swiglu": lambda device: SwiGlu(device, "dense", SIZES, 256, 384),
    "swiglu_ragged": lambda device: SwiGlu(device, "ragged", SIZES, 256, 384),
    "swiglu_masked": lambda device: SwiGlu(device, "masked", SIZES, 256, 384),
    "moe": lambda device: Layer(device, 70, inner=256),
}


def narrowed(scales, dtype):
    if dtype is not E8M0:
        return scales.to(dtype)
    # Rounding would leave two or three different values. The fraction's bits spread them again, and a NaN stays one.
    exponents = (bits(scales) >> 23) + (bits(scales) & 3)
    return exponents.masked_fill(scales.isnan(), 255).to(torch.uint8).view(E8M0)


def widened(scales):
    if scales.dtype is not E8M0:
        return scales.float()
    values = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], device=scales.device)
    return values[scales.view(torch.uint8).long()]


def scales_of(case):
    names = ("scale_gate_up", "scale_down") if isinstance(case, Layer) else ("scale_a", "scale_b")
    return {name: getattr(getattr(case, "gemm", case), name) for name in names}


def use(case, scales):
    vars(getattr(case, "gemm", case)).update(scales)


def outputs(case, scales):
    use(case, scales)
    result = case.launch() if isinstance(case, Layer) else case.output()
    return result if isinstance(result, tuple) else (result,)


def narrow_and_wide(case, dtype):
    narrow = {name: narrowed(scales, dtype) for name, scales in scales_of(case).items()}
    return narrow, {name: widened(scales) for name, scales in narrow.items()}


def assert_same_outputs(got, expected, label=""):
    for x, y in zip(got, expected, strict=True):
        assert_same_bits(x, y, label)


@every_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_scales_give_the_bits_of_wide_ones(device, family, dtype):
    case = FAMILIES[family](device)
    narrow, wide = narrow_and_wide(case, dtype)
    expected = outputs(case, wide)
    if isinstance(case, Case):
        case.check()
    for name, scales in narrow.items():
        assert_same_outputs(outputs(case, wide | {name: scales}), expected, f"with {name} alone narrow")
    for layout in SCALE_LAYOUTS:
        placed = {name: laid_out(bits(scales), layout).view(dtype) for name, scales in narrow.items()}
        assert_same_outputs(outputs(case, placed), expected, f"with both {layout}")


@needs_e8m0
@pytest.mark.parametrize("family", FAMILIES)
def test_each_operand_has_its_own_dtype(device, family):
    case = FAMILIES[family](device)
    dtypes = E8M0, torch.bfloat16
    narrow = {name: narrowed(x, dtype) for (name, x), dtype in zip(scales_of(case).items(), dtypes, strict=True)}
    assert_same_outputs(outputs(case, narrow), outputs(case, {name: widened(x) for name, x in narrow.items()}))


@pytest.mark.parametrize(
    ("dtype", "least", "nan"),
    [(torch.bfloat16, 0x0040, 0x7FC0), (torch.float16, 0x0001, 0x7E00), pytest.param(E8M0, 0, -1, marks=needs_e8m0)],
    ids=["bf16", "fp16", "e8m0"],
)
@pytest.mark.parametrize(("name", "other"), [("scale_a", "scale_b"), ("scale_b", "scale_a")])
@pytest.mark.parametrize("family", ["few_rows", "many_rows", "row_scales", "ragged"])
def test_denormal_and_nan_scales(device, family, name, other, dtype, least, nan):
    """E8M0's byte 0 is 2^-127 and not zero, and its byte 255 is NaN and not infinity."""
    case = FAMILIES[family](device)
    case.in_place, case.addend = False, None
    scales = narrowed(getattr(case, name), dtype)
    bits(scales).fill_(least)[..., 0, 1] = nan
    getattr(case, other).mul_(2.0**100)
    (got,), (expected,) = outputs(case, {name: scales}), outputs(case, {name: widened(scales)})
    assert expected.isnan().any()
    assert expected.nan_to_num(0).any()
    assert torch.equal(got.isnan(), expected.isnan())
    assert_same_bits(got.nan_to_num(0), expected.nan_to_num(0))


@every_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_get_narrow_scales_as_they_are(family, dtype):
    case, names = FAMILIES[family]("cpu"), []
    with fake_hopper() as driver:
        for scales in narrow_and_wide(case, dtype):
            driver.clear()
            outputs(case, scales)
            values = [getattr(x, "address", x) for launch in driver.launches for x in launch.values.values()]
            assert all(x.data_ptr() in values for x in scales.values())
            names.append([launch.name for launch in driver.launches])
    assert len(names[0]) == len(names[1]), names


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_scales_cost_no_launch_or_allocation(family, dtype):
    case, costs = FAMILIES[family]("cuda"), []
    for scales in narrow_and_wide(case, dtype):
        outputs(case, scales)
        costs.append((gpu.allocations(case.launch), len(gpu.launches(case.launch))))
    assert costs[0] == costs[1]


@pytest.mark.parametrize("form", ["nt", "nn"])
@pytest.mark.parametrize("m", [7, 200])
def test_dense_row_scales_need_no_recipe(device, m, form):
    case = Dense(device, m, 264, 384, form=form, block_n=1)
    assert_same_bits(case.run(recipe=None), case.output(recipe=(1, 1, 128)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["row_ids", "prefix_sums", "ragged", "masked"])
def test_grouped_row_scales_need_no_recipe(device, family, dtype):
    case = FAMILIES[family](device).with_row_scales()
    case.scale_b = case.scale_b.to(dtype)
    case.run()


@pytest.mark.parametrize("family", ["few_rows", "many_rows", "row_ids", "masked"])
def test_block_scales_repeated_for_each_row(device, family):
    case = FAMILIES[family](device)
    expected, n = case.expected(), case.b.shape[-2]
    case.scale_b, case.expected = case.scale_b.repeat_interleave(128, dim=-2)[..., :n, :], lambda: expected
    case.run()


def test_a_stated_recipe_is_not_overruled_by_the_shape(device):
    case = Dense(device, 7, 264, 384, block_n=1)
    with pytest.raises(deep_gemm.InputError, match="scales of `b`"):
        case.launch(recipe=(1, 128, 128))


def run_reference(case):
    if isinstance(case, Layer):
        return case.launch()
    case.reset()
    tensors = case.a, case.scale_a, case.b, case.scale_b, case.d
    if isinstance(case, Dense):
        dense_reference.gemm(*tensors)
    elif isinstance(case, Masked):
        m_grouped_reference.masked(*tensors, case.routing)
    elif isinstance(case, Contiguous) and case.form == "row_ids":
        m_grouped_reference.row_ids(*tensors, case.routing)
    elif isinstance(case, Contiguous):
        m_grouped_reference.prefix_sums(*tensors, case.routing, case.alignment, True)
    elif case.form == "nt":
        k_grouped_reference.nt(*tensors, case.c, case.routing)
    else:
        k_grouped_reference.tn(*tensors, case.c, case.routing, case.block_k, case.alignment, False)
    return case.d.clone()


@every_dtype
@pytest.mark.parametrize(
    "family", ["few_rows", "row_ids", "prefix_sums", "masked", "k_grouped_nt", "k_grouped_tn", "moe"]
)
def test_the_reference_widens_scales(family, dtype):
    case, results = FAMILIES[family]("cpu"), []
    for scales in narrow_and_wide(case, dtype):
        use(case, scales)
        results.append(run_reference(case))
    assert_same_bits(*results)


@pytest.mark.parametrize("family", ["row_ids", "prefix_sums", "masked"])
def test_the_reference_finds_row_scales_by_their_shape(family):
    case = FAMILIES[family]("cpu").with_row_scales()
    run_reference(case)
    case.check()
