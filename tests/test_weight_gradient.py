"""The dense GEMM with the recipe (1, 1, 128), in which `b` too has a scale for each row."""

import pytest
import torch

from tests.support.cases import Dense
from tests.support.checks import assert_same_bits
from tests.support.tensors import bits


def weight_gradient(device, m, n, k, dtype=torch.float32, c="in_place", **options):
    return Dense(device, m, n, k, block_n=1, dtype=dtype, c=c, **options)


@pytest.mark.parametrize("values", ["gaussian", "integer"])
@pytest.mark.parametrize(
    "shape",
    [(1, 8, 16), (7, 264, 4096), (64, 64, 128), (192, 128, 512), (193, 129, 130), (385, 101, 1000), (600, 520, 1152)],
    ids=str,
)
def test_shapes(device, shape, values):
    weight_gradient(device, *shape, values=values).lay_out(scale_a="column_aligned", scale_b="column_aligned").run()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(2112, 7168, 4096), (7168, 2048, 4096)], ids=str)
def test_model_layers(shape):
    weight_gradient("cuda", *shape).lay_out(scale_a="column_aligned", scale_b="column_aligned").run()


@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_output_dtype_and_c(device, dtype, c):
    weight_gradient(device, 200, 264, 384, dtype, c, values="integer").run()


def test_alpha_and_bias(device):
    weight_gradient(device, 200, 264, 384, alpha=-0.5, bias=torch.bfloat16, values="integer").run()


def test_tokens_as_the_leading_dimension(device):
    """Backward holds `grad_output` [tokens, M] and `input` [tokens, N], and neither is K-major."""
    case = weight_gradient(device, 200, 264, 333, form="tn", values="integer")
    case.lay_out(a="column_major", scale_a="column_major", b="column_major", scale_b="column_major").run()


def test_no_tokens_leaves_the_gradient_as_it_is(device):
    case = weight_gradient(device, 200, 264, 0)
    assert_same_bits(case.run(), case.addend)


def test_accumulates_over_calls(device):
    case = weight_gradient(device, 200, 264, 256, values="integer")
    case.reset()
    for _ in range(4):
        case.launch()
    case.alpha = 4
    case.check()


def test_all_zero_channel_with_a_tiny_scale(device):
    case = weight_gradient(device, 200, 264, 512, c=None)
    bits(case.a)[5] = bits(case.b)[131] = 0
    case.scale_a[5] = case.scale_b[131] = 2.0**-126
    d = case.run()
    assert not d[5].any()
    assert not d[:, 131].any()


@pytest.mark.parametrize("block_n", [1, 128])
def test_recipe_or_a_recipe_for_each_operand(device, block_n):
    case = Dense(device, 70, 264, 384, block_n=block_n)
    expected = case.run(recipe=(1, block_n, 128))
    assert_same_bits(case.output(recipe=[1, block_n, 128]), expected)
    assert_same_bits(case.output(recipe=None, recipe_a=(1, 128), recipe_b=(block_n, 128)), expected)
