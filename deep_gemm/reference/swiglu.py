"""The activation between an expert's two GEMMs, and the cast that follows it."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.gemm import Activation
from deep_gemm.configs.params import LayoutKind
from deep_gemm.reference import m_grouped
from deep_gemm.reference.dense import BLOCK, gemm
from deep_gemm.reference.quantize import cast_to_fp8


def activated_gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    d: Tensor,
    scale_d: Tensor,
    constants: Activation,
    block_n: int,
    layout: Tensor | None,
    kind: LayoutKind | None,
) -> None:
    """A dense GEMM or, with a `layout`, a masked or ragged one, whose live rows go through `quantize_activation`."""
    product = d.new_zeros(*d.shape[:-1], b.shape[-2], dtype=torch.float32)
    rows = torch.arange(d.shape[-2], device=d.device)
    for half in halves(b, scale_b, product, constants.gated):
        if layout is None or kind is None:
            gemm(a, scale_a, *half, block_n=block_n)
            live = rows >= 0
        else:
            m_grouped.in_any_form(a, scale_a, *half, layout, kind)
            live = rows < (layout[:, None] if kind == LayoutKind.COUNTS else layout.max())
    data, scales = quantize_activation(product[live], constants)
    d.view(torch.uint8)[live], scale_d[live] = data.view(torch.uint8), scales


def activate(product: Tensor, constants: Activation) -> Tensor:
    """The activation of an FP32 `product` `[rows, N]`, whose gates come first."""
    if not constants.gated:
        return product.relu().square()
    gate, up = product.chunk(2, dim=1)
    gate_limit, up_limit = constants.gate_limit, constants.up_limit
    if constants.soft_caps:
        return gate_limit * torch.tanh(gate / gate_limit) * gate.sigmoid() * (up_limit * torch.tanh(up / up_limit))
    gate = gate.clamp(max=gate_limit)
    swish = gate * torch.sigmoid(gate * (constants.cubic * gate * gate + constants.alpha))
    return swish.clamp(max=constants.output_limit) * (up.clamp(-up_limit, up_limit) + (constants.beta or -0.0))


def quantize_activation(product: Tensor, constants: Activation) -> tuple[Tensor, Tensor]:
    """The same in 1x128 blocks of FP8."""
    return cast_to_fp8(activate(product, constants), 1, BLOCK, use_ue8m0=False)


def halves(b: Tensor, scale_b: Tensor, product: Tensor, gated: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The gate's part of each and then the up's, since their rows each start a block of scales."""
    parts = 1 + gated
    return list(zip(b.chunk(parts, -2), scale_b.chunk(parts, -2), product.chunk(parts, -1), strict=True))
