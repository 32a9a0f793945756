"""Seeded calls of `fp8_moe`, and the layer that they stand for in plain FP32."""

from functools import partial

import torch
import torch.nn.functional as F

import deep_gemm
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from tests.support.tensors import FP8, ceil_div

ROW_TOLERANCE = 0.06  # E4M3 moves an activation by at most 1/16, and a row of them by about 0.025.
ROUNDED_TOLERANCE = 0.012  # What is left with the same cast: BF16, and a few values that round the other way.
POSITIONAL = "x", "w_gate_up", "w_down", "topk_ids", "topk_weights"
STRAY_IDS = {
    torch.int32: [-1, -2, 5000, 2**31 - 1, -(2**31)],
    torch.int64: [-1, 2**32, 2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)],
}


def layer(device, tokens=37, top_k=3, experts=5, hidden=256, inner=128, **options):
    """The keywords of a call. See `weights` and `inputs` for the options."""
    own = {name: options.pop(name) for name in ("dtype", "ids", "factors", "total") if name in options}
    return weights(device, experts, hidden, inner, **options) | inputs(
        device, tokens, top_k, own.pop("total", experts), hidden, **own
    )


def weights(device, experts, hidden, inner, gain=1.5, biases=None, row_scales=False, scales=torch.float32, **keywords):
    """Gates are about as large as `gain`, and outputs about 1. The data is integers, so the first GEMM is exact.

    `biases` and `scales` are dtypes, and `keywords` are the layer's own.
    """
    activation = keywords.get("activation", SwiGLU())
    options, parts = {"device": device, "generator": torch.Generator(device).manual_seed(1)}, 1 + activation.gated

    def matrices(parts, rows, k, size):
        data = torch.randint(-3, 4, (experts, parts * rows, k), dtype=torch.int8, **options).float().to(FP8)
        shape = (parts * rows, 1) if row_scales else (parts * ceil_div(rows, 128), ceil_div(k, 128))
        return data, (torch.exp2(torch.rand(experts, *shape, **options) * 2 - 1) * size / (2 * k**0.5)).to(scales)

    activations = formula(activation, gain * torch.randn(1, 4096, **options))
    call = {
        "w_gate_up": matrices(parts, inner, hidden, gain),
        "w_down": matrices(1, hidden, inner, 1 / activations.square().mean().sqrt()),
    }
    if biases:
        call["bias_gate_up"] = (torch.randn(experts, parts * inner, **options) * gain / 2).to(biases)
        call["bias_down"] = torch.randn(experts, hidden, **options).to(biases)
    return call | keywords


def inputs(device, tokens, top_k, experts, hidden, dtype=torch.bfloat16, ids=torch.int64, factors=torch.float32):
    """`x` survives its cast: a block is integers up to 7 times a power of two. A token may name an expert twice."""
    options = {"device": device, "generator": torch.Generator(device).manual_seed(tokens)}
    x = torch.randint(-7, 8, (tokens, hidden), **options)
    x[:, ::128] = 7
    steps = torch.randint(1, 3, (tokens, ceil_div(hidden, 128)), **options) / 8
    return {
        "x": (x * steps.repeat_interleave(128, 1)[:, :hidden]).to(dtype),
        "topk_ids": torch.randint(experts, (tokens, top_k), dtype=ids, **options),
        "topk_weights": (torch.rand(tokens, top_k, **options) + 0.1).to(factors),
    }


def add_stray_ids(call):
    """Makes every third id one that no expert has, and its weight NaN."""
    ids = call["topk_ids"]
    strays, targets = ids.new_tensor(STRAY_IDS[ids.dtype]), ids.view(-1)[1::3]
    targets.copy_(strays[torch.arange(len(targets), device=ids.device) % len(strays)])
    call["topk_weights"].view(-1)[1::3] = torch.nan


def formula(activation, product):
    """As the models define it, without the library's code."""
    g, u = product.chunk(2, dim=-1)
    match activation:
        case ReLU2():
            return F.relu(product) ** 2
        case GeGLU():
            return 0.5 * g * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (g + 0.044715 * g**3))) * u
        case SoftCappedGLU(gate_cap=a, up_cap=b):
            return a * torch.tanh(g / a) * torch.sigmoid(g) * b * torch.tanh(u / b)
        case SwiGLU(limit=limit, alpha=alpha, beta=beta, limit_after=after):
            limit = limit or torch.inf
            g = g if after else g.clamp(max=limit)
            return (g * torch.sigmoid(alpha * g)).clamp(max=limit) * (u.clamp(-limit, limit) + beta)


def in_fp32(call, *roundings):
    """The result, once for each of `roundings`: functions that are applied to the activations."""
    x, ids, activation = call["x"].float(), call["topk_ids"].long().flatten(), call.get("activation", SwiGLU())
    count, table = len(call["w_down"][0]), call.get("expert_map")
    if table is None:
        ids = torch.where(ids < 0, -1, ids - call.get("first_expert", 0))
    else:
        ids = torch.where((ids >= 0) & (ids < len(table)), table[ids.clamp(0, len(table) - 1)].long(), -1)
    (pairs,) = torch.where((ids >= 0) & (ids < count))
    experts, order = ids[pairs].sort()
    tokens, factors = pairs[order] // call["topk_ids"].shape[1], call["topk_weights"].flatten()[pairs[order], None]
    places = torch.arange(len(experts), device=x.device) - torch.searchsorted(experts, experts)
    depth = int(places.max()) + 1 if len(places) else 0

    def linear(rows, name, parts):
        batch = rows.new_zeros(count, depth, rows.shape[1])
        batch[experts, places] = rows
        product = (batch @ _dequantized(*call[f"w_{name}"], parts).mT)[experts, places]
        return product if call.get(f"bias_{name}") is None else product + call[f"bias_{name}"][experts]

    before, after = (factors, 1) if call.get("weights_on_input") else (1, factors)
    inner = formula(activation, linear(x[tokens] * before, "gate_up", 1 + activation.gated))
    return [torch.zeros_like(x).index_add_(0, tokens, linear(each(inner), "down", 1) * after) for each in roundings]


def _dequantized(data, scales, parts):
    (_, n, k), scales = data.shape, scales.float()
    if scales.shape[1] != n:
        scales = torch.cat([part.repeat_interleave(128, 1)[:, : n // parts] for part in scales.chunk(parts, 1)], 1)
        scales = scales.repeat_interleave(128, 2)[..., :k]
    return data.float() * scales


def through_fp8(x, dtype=torch.float32, ties=0):
    """By way of `dtype`. Ties round up, down or to even, as `ties` is 1, -1 or 0."""
    (rows, columns), x = x.shape, x.to(dtype)
    blocks = F.pad(x.float(), (0, -columns % 128)).view(rows, ceil_div(columns, 128), 128)
    scales = (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=2.0**-126)
    return ((blocks / scales * (1 + ties * 2**-20)).to(FP8).float() * scales).flatten(1)[:, :columns]


def check(y, call):
    """Each row is near the FP32 layer's, and the whole is much nearer to a layer that casts its activations too."""
    assert (y.shape, y.dtype) == (call["x"].shape, call["x"].dtype)
    # Two launches pass BF16 between them. That makes ties common, and the last bit of a scale decides them.
    by_bf16 = [partial(through_fp8, dtype=torch.bfloat16, ties=ties) for ties in (-1, 0, 1) if len(y) <= 16]
    exact, *rounded = in_fp32(call, lambda x: x, through_fp8, *by_bf16)
    errors, norms = (y - exact).norm(dim=1), exact.norm(dim=1)
    wrong = torch.where(~(errors <= ROW_TOLERANCE * norms))[0][:20]
    assert not len(wrong), f"of {len(y)} rows, {wrong.tolist()} are off by {(errors / norms)[wrong].tolist()}"
    error = min((y - each).norm() for each in rounded)
    assert error <= ROUNDED_TOLERANCE * exact.norm(), f"{len(y)} rows are off by {error / exact.norm():.4f}"


def run(call):
    check(y := deep_gemm.fp8_moe(**call), call)
    return y
