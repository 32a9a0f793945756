"""Recognising a module of experts, and its activation, with no model's name."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.nn.expert_modules import Unsupported, holds_experts, layout_of, recognise


class StackedExperts(nn.Module):
    """With the attributes that transformers gives its own, in gpt-oss's layout."""

    has_gate = has_bias = is_transposed = True
    is_concatenated = False

    def __init__(self, hidden=64, inner=32):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2, hidden, 2 * inner))
        self.gate_up_proj_bias = nn.Parameter(torch.randn(2, 2 * inner))
        self.down_proj = nn.Parameter(torch.randn(2, inner, hidden))
        self.down_proj_bias = nn.Parameter(torch.randn(2, hidden))

    def _apply_gate(self, product):
        return SwiGLU(7, 1.702, 1)(product[:, ::2], product[:, 1::2])

    def forward(self, x, ids, weights):
        raise AssertionError("recognising a module must not run it")

    forward = types.FunctionType(forward.__code__, {"__name__": "transformers.integrations.moe"})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "activation",
    [SwiGLU(), SwiGLU(10), SwiGLU(7, 1.702, 1), SwiGLU(10, limit_after=True), SoftCappedGLU(4, 25), GeGLU(), ReLU2()],
    ids=repr,
)
def test_each_activation_is_recognised_with_its_constants(activation, dtype):
    assert recognise(lambda *xs: activation(*(x.to(dtype) for x in xs)), 96, activation.gated) == activation


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: F.silu(up) * gate,
        lambda gate, up: F.silu(gate.clamp(-7, 7)) * up.clamp(-7, 7),
        lambda gate, up: F.silu(gate.clamp(max=1000)) * up,
        lambda gate, up: F.silu(gate) * up * torch.linspace(1, 1.01, 64),
        lambda gate, up: gate * up * torch.nan,
        lambda gate, up: gate.missing,
    ],
)
def test_a_near_miss_is_not_recognised(function):
    assert recognise(function, 64) is None


def test_a_layout_gives_the_tensors_in_our_order():
    module = StackedExperts()
    layout = layout_of(module)
    assert holds_experts(module) and not holds_experts(nn.Conv1d(2, 2, 2))
    assert layout.activation == SwiGLU(7, 1.702, 1)
    (gate_up, down), (bias, _) = layout.weights(module), layout.biases(module)
    assert torch.equal(gate_up[:, 32:], module.gate_up_proj.mT[:, 1::2]) and torch.equal(down, module.down_proj.mT)
    assert torch.equal(bias[:, :32], module.gate_up_proj_bias[:, ::2])
    assert torch.equal(layout.module_order(bias), module.gate_up_proj_bias)


def test_what_may_compute_something_else_is_refused():
    class OwnExperts(StackedExperts):
        def forward(self, x, ids, weights):
            return x

    class DecoratedExperts(StackedExperts):
        @functools.wraps(StackedExperts.forward)
        def forward(self, x, ids, weights):
            return 2 * super().forward(x, ids, weights)

    normed, swapped = StackedExperts(), StackedExperts()
    normed.norm, swapped.is_concatenated = nn.LayerNorm(64), True
    cases = {"interface": OwnExperts(), "norm.weight": normed, "activation": swapped, "32": StackedExperts(inner=48)}
    for cause, module in *cases.items(), ("interface", DecoratedExperts()):
        with pytest.raises(Unsupported, match=cause):
            layout_of(module)
