"""Checkpoints for the clients' layers, and what FP32 makes of them."""

import contextlib
import itertools
from unittest import mock

import torch

from deep_gemm.integrations import experts

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DENSE_ERROR, EXPERTS_ERROR = 0.06, 0.12  # Of the worst row. Each cast to FP8 adds about 0.03.

layer_ids = itertools.count()


def plain(gate, up):
    return gate * gate.sigmoid() * up


def clamped(gate, up):
    """The limit is low enough to change most results."""
    return plain(gate.clamp(max=1), up.clamp(-1, 1))


def clamped_after(gate, up):
    return (gate * gate.sigmoid()).clamp(max=1) * up.clamp(-1, 1)


def soft_capped(gate, up):
    return (gate / 0.5).tanh() * 0.5 * gate.sigmoid() * (up / 2).tanh() * 2


def gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def block_fp8(*shape):
    """Data, scales and their FP32 product. The scales differ, so that a misread one shows."""
    *experts, n, k = shape
    data = (torch.randn(shape, device=DEVICE) * 100).clamp(-448, 448).to(FP8)
    scales = (0.5 + 2 * torch.rand(*experts, -(-n // 128), k // 128, device=DEVICE)) / 100 / k**0.5
    return data, scales, data.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :]


def mxfp4(*shape):
    *rows, k = shape
    codes = torch.randint(16, shape, device=DEVICE)
    scales = torch.randint(121, 124, (*rows, k // 32), device=DEVICE)
    values = E2M1.to(DEVICE)[codes] * (scales - 127.0).exp2().repeat_interleave(32, -1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales.to(torch.uint8), values


class Checkpoint:
    """One layer's experts. With `like_gpt_oss` they have biases, and their gate and up rows alternate."""

    def __init__(self, weights, formula, count=8, hidden=256, inner=128, like_gpt_oss=False):
        self.formula, self.count, self.hidden, self.inner = formula, count, hidden, inner
        self.w13, self.w2 = weights(count, 2 * inner, hidden), weights(count, hidden, inner)
        self.like_gpt_oss = like_gpt_oss
        self.b13 = torch.randn(count, 2 * inner, device=DEVICE).bfloat16() * like_gpt_oss
        self.b2 = torch.randn(count, hidden, device=DEVICE).bfloat16() * like_gpt_oss * 4

    def inputs(self, tokens, top_k=2):
        weights, ids = torch.randn(tokens, self.count, device=DEVICE).softmax(-1).topk(top_k)
        return torch.randn(tokens, self.hidden, device=DEVICE).bfloat16(), weights, ids.int()

    def expected(self, x, weights, ids, experts=None, weights_on_input=False):
        y = torch.zeros(x.shape, device=DEVICE)
        for expert in range(self.count) if experts is None else experts:
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            factors = weights[rows, slots, None]
            before, after = (factors, 1) if weights_on_input else (1, factors)
            both = (x[rows].float() * before) @ self.w13[2][expert].T + self.b13[expert]
            gate, up = (both[:, 0::2], both[:, 1::2]) if self.like_gpt_oss else both.chunk(2, -1)
            y.index_add_(0, rows, (self.formula(gate, up) @ self.w2[2][expert].T + self.b2[expert]) * after)
        return y


def error(got, expected):
    """The relative error of the worst row."""
    assert got.shape == expected.shape
    rows = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
    return rows.nan_to_num(nan=float("inf")).max().item()


@contextlib.contextmanager
def building():
    """The defaults under which both clients build a model."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(DEVICE):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def spy_on_fp8_moe():
    return mock.patch.object(experts, "fp8_moe", wraps=experts.fp8_moe)


def replayed(function, captured, new):
    """Captures `function(*captured)` in a CUDA graph, and replays it on the values of `new`."""
    function(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*captured)
    for tensor, values in zip(captured, new, strict=True):
        tensor.copy_(values)
    graph.replay()
    return result
