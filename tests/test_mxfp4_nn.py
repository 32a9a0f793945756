"""Frozen layers with prepared MXFP4 weights."""

import copy
import pickle

import pytest
import torch

from deep_gemm import InputError, Mxfp4Weight, prepare_mxfp4
from deep_gemm.nn import FrozenFp8Experts, FrozenFp8Linear
from deep_gemm.nn.functional import fp8_linear
from tests.stub_driver import fake_hopper
from tests.support.checks import assert_same_bits
from tests.support.mxfp4 import assert_same_values, checkpoint, decoded
from tests.support.mxfp4_cases import assert_rows_close

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

N, K = 200, 160


def layer_of(device, seed=0):
    bias = torch.arange(N, device=device).bfloat16() / 64 + seed
    return FrozenFp8Linear(prepare_mxfp4(*checkpoint(device, N, K, seed=seed)), bias=bias)


def tokens(device, width):
    return torch.randn(3, 7, width, generator=torch.Generator().manual_seed(width)).bfloat16().to(device)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_result_and_the_gradients(device, compiled):
    layer, x, grad = layer_of(device), tokens(device, K).requires_grad_(), tokens(device, N)
    weight, bias = decoded(*checkpoint(device, N, K)), layer.bias.requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    y.backward(grad)
    assert_rows_close(y, x.double() @ weight.T + bias, 0.05)
    assert_rows_close(x.grad, grad.double() @ weight, 0.05)
    assert_rows_close(bias.grad, grad.double().sum((0, 1)), 2**-8)
    assert_same_bits(fp8_linear(x, layer.weight, bias), y)


def test_a_reload_before_the_backward_pass_is_noticed(device):
    layer = layer_of(device)
    y = layer(tokens(device, K).requires_grad_())
    layer.load_state_dict(layer_of(device, seed=1).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_state_dict_is_a_checkpoint_and_loads_in_place(device):
    source, target, x = layer_of(device), layer_of(device, seed=1), tokens(device, K)
    state, weight = source.state_dict(), target.weight
    assert list(state) == ["weight", "weight_scale_inv", "bias"]
    assert all(map(torch.equal, state.values(), checkpoint(device, N, K)))
    target.load_state_dict({name: value.cpu() for name, value in state.items()})
    assert target.weight is weight
    on_meta = FrozenFp8Linear(Mxfp4Weight.empty((N, K), "meta"), bias=torch.empty(N, device="meta"))
    on_meta.load_state_dict(state, assign=True)
    for layer in (target, on_meta, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert_same_bits(layer(x), source(x))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    layer, state = layer_of("cpu"), layer_of("cpu", seed=1).state_dict()
    for changes, message in [
        ({"weight": state["weight"].view(torch.float8_e4m3fn)}, "`codes` has dtype"),
        ({name: value[:8] for name, value in state.items()}, "of shape"),
        ({"weight_scale_inv": None}, "loaded together"),
        ({"weight": None, "weight_scale_inv": None}, "Missing key"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({name: value for name, value in (state | changes).items() if value is not None})
    assert_same_values(layer.weight.dequantize(), decoded(*checkpoint("cpu", N, K)))


def test_the_weight_follows_the_device_and_keeps_its_format(device):
    layer = layer_of("cpu").to(device, torch.float16).type(torch.bfloat16)
    assert (layer.weight.device.type, layer.bias.dtype) == (device, torch.bfloat16)
    assert_same_values(layer.weight.dequantize(), decoded(*checkpoint("cpu", N, K)))
    assert layer.to("meta")(tokens("meta", K)).shape == (3, 7, N)


def test_bad_arguments():
    weight = prepare_mxfp4(*checkpoint("cpu", 2, N, K))
    with pytest.raises(InputError, match="must be a matrix"):
        FrozenFp8Linear(weight)
    with pytest.raises(InputError, match="holds its own scales"):
        FrozenFp8Linear(weight[0], torch.ones(N))
    with pytest.raises(InputError, match=f"takes {K} features"):
        FrozenFp8Linear(weight[0])(tokens("cpu", 256))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_row_scales_that_were_cast_behind_the_layers_back_are_refused(needs_gradient):
    """Experts keep them in buffers, which FSDP's mixed precision casts. The kernels would read them as FP32."""
    layer = FrozenFp8Experts(*(prepare_mxfp4(*checkpoint("cpu", 2, n, k)) for n, k in ((64, K), (K, 32))))
    routing = torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1)
    for buffer in filter(torch.is_floating_point, layer.buffers()):
        buffer.data = buffer.bfloat16()
    x = torch.zeros(3, K, dtype=torch.bfloat16, requires_grad=needs_gradient)
    with fake_hopper() as driver, pytest.raises(InputError, match=r"scales of `\w+` have dtype torch.bfloat16"):
        layer(x, *routing)
    assert not driver.launches
