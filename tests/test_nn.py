"""`Fp8Linear`, against `nn.Linear` and against products of the quantised tensors."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

from deep_gemm.benchmark.training import saved_for_backward
from deep_gemm.errors import InputError
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear, fp8_linear, functional
from deep_gemm.reference.quantize import cast_to_fp8
from deep_gemm.testing import assert_bitwise_equal
from tests.stub_driver import fake_hopper
from tests.support.checks import assert_matches, product


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def step(layer, x, grad, forward=None):
    """The output, then the gradients of whichever of `x` and the parameters want one."""
    y = (forward or layer)(x)
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


def problem(device, leading=(150,), k=256, n=384, dtype=torch.bfloat16, **options):
    x = torch.randn(*leading, k, device=device, dtype=dtype, requires_grad=True)
    return Fp8Linear(k, n, device=device, dtype=dtype, **options), x, x.new_empty(*leading, n).normal_()


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_bitwise_equal(result, wanted)


def tokens(x):
    return cast_to_fp8(x, 1, 128, False)


def blocks(weight):
    return cast_to_fp8(weight, 128, 128, False)


@pytest.mark.parametrize(
    ("leading", "k", "n", "dtype"),
    [
        ((256,), 256, 384, torch.bfloat16),
        ((3, 5, 11), 256, 384, torch.float16),
        ((), 256, 384, torch.bfloat16),
        ((131,), 100, 57, torch.float32),
    ],
)
def test_each_product_is_that_of_the_quantised_operands(device, leading, k, n, dtype):
    layer, x, grad = problem(device, leading, k, n, dtype)
    y, grad_x, grad_weight, grad_bias = step(layer, x, grad)
    assert (y.shape, y.dtype) == (grad.shape, dtype)
    x, grad, weight = x.detach().view(-1, k), grad.view(-1, n), layer.weight.detach()
    assert_matches(y.view(-1, n), product(*tokens(x), *blocks(weight)).plus(layer.bias.detach()))
    assert_matches(grad_x.view(-1, k), product(*tokens(grad), *blocks(weight.T)))
    assert_matches(grad_weight, product(*tokens(grad.T), *tokens(x.T), block_n=1))
    torch.testing.assert_close(grad_bias, grad.double().sum(dim=0).to(dtype))


def test_it_is_close_to_linear_and_shares_its_state(device):
    layer, x, grad = problem(device)
    linear = nn.Linear(256, 384, device=device, dtype=torch.bfloat16)
    layer.load_state_dict(linear.state_dict())
    assert list(layer.state_dict()) == list(linear.state_dict())
    for result, wanted in zip(step(layer, x, grad), step(linear, x, grad), strict=True):
        assert (result.float() - wanted).norm() < 0.05 * wanted.float().norm()


def test_no_tokens_give_zero_gradients(device):
    y, grad_x, grad_weight, grad_bias = step(*problem(device, (2, 0)))
    assert (y.shape, grad_x.shape) == ((2, 0, 384), (2, 0, 256))
    assert not grad_weight.any() and not grad_bias.any()


def test_strided_inputs_and_broadcast_gradients(device):
    layer, x, grad = problem(device, bias=False)
    strided = x.detach().T.contiguous().T.requires_grad_()
    assert_all_equal(step(layer, strided, grad[0, 0].expand_as(grad)), step(layer, x, grad.clone().fill_(grad[0, 0])))


def test_the_output_may_be_changed_in_place(device):
    layer, x, grad = problem(device, (2, 75))
    assert_all_equal(step(layer, x, grad, lambda x: layer(x).relu_()), step(layer, x, grad, lambda x: layer(x).relu()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sets_only_the_output_dtype(device, dtype):
    layer, x, grad = problem(device, dtype=torch.float32)
    grad = grad.to(dtype)
    y, *gradients = step(layer, x, grad, torch.autocast(device, dtype)(layer.forward))
    exact_y, *exact_gradients = step(layer, x, grad.float())
    torch.testing.assert_close(y, exact_y.to(dtype))
    assert_all_equal(gradients, exact_gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(device, reentrant):
    layer, x, grad = problem(device)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    y.backward(grad)
    assert_all_equal([y, x.grad, layer.weight.grad, layer.bias.grad], step(layer, x, grad))


@pytest.mark.parametrize("trained", [[0], [1], [2], [0, 2], [1, 2]])
def test_any_subset_may_be_trained(device, trained):
    layer, x, grad = problem(device)
    y, *gradients = step(layer, x, grad)
    for index, leaf in enumerate((x, layer.weight, layer.bias)):
        leaf.requires_grad_(index in trained)
    assert_all_equal(step(layer, x, grad), [y, *(gradients[index] for index in trained)])


def test_only_fp8_is_saved_for_backward():
    layer, x, grad = problem("cpu", (1024,))
    activations, weight = 1024 * 256 + 8 * 256 * 4, 384 * 256 + 3 * 2 * 4
    assert saved_for_backward(layer, x) == activations + weight
    assert activations + weight < saved_for_backward(nn.Linear(256, 384, dtype=torch.bfloat16), x)

    expected = step(layer, x, grad)
    layer.requantize_weight = True
    assert saved_for_backward(layer, x) == activations
    assert_all_equal(step(layer, x, grad), expected)


def test_inference_prepares_no_transposes(monkeypatch):
    layer, x, _ = problem("cpu")
    expected = layer(x)
    monkeypatch.delattr(functional, "per_token_cast_to_fp8_and_transpose")
    monkeypatch.delattr(functional, "per_block_cast_to_fp8_and_transpose")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_bitwise_equal(layer(x), expected)


@pytest.mark.parametrize("leading", [(), (5,), (2, 5)])
def test_the_output_is_no_view_and_keeps_its_hooks(device, leading):
    layer, x, grad = problem(device, leading, n=256)
    y, seen = layer(x), []
    assert not y._is_view()
    y.register_hook(seen.append)
    y += x
    y.backward(grad)
    assert_all_equal(seen, [grad])


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_memory_give_shapes_and_launch_nothing(place):
    with fake_hopper() as driver, place():
        layer, x, grad = problem(None, (2, 75))
        frozen = FrozenFp8Linear(torch.empty(384, 256, dtype=torch.float8_e4m3fn), torch.empty(384, 2))
        results = *step(layer, x, grad), *step(frozen, x, grad)
    shapes = [(2, 75, 384), (2, 75, 256), (384, 256), (384,), (2, 75, 384), (2, 75, 256)]
    assert [(result.shape, result.dtype) for result in results] == [(shape, torch.bfloat16) for shape in shapes]
    assert not driver.launches


def test_the_result_of_a_collective_is_read(device):
    layer, x, grad = problem(device, (2, 75))
    pending = AsyncCollectiveTensor(x.detach()).requires_grad_()
    assert_all_equal(step(layer, pending, AsyncCollectiveTensor(grad)), step(layer, x, grad))


def test_the_result_of_a_collective_reaches_the_kernels_by_its_own_address():
    layer, x, grad = problem("cpu")
    with fake_hopper() as driver:
        step(layer, AsyncCollectiveTensor(x.detach()).requires_grad_(), AsyncCollectiveTensor(grad))
    read = [launch["source.address"] for launch in driver.launches if launch.name.startswith("cast")]
    assert read == [x.data_ptr(), layer.weight.data_ptr(), grad.data_ptr()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Fp8Linear(8, 4)(torch.ones(2, 4)), r"`x` has shape \(2, 4\), but the weight takes 8"),
        (lambda: Fp8Linear(8, 4)(torch.ones(2, 8).double()), "`x` is torch.float64"),
        (lambda: Fp8Linear(8, 4, device="meta")(torch.ones(2, 8)), "`weight` is on meta"),
        (lambda: fp8_linear(torch.ones(2, 8), blocks(torch.ones(4, 8))[0]), "FP8 with scales"),
        (lambda: fp8_linear(torch.ones(2, 8), torch.ones(8)), "must be a matrix"),
        (lambda: fp8_linear(torch.ones(2, 8), (blocks(torch.ones(4, 8))[0], torch.ones(3, 1))), r"shape \(3, 1\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
