"""`Fp8Linear`, against `nn.Linear` and against products of the quantised tensors."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from deep_gemm.benchmark.training import saved_for_backward
from deep_gemm.errors import InputError
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear, fp8_linear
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
        ((2, 1, 1, 1, 3, 1, 1, 1, 2), 256, 384, torch.bfloat16),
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


def test_leading_dimensions_that_are_not_one_matrix_and_a_strided_bias(device):
    layer, x, grad = problem(device, (6, 25))
    expected = step(layer, x, grad)
    x, grad = (each.detach().transpose(0, 1).contiguous().transpose(0, 1) for each in (x, grad))
    layer.bias.data = layer.bias.data.repeat_interleave(2)[::2]
    *results, grad_bias = step(layer, x.requires_grad_(), grad)
    assert_all_equal(results, expected[:3])
    torch.testing.assert_close(grad_bias, expected[3])


def test_a_kept_weight_changes_no_bit(device):
    layer, x, grad = problem(device, k=200, n=130)
    expected = step(layer, x, grad)
    layer.requantize_weight = False
    assert_all_equal(step(layer, x, grad), expected)


@pytest.mark.parametrize("outliers", ["channels", "tokens"])
def test_outliers_cost_the_weights_gradient_no_more_than_in_blocks_of_1x128(device, outliers):
    layer, x, grad = problem(device, (512,), bias=False)
    x = x.detach()
    (x[:, 5::128] if outliers == "channels" else x[5::128]).mul_(10_000)
    exact = grad.double().T @ x.double()
    results = step(layer, x, grad)[1], product(*tokens(grad.T), *tokens(x.T), block_n=1).value
    ours, finest = (((result - exact).norm(dim=0) / exact.norm(dim=0)).mean() for result in results)
    assert ours < 1.1 * finest < 0.045


@pytest.mark.parametrize("frozen", [False, True])
def test_second_derivatives_raise(frozen):
    layer, x, _ = problem("cpu", (4,), n=256)
    layer = FrozenFp8Linear(*blocks(layer.weight)) if frozen else layer
    with pytest.raises(RuntimeError, match="fp8_linear has no second derivative"):
        torch.autograd.functional.vhp(lambda x: (x + layer(x)).square().sum(), x, torch.ones_like(x))


def test_a_gradient_penalty_raises():
    """The gradient that reaches the layer is a constant, but the penalty depends on the weight."""
    layer, x, _ = problem("cpu", (4,))
    score = layer(x).sum()
    with pytest.raises(RuntimeError, match="fp8_linear has no second derivative"):
        (score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()).backward()


def test_a_weight_changed_before_backward_raises():
    layer, x, grad = problem("cpu")
    y = layer(x)
    layer.reset_parameters()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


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
    assert saved_for_backward(layer, x) == activations
    assert activations + weight < saved_for_backward(nn.Linear(256, 384, dtype=torch.bfloat16), x)

    expected = step(layer, x, grad)
    layer.requantize_weight = False
    assert saved_for_backward(layer, x) == activations + weight
    assert_all_equal(step(layer, x, grad), expected)


def test_layers_with_one_input_keep_one_copy_of_it(device):
    (first, x, grad), (second, _, _) = problem(device), problem(device)
    assert saved_for_backward(_Both(first, second), x * 1) == saved_for_backward(first, x)
    _, _, *gradients = step(_Both(first, second), x, grad, lambda x: _Both(first, second)(x * 1))
    assert_all_equal(gradients, [*step(first, x, grad)[2:], *step(second, x, grad)[2:]])


class _Both(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


@pytest.mark.parametrize("leaf", [False, True])
def test_an_input_that_changed_is_cast_again(leaf):
    layer, x, grad = problem("cpu", bias=False)
    hidden = x.detach().clone() if leaf else x * 1
    layer(hidden)
    (hidden.data if leaf else hidden).mul_(3)
    assert_all_equal(torch.autograd.grad(layer(hidden), layer.weight, grad), step(layer, x.detach() * 3, grad)[1:])


def test_an_input_with_other_strides_at_the_same_address_is_cast_again():
    layer, x, grad = problem("cpu", (256,), bias=False)
    hidden = x * 1
    layer(hidden)
    hidden.data = hidden.data.T
    assert_all_equal(torch.autograd.grad(layer(hidden), layer.weight, grad), step(layer, x.detach().T, grad)[1:])


def test_new_data_cannot_take_the_address_of_a_shared_input():
    layer, x, _ = problem("cpu")
    hidden = x * 1
    memory = StorageWeakRef(hidden.untyped_storage())
    layer(hidden)
    hidden.data = hidden.data * 3
    assert not memory.expired()
    del hidden
    assert memory.expired()


def test_a_shared_copy_goes_with_its_input():
    layer, x, _ = problem("cpu")
    hidden = x * 1
    copy = StorageWeakRef(layer(hidden).grad_fn.saved_tensors[-1].untyped_storage())
    del hidden
    assert copy.expired()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_same_bits(device, mode):
    layer, x, _ = problem(device)
    expected = layer(x)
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
    assert read == [x.data_ptr(), layer.weight.data_ptr(), grad.data_ptr(), layer.weight.data_ptr()]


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
