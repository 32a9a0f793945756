"""`FrozenFp8Linear` on checkpoints as they are published."""

import pytest
import torch
from torch import nn

from deep_gemm.errors import InputError
from deep_gemm.nn import FrozenFp8Linear, fp8_linear
from deep_gemm.reference.quantize import cast_to_fp8
from tests.stub_driver import fake_hopper
from tests.support.checks import assert_matches, product
from tests.test_nn import assert_all_equal, blocks, problem, step, tokens

N, K = 200, 256
SCALE_DTYPES = [name for name in ("float32", "bfloat16", "float16", "float8_e8m0fnu") if hasattr(torch, name)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def uneven_weight(device):
    """Its blocks of either size have different scales."""
    return torch.randn(N, K, device=device) * torch.logspace(-1, 1, N, device=device)[:, None]


def placeholder(device, dtype=torch.float32):
    weight = torch.zeros(N, K, device=device, dtype=torch.float8_e4m3fn)
    return FrozenFp8Linear(weight, torch.ones(2, 2, device=device, dtype=dtype))


def build(way, weight, scales):
    if way == "constructor":
        return FrozenFp8Linear(weight, scales)
    layer = placeholder("meta" if way == "assign" else weight.device, torch.bfloat16)
    state = {"0.weight": weight, "0.weight_scale_inv": scales}
    nn.Sequential(layer).load_state_dict(state, assign=way == "assign")
    assert state["0.weight_scale_inv"] is scales
    return layer


def test_it_uses_its_weight_as_it_is(device):
    layer, x, grad = problem(device, n=N)
    weight, scales = blocks(layer.weight)
    frozen = FrozenFp8Linear(weight, scales, layer.bias)
    assert list(frozen.state_dict()) == ["weight", "weight_scale_inv", "bias"]
    assert frozen.weight.data_ptr() == weight.data_ptr()
    assert_all_equal(step(frozen, x, grad), step(layer, x, grad)[:2])


@pytest.mark.parametrize("way", ["constructor", "load", "assign"])
@pytest.mark.parametrize("repeated", [False, True], ids=["blocks", "repeated"])
@pytest.mark.parametrize("side", [128, 32])
@pytest.mark.parametrize("dtype", SCALE_DTYPES)
def test_every_published_form_of_scales(device, dtype, side, repeated, way):
    _, x, grad = problem(device, (20,), n=N)
    weight, scales = cast_to_fp8(uneven_weight(device), side, side, dtype == "float8_e8m0fnu")
    given = (scales.repeat_interleave(side, dim=0)[:N] if repeated else scales).to(getattr(torch, dtype))
    scales = scales.to(given.dtype).float()
    layer = build(way, weight, given)
    assert_all_equal([layer.weight_scale_inv], [scales])  # So no call has anything to convert.

    y, grad_x = step(layer, x, grad)
    sizes = {"block_n": side, "block_k": side}
    assert_matches(y, product(*cast_to_fp8(x.detach(), 1, side, False), weight, scales, **sizes))
    assert_matches(grad_x, product(*cast_to_fp8(grad, 1, side, False), weight.T, scales.T, **sizes))


def test_rows_with_scales_of_their_own(device):
    _, x, grad = problem(device, n=N)
    weight, scales = tokens(uneven_weight(device))
    y, grad_x = step(build("load", weight, scales), x, grad)
    assert_matches(y, product(*tokens(x.detach()), weight, scales, block_n=1))
    exact = grad.float() @ (weight.float() * scales.repeat_interleave(128, dim=1))
    assert (grad_x - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("side", [128, 32])
def test_a_forward_pass_is_one_cast_and_one_gemm(side):
    weight, scales = cast_to_fp8(uneven_weight("cpu"), side, side, False)
    layer = build("assign", weight, scales.bfloat16())
    with fake_hopper() as driver:
        layer(torch.ones(20, K, dtype=torch.bfloat16))
    _, gemm = driver.launches
    assert layer.weight_scale_inv.data_ptr() in gemm.values.values()


def test_loading_scales_of_the_same_shape_keeps_their_address():
    layer = placeholder("cpu")
    address = layer.weight_scale_inv.data_ptr()  # A CUDA graph may hold it.
    layer.load_state_dict({"weight_scale_inv": torch.full((2, 2), 3.0, dtype=torch.bfloat16)}, strict=False)
    assert layer.weight_scale_inv.data_ptr() == address and (layer.weight_scale_inv == 3).all()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("weight", torch.ones(N, K, dtype=torch.bfloat16), "`0.weight` is torch.bfloat16"),
        ("weight", torch.ones(N, 8).to(torch.float8_e4m3fn), r"`0.weight` has shape \(200, 8\)"),
        ("weight_scale_inv", torch.ones(7, 8, dtype=torch.uint8), "`0.weight_scale_inv` is torch.uint8"),
        ("weight_scale_inv", torch.rand(N, 8), r"`0.weight_scale_inv` has shape \(200, 8\)"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused_and_changes_nothing(name, value, words, assign):
    model = nn.Sequential(placeholder("cpu"))
    weight, scales = cast_to_fp8(uneven_weight("cpu"), 32, 32, False)
    state = {"0.weight": weight, "0.weight_scale_inv": scales, f"0.{name}": value}
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state, strict=False, assign=assign)
    assert_all_equal(model.buffers(), placeholder("cpu").buffers())


@pytest.mark.parametrize("cast", [nn.Module.to, nn.Module.type])
def test_casting_a_model_leaves_checkpoint_formats_alone(device, cast):
    weight, scales = blocks(torch.randn(N, K))
    frozen = cast(nn.Sequential(FrozenFp8Linear(weight, scales, torch.zeros(N))).to(device), torch.bfloat16)[0]
    assert (frozen.bias.dtype, frozen.weight.device.type) == (torch.bfloat16, device)
    assert_all_equal([frozen.weight.cpu(), frozen.weight_scale_inv.cpu()], [weight, scales])


@pytest.mark.parametrize("part", [0, 1], ids=["data", "scales"])
def test_backward_raises_if_a_quantised_weight_wants_a_gradient(part):
    pair = blocks(torch.randn(N, K))
    pair[part].requires_grad_()
    y = fp8_linear(torch.ones(2, K, requires_grad=True), pair)
    with pytest.raises(InputError, match="a quantised `weight` has no gradient"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FrozenFp8Linear(torch.ones(4, 8), torch.ones(1, 1)), "`weight` is torch.float32"),
        (
            lambda: FrozenFp8Linear(blocks(torch.ones(4, 8))[0], torch.ones(2, 1)),
            r"`weight_scale_inv` .* needs \(1, 1\)",
        ),
        (lambda: FrozenFp8Linear(*blocks(torch.ones(4, 8)), torch.ones(8)), r"`bias` has shape \(8,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
