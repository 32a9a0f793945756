"""The dense GEMM gives the right numbers: at every size, in every dtype, with every epilogue."""

import pytest
import torch

import deep_gemm
from tests.support.cases import Dense
from tests.support.checks import assert_matches, assert_same_bits, product
from tests.support.tensors import FP8, bits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FEW_AND_MANY_ROWS = [5, 200]  # These go to different kernels.


def test_quantise_multiply_compare(device):
    """The whole path as a user writes it, against the unquantised product."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randn(rows, 1024, device=device, generator=generator).bfloat16() for rows in (96, 384))
    a = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
    b = deep_gemm.per_block_cast_to_fp8(weight, use_ue8m0=False)
    d = torch.empty(96, 384, dtype=torch.bfloat16, device=device)

    deep_gemm.fp8_gemm_nt(a, b, d)

    assert_matches(d, product(*a, *b))
    exact = x.double() @ weight.double().T
    assert ((d - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.05


@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize("m", [1, 2, 7, 8, 9, 16, 17, 32, 33, 63, 64, 65, 127, 128, 129, 192, 193, 257, 513, 1025])
def test_any_m(device, m, values):
    Dense(device, m, 392, 640, values=values).lay_out(scale_a="column_aligned").run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("n", [1, 3, 8, 24, 100, 120, 128, 136, 257, 576, 2112])
def test_any_n(device, m, n):
    Dense(device, m, n, 256, values="integer").run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("k", [1, 15, 16, 32, 100, 112, 128, 129, 144, 384, 576, 1024, 1168, 2049, 7168])
def test_any_k(device, m, k):
    """The operands are surrounded by NaN, which a read past the end of K would bring in."""
    Dense(device, m, 136, k, values="integer").lay_out(a="row_slice", b="row_slice", scale_a="row_slice").run()


@pytest.mark.parametrize("k", [16, 576])
def test_narrowest_weight(device, k):
    Dense(device, 33, 8, k).run()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 128, 512, pytest.param(4096, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 2048)])
def test_model_layers(m, n, k):
    Dense("cuda", m, n, k).lay_out(scale_a="column_aligned").run()


def test_rising_m_on_one_weight(device):
    """Prefill brings a new M at every step, and one plan serves a whole range of them."""
    case = Dense(device, 300, 136, 256, values="integer")
    a, scale_a, expected = case.a, case.scale_a, case.run()
    for m in range(1, 300):
        case.reset()
        deep_gemm.fp8_gemm_nt((a[:m], scale_a[:m]), case.rhs, case.d[:m])
        assert_same_bits(case.d[:m], expected[:m], f"at M={m}")
        assert bits(case.d[m:]).eq(-1).all(), f"rows past M={m} were written"


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (4, 0, 128), (0, 0, 0)])
def test_empty_output_does_nothing(device, m, n, k):
    Dense(device, m, n, k).run()


@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("bias", [None, torch.float32])
def test_zero_k_leaves_only_the_epilogue(device, c, bias):
    Dense(device, 70, 136, 0, c=c, bias=bias, alpha=2.0, values="integer").run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_output_dtype_and_c(device, dtype, c, values, m):
    """With integers, this fails if the product is rounded before `c` is added."""
    Dense(device, m, 264, 512, dtype=dtype, c=c, values=values).run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("c", [None, "in_place"])
def test_alpha_scales_only_the_product_and_may_change_between_calls(device, c, m):
    case = Dense(device, m, 136, 384, c=c, bias=torch.float32, values="integer")
    for case.alpha in (None, 0.5, -2.0, 0.0, 3, 1.0):
        case.run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("bias", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bias(device, dtype, bias, m):
    Dense(device, m, 264, 256, dtype=dtype, bias=bias, values="integer").run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("n", [100, 257])
def test_whole_epilogue_at_an_odd_width(device, m, n):
    Dense(device, m, n, 2048, c="separate", alpha=0.3, bias=torch.bfloat16).lay_out(bias="row_odd_base").run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
@pytest.mark.parametrize("k", [128, 7168])
def test_error_on_gaussian_data(device, m, k):
    case = Dense(device, m, 256, k, dtype=torch.float32)
    d, exact = case.run(), case.expected().value
    assert ((d - exact).norm(dim=1) / exact.norm(dim=1)).max() < 4e-4


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
def test_bias_on_same_sign_data_does_not_grow_with_k(device, m):
    """Tensor cores truncate. Summing all of K inside them would lose over 10% here."""
    case = Dense(device, m, 128, 16384, dtype=torch.float32, values="positive")
    assert (case.run() / case.expected().value - 1).abs().max() < 1.5e-3


def test_every_e4m3_value(device):
    """Times the identity, each code comes back as it is, subnormals included."""
    codes = torch.arange(256, device=device).view(2, 128)
    case = Dense(device, 2, 128, 128, dtype=torch.float32, values="integer")
    case.a = codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8).view(FP8)
    case.b = torch.eye(128, device=device).to(FP8)
    case.run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
def test_extreme_and_zero_scales(device, m):
    """A zero scale is legal, and neighbouring blocks may differ by any factor."""
    case = Dense(device, m, 256, 512, dtype=torch.float32)
    case.scale_a[:, 1] = 0
    case.scale_a[0] *= 1e-20
    case.scale_a[1] *= 1e20
    case.scale_a[2, 2] *= 1e-12
    case.scale_b[1, 3] = 0
    case.scale_b[0, 0] *= -1
    case.run()


@pytest.mark.parametrize("m", FEW_AND_MANY_ROWS)
def test_nan_reaches_its_own_row_and_column_only(device, m):
    case = Dense(device, m, 136, 384)
    clean = case.run()
    bits(case.a)[1, 300] = bits(case.b)[130, 5] = 0x7F
    case.scale_a[3, 0] = torch.nan
    tainted = torch.zeros_like(clean, dtype=torch.bool)
    tainted[1] = tainted[3] = tainted[:, 130] = True

    d = case.output()

    assert d[tainted].isnan().all()
    assert_same_bits(torch.where(tainted, clean, d), clean)
