"""A layer of experts, with every rounding that its four launches make."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deep_gemm.configs.gemm import Activation
from deep_gemm.reference.dense import BLOCK, gemm
from deep_gemm.reference.quantize import cast_to_fp8
from deep_gemm.reference.swiglu import halves, quantize_activation


class Weight(NamedTuple):
    data: Tensor  # [experts, N, K]
    scales: Tensor  # For each block of K, or one for all of it.
    block_rows: int

    def product(self, expert: int, a: Tensor, scale_a: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
        """In FP32."""
        product = a.new_empty((len(a), self.data.shape[1]), dtype=torch.float32)
        scales = self.scales[expert].float().expand(-1, scale_a.shape[1])
        for b, scale_b, d in halves(self.data[expert], scales, product, gated):
            gemm(a, scale_a, b, scale_b, d, block_n=self.block_rows)
        return product if bias is None else product + bias[expert]


def local_experts(ids: Tensor, first_expert: int, expert_map: Tensor | None) -> Tensor:
    """Each id's place among the weights. For one that is skipped, it is out of their range."""
    ids = ids.long()
    if expert_map is None:
        return torch.where(ids >= first_expert, ids - first_expert, -1)
    known = (ids >= 0) & (ids < len(expert_map))
    return torch.where(known, expert_map[ids * known], -1)


@torch.no_grad()
def moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    experts: Tensor,
    weights: Tensor,
    activation: Activation,
    bias_gate_up: Tensor | None,
    bias_down: Tensor | None,
    weights_on_input: bool,
) -> Tensor:
    """`y[t]` is the sum over slots j of `weights[t, j]` times what expert `experts[t, j]` makes of `x[t]`.

    A slot whose expert does not exist adds nothing. Each expert's output is rounded to BF16, and the sum is in FP32.
    """
    terms = x.new_zeros((*experts.shape, x.shape[1]), dtype=torch.float32)
    for expert in experts[(experts >= 0) & (experts < len(down.data))].unique().tolist():
        tokens, slots = torch.where(experts == expert)
        factors = weights[tokens, slots, None].float()
        data, scales = cast_to_fp8(x[tokens], 1, BLOCK, use_ue8m0=False)
        scales = scales * factors if weights_on_input else scales
        inner = quantize_activation(gate_up.product(expert, data, scales, bias_gate_up, activation.gated), activation)
        output = down.product(expert, *inner, bias_down).bfloat16().float()
        terms[tokens, slots] = output if weights_on_input else factors * output

    y = terms.new_zeros(x.shape)
    for term in terms.unbind(dim=1):
        y += term
    return y.to(x.dtype)
