"""The operations have no backward pass: calling them on tensors that need a gradient is legal, and backward raises."""

import pytest
import torch
from torch.autograd import forward_ad

import deep_gemm
from tests.support.operations import EXAMPLES, every_example, every_machine, machine

NO_BACKWARD = r"has no backward pass.*deep_gemm\.nn"


def needing_grad(example):
    return {example.factor: example.tensors[example.factor].clone().requires_grad_()}


def assert_backward_raises(result, other=0):
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        (result.float().sum() + other).backward()


def operands(device):
    x, w = (torch.randn(rows, 64, dtype=torch.bfloat16, device=device) for rows in (8, 16))
    return x, w.requires_grad_()


@every_machine
@every_example
def test_the_forward_call_is_legal_and_backward_raises(where, name):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        changes = needing_grad(example)
        it.assert_alike(lambda: [x.detach() for x in example(**changes)], example)
        for index in range(len(example())):
            # The second term alone would let backward succeed, as a residual connection does.
            assert_backward_raises(example(**changes)[index], changes[example.factor].sum())


@every_machine
@every_example
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_with_grad_mode_off(where, name, mode):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        changes = needing_grad(example)
        with mode():
            it.assert_alike(lambda: example(**changes), example)
            assert not any(x.requires_grad for x in example(**changes))


def view_made_without_grad(buffer):
    with torch.no_grad():
        return buffer[:8]


@pytest.mark.parametrize("view", [lambda x: x[8:], lambda x: x.chunk(2)[1], view_made_without_grad])
def test_an_output_that_is_a_view(device, view):
    (x, w), buffer = operands(device), torch.zeros(16, 16, device=device)
    deep_gemm.bf16_gemm_nt(x, w, d := view(buffer))
    torch.testing.assert_close(d.detach(), x.float() @ w.detach().float().T, rtol=1e-3, atol=1e-3)
    assert_backward_raises(d)
    assert_backward_raises(buffer)


def test_an_output_that_has_a_history(device):
    (x, w), d = operands(device), torch.zeros(8, 16, device=device, requires_grad=True) * 2
    deep_gemm.bf16_gemm_nt(x, w, d, d)
    torch.testing.assert_close(d.detach(), x.float() @ w.detach().float().T, rtol=1e-3, atol=1e-3)
    assert_backward_raises(d)


@every_machine
@every_example
def test_a_leaf_that_needs_a_gradient_cannot_receive_a_result_that_needs_one(where, name):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        for output in example.written:
            leaf = example.tensors[output].clone().requires_grad_()
            with pytest.raises(deep_gemm.InputError, match="an output is a leaf"):
                example(**needing_grad(example), **{output: leaf})
            assert not leaf.float().any()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:]], ids=["whole", "view"])
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_a_leaf_is_refused_under_torch_compile_too(device, view, backend):
    """Nothing done to the leaf while tracing would reach the real one, which is used outside the graph."""

    def fill(x, w, d):
        deep_gemm.bf16_gemm_nt(x, w, view(d))

    torch.compiler.reset()
    leaf = torch.zeros(8, 16, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="an output is a leaf"):
        (torch.compile(fill, backend=backend) if backend else fill)(*operands(device), leaf)
    assert not leaf.any()


def test_a_leaf_cannot_be_both_input_and_output(device):
    x = torch.randn(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    with pytest.raises(deep_gemm.InputError, match="an output is a leaf"):
        deep_gemm.bf16_gemm_nt(x, x.detach(), x)


def test_overwriting_what_has_a_history_cuts_it(device):
    (x, w), d = operands(device), torch.zeros(8, 16, device=device, requires_grad=True) * 2
    deep_gemm.bf16_gemm_nt(x, w.detach(), d)
    assert_backward_raises(d)


def test_a_parameter_filled_from_constants_still_trains(device):
    (x, w), d = operands(device), torch.nn.Parameter(torch.zeros(8, 16, device=device))
    deep_gemm.bf16_gemm_nt(x, w.detach(), d)
    d.sum().backward()
    assert (d.grad == 1).all()


def test_an_output_made_in_inference_mode(device):
    x, w = operands(device)
    with torch.inference_mode():
        d = torch.zeros(8, 16, device=device)
    with pytest.raises(deep_gemm.InputError, match="made in inference mode"):
        deep_gemm.bf16_gemm_nt(x, w, d)
    assert not d.any()


def test_other_gradients_flow_as_before(device):
    (x, w), d = operands(device), torch.zeros(8, 16, device=device)
    deep_gemm.bf16_gemm_nt(x, w, d)
    (d.detach().sum() * w).sum().backward()
    torch.testing.assert_close(w.grad, d.detach().sum().bfloat16().expand_as(w))


def test_forward_mode_and_functorch_raise(device):
    def total(x):
        return deep_gemm.per_token_cast_to_fp8(x)[1].sum() + x.sum()

    x = torch.randn(4, 128, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        total(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(total, (x,), (x,))
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        torch.func.grad(total)(x)


def into_new(x, w, buffer):
    d = torch.empty_like(buffer)
    deep_gemm.bf16_gemm_nt(x, w, d)
    return d + w.sum()


def into_argument(x, w, buffer):
    deep_gemm.bf16_gemm_nt(x, w, buffer)
    return buffer + w.sum()


def into_view(x, w, buffer):
    d = torch.zeros_like(buffer)
    deep_gemm.bf16_gemm_nt(x[:4], w, d[:4])
    return d + w.sum()


def into_history(x, w, buffer):
    d = buffer + w.sum()
    deep_gemm.bf16_gemm_nt(x, w, d, d)
    return d


def through_cast(x, w, buffer):
    data, scales = deep_gemm.per_token_cast_to_fp8(w)
    return data.float() * scales + w


@pytest.mark.parametrize("program", [into_new, into_argument, into_view, into_history, through_cast])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_torch_compile_the_error_waits_for_backward(device, program, backend):
    torch.compiler.reset()
    (x, w), compiled = operands(device), torch.compile(program, fullgraph=True, backend=backend)
    result, expected = (f(x, w, torch.zeros(8, 16, device=device)) for f in (compiled, program))
    torch.testing.assert_close(result, expected)
    assert_backward_raises(result)


@pytest.mark.parametrize("history", [False, True])
def test_an_output_that_is_used_outside_the_compiled_region(device, history):
    torch.compiler.reset()
    (x, w), d = operands(device), torch.zeros(8, 16, device=device, requires_grad=history) * 2
    torch.compile(deep_gemm.bf16_gemm_nt, fullgraph=True, backend="aot_eager")(x, w, d)
    assert_backward_raises(d, w.sum())


@pytest.mark.heavy
def test_a_compiled_layer_of_experts_with_a_residual(device):
    def block(x, gate_up, scale_gate_up, down, scale_down, weights, ids):
        return x + deep_gemm.fp8_moe(x, (gate_up, scale_gate_up), (down, scale_down), ids, weights)

    example = EXAMPLES["moe"](device)
    tensors = example.tensors | needing_grad(example)
    result = torch.compile(block, fullgraph=True)(**tensors)
    torch.testing.assert_close(result, block(**tensors))
    assert_backward_raises(result)
