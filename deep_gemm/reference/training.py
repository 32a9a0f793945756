"""The steps that train experts, with every rounding that their kernels make. `nn/training/` says what each does.

Rows and blocks that belong to no expert may hold anything, here as there.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_gemm.configs.gemm import Activation
from deep_gemm.reference import swiglu
from deep_gemm.reference.dense import BLOCK, gemm
from deep_gemm.reference.m_grouped import aligned_spans
from deep_gemm.reference.moe import Weight
from deep_gemm.reference.quantize import cast_to_fp8


def sort(local: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys = torch.where((local >= 0) & (local < experts), local, experts).flatten()
    order = keys.argsort(stable=True)
    rows = torch.where(keys < experts, order.argsort(), -1).int().reshape(local.shape).clone()
    ends = keys.bincount(minlength=experts + 1)[:experts].cumsum(0).int()
    return rows, (order // max(local.shape[1], 1)).int(), weights.flatten()[order].float(), ends


def divide(offsets: Tensor, rows: int, count: int) -> tuple[Tensor, Tensor]:
    spans = list(aligned_spans(offsets, 1, rows))
    blocks = [(first, min(end - first, BLOCK)) for start, end in spans for first in range(start, end, BLOCK)]
    return offsets.new_tensor([end for _, end in spans]), offsets.new_tensor(blocks + [(0, 0)] * (count - len(blocks)))


def combine(outputs: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    y = outputs.new_zeros((len(rows), outputs.shape[1]), dtype=torch.float32)
    for slot, own in enumerate(rows.T):
        term = outputs[own].float() * (1 if weights is None else weights[:, slot, None].float())
        y += torch.where(own[:, None] >= 0, term, 0)
    return y.to(outputs.dtype)


def routing_gradient(dots: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    total = dots.new_zeros(len(dots))
    for part in dots.T:
        total += part
    return torch.where(rows >= 0, total[rows], 0).to(dtype)


def gather(x: Tensor, blocks: Tensor, sources: Tensor | None, factors: Tensor | None) -> tuple[Tensor, ...]:
    x = x if sources is None else x[sources.clamp(0, len(x) - 1)]
    weighted = x if factors is None else (x * factors[:, None]).bfloat16()
    return *_by_rows(x), *_by_columns(weighted, blocks)


def activate(pre: Tensor, constants: Activation) -> tuple[Tensor, Tensor]:
    return _by_rows(swiglu.activate(pre.float(), constants).bfloat16())


def activate_backward(
    pre: Tensor, grad: Tensor, blocks: Tensor, factors: Tensor, constants: Activation
) -> tuple[Tensor, ...]:
    activated, weighted = swiglu.activate(pre.float(), constants), grad * factors[:, None]
    grad_pre = torch.cat([_padded(weighted * slope) for slope in slopes(pre.float(), constants)], dim=1).bfloat16()
    dots = _padded(grad * activated).unflatten(1, (-1, BLOCK)).sum(2)
    columns = *_by_columns(grad_pre, blocks), *_by_columns(activated.bfloat16(), blocks)
    return *_by_rows(grad_pre), *columns, dots


def slopes(pre: Tensor, constants: Activation) -> tuple[Tensor, ...]:
    """An activation's derivatives by its gates, if it has any, and by its up values."""
    if not constants.gated:
        return (2 * pre.relu(),)
    (gate, up), (_, gate_limit, up_limit, output_limit, alpha, cubic, beta, soft_caps) = pre.chunk(2, dim=1), constants
    if soft_caps:
        of_gate, of_up, s = torch.tanh(gate / gate_limit), torch.tanh(up / up_limit), gate.sigmoid()
        left = gate_limit * of_gate * s
        return (s * (1 - of_gate**2) + left * (1 - s)) * (up_limit * of_up), left * (1 - of_up**2)
    g = gate.clamp(max=gate_limit)
    s = torch.sigmoid(g * (alpha + cubic * g * g))
    slope = (s + g * s * (1 - s) * (alpha + 3 * cubic * g * g)) * (up.clamp(-up_limit, up_limit) + beta)
    flat = (gate > gate_limit) | (g * s > output_limit)
    return slope.masked_fill(flat, 0), (g * s).clamp(max=output_limit).masked_fill(up.abs() > up_limit, 0)


def cast_weights(
    w: Tensor | Weight, parts: int, interleaved: bool, transposed: bool, data: Tensor, scales: Tensor
) -> None:
    """A frozen weight gets scales that are powers of two, times those of its blocks if it has any."""
    for expert in range(len(data)):
        matrix = w[expert] if isinstance(w, Tensor) else w.data[expert].float()
        if isinstance(w, Weight) and w.block_rows == 1:
            matrix = (matrix * w.scales[expert, :, :1].float()).bfloat16()
        outputs = (x[expert].chunk(parts, dim=int(transposed)) for x in (data, scales))
        for part, (to_data, to_scales) in enumerate(zip(*outputs, strict=True)):
            own = matrix[part::parts] if interleaved else matrix.chunk(parts)[part]
            values, factors = cast_to_fp8(_padded(own.T) if transposed else own, BLOCK, BLOCK, isinstance(w, Weight))
            if isinstance(w, Weight) and w.block_rows > 1:
                old = w.scales[expert].float().chunk(parts)[part]
                factors *= old.T if transposed else old
            to_data.copy_(values)
            to_scales.copy_(factors)


def product(a: Tensor, scale_a: Tensor, w: Weight, bias: Tensor | None, ends: Tensor, d: Tensor) -> None:
    for expert, (start, end) in enumerate(aligned_spans(ends, 1, len(a))):
        if start < end:
            d[start:end] = w.product(expert, a[start:end], scale_a[start:end], bias)


def weight_gradient(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor, ends: Tensor, d: Tensor) -> None:
    last = 0
    for expert, (start, end) in enumerate(aligned_spans(ends, 1, a.shape[1])):
        first, last = last, last + len(range(start, end, BLOCK))
        own = slice(first * BLOCK, last * BLOCK)
        gemm(a[:, own], scale_a[:, first:last], b[:, own], scale_b[:, first:last], d[expert], block_n=1)


def _padded(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % BLOCK))


def _by_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    return cast_to_fp8(_padded(x), 1, BLOCK, use_ue8m0=False)


def _by_columns(x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    tiles = x.new_zeros((len(blocks), BLOCK, x.shape[1]))
    for tile, (first, rows) in zip(tiles, blocks.tolist(), strict=True):
        tile[:rows] = x[first : first + rows]
    return cast_to_fp8(_padded(tiles.flatten(0, 1)).T, 1, BLOCK, use_ue8m0=False)
