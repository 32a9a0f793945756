"""`deep_gemm.utils`: the casts that are plain PyTorch, and the layout helpers."""

import pytest
import torch

from deep_gemm import utils
from deep_gemm.errors import InputError
from deep_gemm.testing import assert_bitwise_equal

FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def noise(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def test_the_package_exports_both_modules_whole():
    for module in (utils.math, utils.layout):
        for name in module.__all__:
            assert name in utils.__all__
            assert getattr(utils, name) is getattr(module, name)


def test_rounding_works_on_integers_and_tensors():
    assert [utils.ceil_div(x, 4) for x in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert utils.align(torch.tensor([0, 1, 4, 5]), 4).tolist() == [0, 4, 4, 8]
    assert [utils.get_tma_aligned_size(17, size) for size in (1, 2, 4, 16)] == [32, 24, 20, 17]


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_custom_dimensions_agree_with_the_per_token_kernel(device, use_ue8m0):
    x = noise(5, 3, 128, device=device).bfloat16()
    data, scales = utils.per_custom_dims_cast_to_fp8(x, (0, -2), use_ue8m0)
    expected_data, expected_scales = utils.per_token_cast_to_fp8(x.flatten(1), use_ue8m0)
    assert_bitwise_equal(data.flatten(1), expected_data)
    assert_bitwise_equal(scales, expected_scales)


def test_custom_dimensions_may_be_none_or_all():
    x = torch.tensor([[1.0, -448.0], [224.0, 896.0]])
    assert utils.per_custom_dims_cast_to_fp8(x, (), False)[1].tolist() == 2.0
    assert torch.equal(utils.per_custom_dims_cast_to_fp8(x, (0, 1), False)[1], x.abs() / 448)


def test_fp4_codes_and_nibble_order(device):
    x = torch.tensor([FP4_VALUES + [-value for value in FP4_VALUES]], device=device)
    packed, scales = utils.per_token_cast_to_fp4(x, False)
    assert packed.dtype == torch.int8
    assert bytes(packed.view(torch.uint8)[0].tolist()).hex() == "1032547690badcfe"  # -0 has become 0.
    assert scales.tolist() == [[1.0]]
    assert torch.equal(utils.cast_back_from_fp4(packed, scales), x)


def test_fp4_ties_go_toward_zero():
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]])
    for sign in (1, -1):
        assert utils.cast_back_from_fp4(*utils.per_token_cast_to_fp4(sign * ties, False)).tolist() == [
            [sign * value for value in FP4_VALUES]
        ]


@pytest.mark.parametrize(("use_ue8m0", "packed"), [(False, False), (True, False), (True, True)])
def test_fp4_picks_the_nearest_value_in_partial_blocks_too(device, use_ue8m0, packed):
    x = noise(170, 7, device=device).T
    data, scales = utils.per_token_cast_to_fp4(x, use_ue8m0, 32, packed)
    assert (data.shape, scales.shape) == ((7, 85), (7, 2 if packed else 6))
    steps = (utils.unpack_ue8m0_from_int(scales) if packed else scales).repeat_interleave(32, dim=1)[:, :170]
    candidates = steps[..., None] * torch.tensor(FP4_VALUES, device=device)
    least_error = (x.abs()[..., None] - candidates).abs().amin(dim=-1)
    torch.testing.assert_close((utils.cast_back_from_fp4(data, scales, 32, packed) - x).abs(), least_error)


def test_fp4_transposes():
    data, _ = utils.per_token_cast_to_fp4(noise(6, 10), False)
    transposed = utils.transpose_packed_fp4(data)
    assert transposed.is_contiguous()
    assert torch.equal(
        utils.cast_back_from_fp4(transposed, torch.ones(10, 1)), utils.cast_back_from_fp4(data, torch.ones(6, 1)).T
    )


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_casts_back_within_its_precision(packed):
    x = noise(9, 200)
    restored = utils.cast_back_from_fp8(*utils.per_token_cast_to_fp8(x, packed, 64, packed), 64, packed)
    torch.testing.assert_close(restored, x, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: utils.per_custom_dims_cast_to_fp8(noise(2, 2), (2,), False), "`dims`"),
        (lambda: utils.per_token_cast_to_fp4(noise(2, 3), False), "even number of columns"),
        (lambda: utils.per_token_cast_to_fp4(noise(2, 4), False, 0), "`gran_k`"),
        (lambda: utils.per_token_cast_to_fp4(noise(2, 4), False, 32, True), "use_ue8m0=True"),
        (lambda: utils.cast_back_from_fp4(noise(2, 4), noise(2, 1)), "int8 matrix"),
        (lambda: utils.cast_back_from_fp8(noise(2, 200), noise(2, 1)), r"needs \(2, 2\)"),
        (lambda: utils.cast_back_from_fp8(noise(2, 8), noise(2, 1).int()), "use_packed_ue8m0"),
        (lambda: utils.transpose_packed_fp4(noise(3, 4).char()), "3 rows"),
    ],
)
def test_casts_refuse_bad_input(call, message):
    with pytest.raises(AssertionError, match=message):
        call()


@pytest.mark.parametrize(
    ("shape", "strides"), [((7, 3), (1, 8)), ((8, 3), (1, 8)), ((1, 1), (1, 4)), ((2, 5, 3), (24, 1, 8))]
)
def test_scales_become_column_major_once(device, shape, strides):
    scales = noise(*shape, device=device)
    aligned = utils.get_mn_major_tma_aligned_tensor(scales)
    assert aligned.stride() == strides
    assert torch.equal(aligned, scales)
    assert utils.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert utils.get_mn_major_tma_aligned_tensor(sf=aligned) is aligned


def test_only_per_row_scales_are_transformed():
    transform, rows, blocks = utils.transform_sf_into_required_layout, noise(130, 3), noise(4, 2, 3)
    assert transform(rows, 130, 300, (1, 128, 128), is_sfa=True).stride() == (1, 132)
    assert transform(rows, 130, 300, (1, 1, 128), is_sfa=False).stride() == (1, 132)
    assert transform(rows, 130, 300, (1, 128)).stride() == (1, 132)
    assert transform(blocks, 130, 300, (1, 128, 128), 4, False) is blocks
    assert transform(blocks, 130, 300, (128, 128), 4) is blocks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: utils.get_tma_aligned_size(4, 3), "`element_size` is 3"),
        (lambda: utils.get_mn_major_tma_aligned_tensor(noise(4)), "2 or 3 dimensions"),
        (lambda: utils.get_mn_major_tma_aligned_tensor(noise(4, 4).double()), "torch.float64"),
        (lambda: utils.transform_sf_into_required_layout(noise(4, 1), 4, 128, (1, 128, 128)), "`is_sfa` is None"),
        (lambda: utils.transform_sf_into_required_layout(noise(4, 1), 4, 128, (1, 128), is_sfa=True), "`recipe`"),
        (lambda: utils.transform_sf_into_required_layout(noise(4, 1), 4, 256, (1, 128)), r"needs \(4, 2\)"),
    ],
)
def test_layout_helpers_refuse_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_old_alignment_getters_follow_the_setting():
    utils.set_mk_alignment_for_contiguous_layout(64)
    try:
        assert utils.get_m_alignment_for_contiguous_layout() == utils.get_k_alignment_for_contiguous_layout() == 64
    finally:
        utils.set_mk_alignment_for_contiguous_layout(128)
