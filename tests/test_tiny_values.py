"""Scales follow the data down to where FP32 runs out, so that tiny values are as accurate as any others."""

import pytest
import torch
import torch.nn.functional as F

import deep_gemm
from deep_gemm.nn import Fp8Linear
from deep_gemm.reference.quantize import cast_to_fp8
from tests.support.checks import assert_same_bits, dequantized
from tests.support.experts import Layer, SwiGlu
from tests.support.tensors import bits

MIN_SCALE = 2.0**-126


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def every_cast(x, use_ue8m0):
    """The result of each FP8 cast, with the matrix that it stands for and its block."""
    yield deep_gemm.per_token_cast_to_fp8(x, use_ue8m0), x, (1, 128)
    yield deep_gemm.per_token_cast_to_fp8(x, use_ue8m0, 32), x, (1, 32)
    yield deep_gemm.per_channel_cast_to_fp8(x, use_ue8m0), x, (128, 1)
    yield deep_gemm.per_block_cast_to_fp8(x, use_ue8m0), x, (128, 128)
    yield from zip(deep_gemm.per_token_cast_to_fp8_and_transpose(x, use_ue8m0), (x, x.T), [(1, 128)] * 2, strict=True)
    yield from zip(deep_gemm.per_block_cast_to_fp8_and_transpose(x, use_ue8m0), (x, x.T), [(128, 128)] * 2, strict=True)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 3e-6),  # Denormal in FP16.
        *[(dtype, size) for dtype in (torch.bfloat16, torch.float32) for size in (1e-9, 1e-20, 2e-36, 3e-39)],
    ],
    ids=str,
)
def test_casts_keep_tiny_and_denormal_values(device, dtype, size, use_ue8m0):
    """Near 2e-36 some blocks have the least scale and some do not. At 3e-39 the values are denormal in FP32."""
    x = (gaussian(256, 256).double() * size).to(dtype).to(device)
    for (data, scales), source, block in every_cast(x, use_ue8m0):
        for got, wanted in zip((data, scales), cast_to_fp8(source.cpu(), *block, use_ue8m0), strict=True):
            assert_same_bits(got.cpu(), wanted, f"with blocks of {block}")
        assert error(dequantized(data, scales, *block), source.double()) < 0.03


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_zeros_give_zeros_with_the_least_scale(device, dtype, use_ue8m0):
    x = torch.zeros(128, 256, dtype=dtype, device=device)
    results = [result for result, _, _ in every_cast(x, use_ue8m0)]
    results += deep_gemm.per_custom_dims_cast_to_fp8(x, [0], use_ue8m0), deep_gemm.per_token_cast_to_fp4(x, use_ue8m0)
    for data, scales in results:
        assert not bits(data).any()
        assert (scales == MIN_SCALE).all()


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("factor", [2.0**-30, 2.0**-100])
def test_plain_torch_casts_only_change_their_scales(device, factor, use_ue8m0):
    x = gaussian(16, 256).to(device)
    for cast in (lambda x: deep_gemm.per_custom_dims_cast_to_fp8(x, [0], use_ue8m0),
                 lambda x: deep_gemm.per_token_cast_to_fp4(x, use_ue8m0)):  # fmt: skip
        (data, scales), (tiny_data, tiny_scales) = cast(x), cast(x * factor)
        assert_same_bits(tiny_data, data)
        assert_same_bits(tiny_scales, scales * factor)


@pytest.mark.parametrize("size", [1.0, 1e-9, 1e-10, 1e-20])
def test_tiny_gradients_have_the_usual_error(device, size):
    layer = Fp8Linear(256, 384, bias=False, device=device, dtype=torch.bfloat16)
    x, grad = gaussian(256, 256).to(device, torch.bfloat16), (gaussian(256, 384, seed=1) * size).to(device).bfloat16()
    grad[7] = grad[:, 100] = 0
    grad_x, grad_weight = torch.autograd.grad(layer(x.requires_grad_()), (x, layer.weight), grad)
    assert error(grad_x, grad.double() @ layer.weight.detach().double()) < 0.04
    assert error(grad_weight, grad.double().T @ x.detach().double()) < 0.04
    assert not grad_x[7].any()
    assert not grad_weight[100].any()


@pytest.mark.parametrize("size", [1e-6, 1e-15])
@pytest.mark.parametrize("sizes", [[3, 0, 2], [150, 0, 20]], ids=str)
@pytest.mark.parametrize("form", ["dense", "ragged", "masked"])
def test_swiglu_of_tiny_inputs(device, form, sizes, size):
    case = SwiGlu(device, form, sizes, 256, 256)
    case.gemm.scale_a *= size
    data, scales = (x.flatten(0, -2) for x in case.output())
    gate, up = case.gemm.expected().value.flatten(0, -2).chunk(2, dim=1)
    live = ~gate[:, 0].isnan()
    assert error(dequantized(data, scales)[live], (F.silu(gate) * up)[live]) < 0.03


@pytest.mark.parametrize("size", [1e-6, 1e-12])
@pytest.mark.parametrize("tokens", [3, 200])
def test_expert_layer_on_tiny_inputs(device, tokens, size):
    layer = Layer(device, tokens)
    layer.x *= size
    layer.x[1] = 0
    exact = torch.zeros_like(layer.x, dtype=torch.float64)
    for expert in range(len(layer.down)):
        gate, up = (layer.x.double() @ dequantized(layer.gate_up[expert], layer.scale_gate_up[expert], 128).T).chunk(
            2, 1
        )
        output = F.silu(gate) * up @ dequantized(layer.down[expert], layer.scale_down[expert], 128).T
        exact += (layer.weights * (layer.ids == expert)).sum(1, keepdim=True) * output
    y = layer.launch()
    assert error(y, exact) < 0.06
    assert not y[1].any()
