"""A layer of SwiGLU experts, with every rounding that the kernels make."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.reference.dense import BLOCK, gemm
from deep_gemm.reference.quantize import cast_to_fp8
from deep_gemm.reference.swiglu import quantize_swiglu


@torch.no_grad()
def moe(
    x: Tensor,
    gate_up: tuple[Tensor, Tensor],
    down: tuple[Tensor, Tensor],
    ids: Tensor,
    weights: Tensor,
    first_expert: int,
) -> Tensor:
    """`y[t]` is the sum over slots j of `weights[t, j]` times what expert `ids[t, j] - first_expert` makes of `x[t]`.

    A slot whose expert does not exist adds nothing. Each expert's output is rounded to BF16, and the sum is in FP32.
    """
    terms = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
    for expert, (w_gate_up, scale_gate_up, w_down, scale_down) in enumerate(zip(*gate_up, *down, strict=True)):
        tokens, slots = torch.where(ids.long() == first_expert + expert)
        if len(tokens):
            product, output = terms.new_empty((len(tokens), len(w_gate_up))), x.new_empty((len(tokens), len(w_down)))
            gemm(*cast_to_fp8(x[tokens], 1, BLOCK, use_ue8m0=False), w_gate_up, scale_gate_up, product)
            gemm(*quantize_swiglu(product), w_down, scale_down, output)
            terms[tokens, slots] = weights[tokens, slots, None].float() * output.float()

    y = terms.new_zeros(x.shape)
    for term in terms.unbind(dim=1):
        y += term
    return y.to(x.dtype)
