"""Seeded problems for `fp8_experts`, and the same layer in FP32 with PyTorch's own gradients."""

import torch

import deep_gemm
from deep_gemm.activation import SwiGLU
from deep_gemm.reference.moe import local_experts

LEAVES = "x", "gate_up", "down", "topk_weights", "bias_gate_up", "bias_down"


def problem(
    device, tokens=150, experts=4, top_k=2, hidden=256, inner=128, dtype=torch.bfloat16, biases=False, **options
):
    """The keywords of a call. Expert 1 has no tokens, and the first token names a skipped id and expert 0."""
    generator, rows = torch.Generator().manual_seed(tokens), inner * (1 + options.get("activation", SwiGLU()).gated)

    def leaf(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype).requires_grad_()

    scores = torch.rand(tokens, options.get("total_experts", experts), generator=generator)
    scores[:, options.get("first_expert", 0) + 1] = -1
    weights, ids = scores.topk(top_k)
    ids[:1, 0], ids[:1, -1] = -1, 0
    call = {"x": leaf(tokens, hidden), "topk_ids": ids.to(device), "topk_weights": weights.to(device).requires_grad_()}
    call |= {"gate_up": leaf(experts, rows, hidden, scale=hidden**-0.5)}
    call |= {"down": leaf(experts, hidden, inner, scale=inner**-0.5)}
    if biases:
        call |= {"bias_gate_up": leaf(experts, rows, scale=0.5), "bias_down": leaf(experts, hidden, scale=0.5)}
    return call | options


def plain_experts(x, gate_up, down, topk_ids, topk_weights, activation=SwiGLU(), **options):  # noqa: B008
    local = local_experts(topk_ids, options.get("first_expert", 0), options.get("expert_map"))
    first_bias, second_bias = options.get("bias_gate_up"), options.get("bias_down")
    y, on_input = torch.zeros(x.shape, device=x.device), options.get("weights_on_input")
    for expert in range(len(down)):
        tokens, slots = torch.where(local == expert)
        factors = topk_weights[tokens, slots, None].float()
        pre = (x[tokens].float() * (factors if on_input else 1)) @ gate_up[expert].float().T
        pre = pre if first_bias is None else pre + first_bias[expert]
        halves = (pre[:, ::2], pre[:, 1::2]) if options.get("interleaved") else pre.chunk(1 + activation.gated, dim=1)
        out = activation(*halves) @ down[expert].float().T
        out = out if second_bias is None else out + second_bias[expert]
        y = y.index_add(0, tokens, out * (1 if on_input else factors))
    return y


def step(call, function=deep_gemm.nn.fp8_experts):
    """The result as `y`, and the gradient of each argument that requires one."""
    leaves = {name: call[name] for name in LEAVES if getattr(call.get(name), "requires_grad", False)}
    y = function(**call)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y)
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))}


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def assert_near(got, expected, tolerance=0.085):
    """Two FP8 products in a row move a result by about 0.06. Each expert's gradient must be near on its own."""
    assert got.keys() == expected.keys()
    for name, wanted in expected.items():
        assert got[name].shape == wanted.shape, name
        by_expert = name not in ("y", "x", "topk_weights")
        for own, reference in zip(got[name], wanted, strict=True) if by_expert else [(got[name], wanted)]:
            assert error(own, reference) < tolerance if reference.any() else not own.any(), name
