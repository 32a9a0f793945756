"""The GEMMs called as existing programs call them: their names, argument orders and layouts."""

import numpy as np
import pytest
import torch

import deep_gemm
from tests.support.cases import Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_same_bits
from tests.support.tensors import bits


@pytest.mark.parametrize("m", [1, 6, 33, 130])
@pytest.mark.parametrize("scale_a", ["column_aligned", "column_major"])
def test_vllm_dense(device, scale_a, m):
    Dense(device, m, 256, 512).lay_out(scale_a=scale_a).run(disable_ue8m0_cast=True)


@pytest.mark.parametrize("scale_a", ["row_major", "column_major"])
def test_vllm_prefix_sums_with_dirty_gaps(device, scale_a):
    case = Contiguous(device, "prefix_sums", [5, 0, 140, 128], 256, 512, m=768).lay_out(scale_a=scale_a)
    case.run(expected_m_for_psum_layout=64, disable_ue8m0_cast=True)


def test_vllm_masked(device):
    case = Masked(device, [5, 0, 30], 30, 256, 512).lay_out(scale_a="column_major")
    assert case.scale_a.stride() == (30 * 4, 1, 30)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(case.lhs, case.rhs, case.d, case.routing, 30, disable_ue8m0_cast=True)
    case.check()


def test_vllm_warm_up_with_unsorted_row_ids(device):
    Contiguous(device, "row_ids", [128] * 6, 256, 512, order=[3, 0, 3, 1, 1, 2]).run()


@pytest.mark.parametrize("scale_a", ["column_aligned", "row_major"])
def test_sglang_with_k_a_multiple_of_only_16(device, scale_a):
    Dense(device, 37, 256, 1072).lay_out(scale_a=scale_a).run()
    Contiguous(device, "row_ids", [37, 130], 256, 1072).lay_out(scale_a=scale_a).run()


def test_transformers_dense_in_fp16(device):
    case = Dense(device, 37, 256, 512, dtype=torch.float16)
    deep_gemm.fp8_fp4_gemm_nt(case.lhs, case.rhs, case.d)
    case.check()


def test_transformers_experts_with_an_odd_total(device):
    case = Contiguous(device, "row_ids", [37, 0, 130], 256, 512, m=37 + 130 + 3 * 127 + 1)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(case.lhs, case.rhs, case.d, case.routing, use_psum_layout=False)
    case.check()


def test_torchao_forward_with_trailing_padding(device):
    case = Contiguous(device, "row_ids", [128, 256], 256, 512, m=768).lay_out(scale_a="column_major")
    case.run(recipe_a=(1, 128), recipe_b=(128, 128))


def test_torchao_weight_gradient_with_a_zero_c_and_sliced_scales(device):
    case = KGrouped(device, "nt", [128, 256], 256, 128, c="separate")
    case.lay_out(scale_a="column_odd_slice", scale_b="row_slice").addend.zero_()
    case.run(recipe=(1, 1, 128))
    assert not case.addend.any()


def test_lightllm_with_lists_as_pairs(device):
    dense, ids = Dense(device, 37, 256, 512), Contiguous(device, "row_ids", [37, 130], 256, 512)
    masked = Masked(device, [5, 0, 30], 32, 256, 512)
    deep_gemm.fp8_gemm_nt([*dense.lhs], [*dense.rhs], dense.d)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous([*ids.lhs], [*ids.rhs], ids.d, ids.routing)
    deep_gemm.m_grouped_fp8_gemm_nt_masked([*masked.lhs], [*masked.rhs], masked.d, masked.routing, 12)
    for case in (dense, ids, masked):
        case.check()


def test_lmdeploy_with_padded_rows_and_c_by_position(device):
    case = Dense(device, 128, 256, 512).lay_out(scale_a="column_aligned")
    expected = case.run()
    case.reset()
    bits(case.a)[37:] = bits(case.scale_a)[37:] = -1
    deep_gemm.fp8_gemm_nt(case.lhs, case.rhs, case.d, None)
    assert_same_bits(case.d[:37], expected[:37])


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
def test_fp8_fp4_names_are_the_same_functions(form):
    assert getattr(deep_gemm, f"fp8_fp4_gemm_{form}") is getattr(deep_gemm, f"fp8_gemm_{form}")


@pytest.mark.parametrize("form", ["nt_contiguous", "nn_contiguous", "nt_masked"])
def test_grouped_fp8_fp4_names_are_the_same_functions(form):
    assert getattr(deep_gemm, f"m_grouped_fp8_fp4_gemm_{form}") is getattr(deep_gemm, f"m_grouped_fp8_gemm_{form}")


def test_options_by_position(device):
    options = None, None, None, "nk", False
    dense, ids = Dense(device, 37, 256, 256), Contiguous(device, "row_ids", [37, 130], 256, 256)
    masked = Masked(device, [5, 0, 30], 32, 256, 256)
    deep_gemm.fp8_gemm_nt(dense.lhs, dense.rhs, dense.d, None, *options)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(ids.lhs, ids.rhs, ids.d, ids.routing, *options)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(masked.lhs, masked.rhs, masked.d, masked.routing, 12, *options)
    for case in (dense, ids, masked):
        case.check()


def test_compiled_dims_is_only_a_hint(device):
    case = Dense(device, 200, 256, 512)
    expected = case.run()
    for dims in ("", "n", "mn", "mnk"):
        assert_same_bits(case.output(compiled_dims=dims), expected, f"with compiled_dims={dims!r}")


def test_keywords_of_the_contiguous_call(device):
    case = Contiguous(device, "row_ids", [37, 130], 256, 256)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a=case.lhs, b=case.rhs, d=case.d, grouped_layout=case.routing)
    case.check()


@pytest.mark.parametrize("host", ["ks_cpu", "ks"])
@pytest.mark.parametrize("form", ["nt", "tn"])
def test_keywords_of_the_k_grouped_calls(device, form, host):
    case = KGrouped(device, form, [128, 256], 128, 128, c="separate")
    gemm = getattr(deep_gemm, f"k_grouped_fp8_gemm_{form}_contiguous")
    gemm(a=case.lhs, b=case.rhs, d=case.d, c=case.c, grouped_layout=case.routing, **{host: case.sizes})
    case.check()


def test_numpy_scalars_pass_for_numbers(device):
    dense, masked = Dense(device, 37, 256, 256, alpha=0.5), Masked(device, [5, 0, 30], 32, 256, 256)
    dense.run(alpha=np.float32(0.5), recipe=tuple(np.array([1, 128, 128])))
    deep_gemm.m_grouped_fp8_gemm_nt_masked(masked.lhs, masked.rhs, masked.d, masked.routing, np.int64(12))
    masked.check()
    assert deep_gemm.per_token_cast_to_fp8(dense.d, np.False_, np.int32(64))[1].shape == (37, 4)
