"""DeepGEMM's own FP4 operands, through its `fp8_fp4` names."""

import warnings

import pytest
import torch

import deep_gemm
from deep_gemm import InputError, get_mn_major_tma_aligned_packed_ue8m0_tensor, transpose_packed_fp4
from deep_gemm.ops.gemm import raw_fp4
from tests.stub_driver import fake_hopper
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.mxfp4 import decoded, factors

pytestmark = [
    pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning"),
    pytest.mark.filterwarnings("ignore:deep_gemm repacks FP4"),
]

CASES = {
    "dense": lambda device: Dense(device, 9, 72, 640, values="integer"),
    "contiguous": lambda device: Contiguous(device, "row_ids", [70, 3], 72, 640, values="integer"),
    "masked": lambda device: Masked(device, [7, 3], 8, 72, 640, values="integer"),
}


def raw(case, block_k=32):
    """Sets the case's weights, and returns them as DeepGEMM's FP4 cast would."""
    codes, scales = case.in_mxfp4().checkpoint
    scales = scales[..., :: block_k // 32]
    case.b = decoded(codes, scales.repeat_interleave(block_k // 32, -1)).float()
    return codes.view(torch.int8), factors(scales).float()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("block_k", [32, 128])
@pytest.mark.parametrize("name", CASES)
def test_scales_of_every_kind(device, name, block_k, packed):
    case = CASES[name](device)
    codes, scales = raw(case, block_k)
    case.prepared = codes, get_mn_major_tma_aligned_packed_ue8m0_tensor(scales) if packed else scales
    case.run()
    case.run(recipe_a=(1, 128), recipe_b=(1, block_k))


def test_packed_scales_of_a(device):
    case = CASES["dense"](device)
    lhs = case.a, get_mn_major_tma_aligned_packed_ue8m0_tensor(case.scale_a)
    for b in (raw(case), case.prepared):
        case.reset()
        deep_gemm.fp8_fp4_gemm_nt(lhs, b, case.d, recipe_a=(1, 128), recipe_b=(1, 32))
        case.check()


@pytest.mark.parametrize("form", ["nn", "tn", "tt"])
def test_other_layouts(device, form):
    case = CASES["dense"](device)
    codes, scales = raw(case)
    lhs = case.lhs if form[0] == "n" else (case.a.T, case.scale_a.T)
    along_k, along_n = (codes.T, scales.T), (transpose_packed_fp4(codes), scales.T)
    for rhs in [(codes, scales)] if form[1] == "t" else [along_k, along_n]:
        case.reset()
        getattr(deep_gemm, f"fp8_fp4_gemm_{form}")(lhs, rhs, case.d)
        case.check()


def test_every_call_prepares_and_the_first_warns():
    case = CASES["dense"]("cpu")
    rhs = raw(case)
    raw_fp4._warn_once.cache_clear()
    with fake_hopper() as driver, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            deep_gemm.fp8_fp4_gemm_nt(case.lhs, rhs, case.d)
        assert [launch.name == "prepare_mxfp4" for launch in driver.launches] == [True, False] * 2
    assert sum("prepare_mxfp4" in str(warning.message) for warning in caught) == 1


def test_refusals():
    case = CASES["dense"]("cpu")
    codes, scales = raw(case)
    with pytest.raises(NotImplementedError, match="`a` blocks of 1x32"):
        deep_gemm.fp8_fp4_gemm_nt((case.a, torch.ones(9, 20)), (codes, scales), case.d, recipe=(1, 1, 32))
    for rhs, recipe, message in [
        ((codes[:, :256], scales), None, "K = 512"),
        ((codes, scales[:1]), None, "the scales of `b` have shape"),
        ((codes, scales), (1, 1, 128), "the scales of `b` have shape"),
        ((codes, scales), (1, 128, 128), "1x32 or 1x128"),
    ]:
        with pytest.raises(InputError, match=message):
            deep_gemm.fp8_fp4_gemm_nt(case.lhs, rhs, case.d, recipe=recipe)
