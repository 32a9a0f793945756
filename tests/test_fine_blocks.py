"""The dense FP8 GEMM under the recipe (1, 32, 32)."""

import pytest
import torch

import deep_gemm
from deep_gemm.testing import calc_diff
from tests.support.cases import Dense
from tests.support.tensors import blank
from tests.test_gemm_errors import assert_mentions, refusal

FINE = {"block_n": 32, "block_k": 32}


@pytest.mark.parametrize("shape", [(1, 8, 32), (20, 264, 416), (130, 100, 200), (300, 384, 1056)], ids=str)
@pytest.mark.parametrize(("scale_a", "scale_b"), [("column_aligned", "row_major"), ("row_major", "column_major")])
def test_shapes_and_scale_layouts(device, scale_a, scale_b, shape):
    Dense(device, *shape, values="integer", **FINE).lay_out(scale_a=scale_a, scale_b=scale_b).run()


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
def test_forms_and_epilogue(device, form):
    Dense(device, 70, 136, 160, form=form, dtype=torch.float32, c="in_place", alpha=0.5, **FINE).run()


def test_a_recipe_for_each_operand(device):
    Dense(device, 70, 136, 160, **FINE).run(recipe=None, recipe_a=(1, 32), recipe_b=(32, 32))


def test_casts_and_gemm_are_within_deepgemms_bound(device):
    generator = torch.Generator(device).manual_seed(0)
    x, w = (torch.randn(rows, 1024, device=device, generator=generator).bfloat16() for rows in (130, 264))
    lhs, rhs = deep_gemm.per_token_cast_to_fp8(x, False, 32), deep_gemm.per_block_cast_to_fp8(w, False, 32)
    d = blank((130, 264), torch.bfloat16, device)
    deep_gemm.fp8_gemm_nt(lhs, rhs, d, recipe=(1, 32, 32))
    assert calc_diff(d, x.float() @ w.float().T) < 1e-3


def test_coarse_scales_are_refused(device):
    message = refusal(Dense(device, 40, 264, 512), recipe=(1, 32, 32))
    assert_mentions(message, "scales of `a`", "(40, 4)", "(40, 16)")
