"""Seeded problems for the GEMMs that end in SwiGLU and for a whole layer of experts."""

import torch

import deep_gemm
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.tensors import FP8, Source, bits, blank


class SwiGlu:
    """The operands of `gemm`, a plain case of the same `form`: "dense", "ragged" or "masked"."""

    def __init__(self, device, form, sizes, inner, k):
        self.form = form
        if form == "dense":
            self.gemm = Dense(device, sum(sizes), 2 * inner, k)
        elif form == "ragged":
            self.gemm = Contiguous(device, "ragged", sizes, 2 * inner, k)
        else:
            self.gemm = Masked(device, sizes, max(sizes) + 10, 2 * inner, k)
        rows = self.gemm.a.shape[:-1]
        self.d, self.scale_d = blank((*rows, inner), FP8, device), blank((*rows, inner // 128), torch.float32, device)

    def launch(self):
        gemm = self.gemm
        operands = gemm.lhs, gemm.rhs, (self.d, self.scale_d)
        if self.form == "dense":
            deep_gemm.fp8_gemm_nt_swiglu(*operands)
        elif self.form == "ragged":
            deep_gemm.m_grouped_fp8_gemm_nt_ragged_swiglu(*operands, gemm.routing)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_masked_swiglu(*operands, gemm.routing, gemm.expected_m)

    def output(self):
        """Copies of the data and the scales, with poison in the rows that the call leaves alone."""
        for tensor in (self.d, self.scale_d):
            bits(tensor).fill_(-1)
        self.launch()
        return self.d.clone(), self.scale_d.clone()


class Layer:
    """The arguments of `fp8_moe`."""

    def __init__(self, device, tokens, experts=4, top_k=2, hidden=256, inner=128):
        source, generator = Source(device), torch.Generator().manual_seed(tokens)
        self.x = source.addend(torch.bfloat16, tokens, hidden) / 8
        self.gate_up, self.down = source.data(experts, 2 * inner, hidden), source.data(experts, hidden, inner)
        self.scale_gate_up = source.scales(experts, 2 * inner // 128, hidden // 128) / 16
        self.scale_down = source.scales(experts, hidden // 128, inner // 128) / 16
        scores = torch.rand(tokens, experts, generator=generator).to(device)
        self.weights, self.ids = scores.topk(top_k)

    def launch(self):
        gate_up, down = (self.gate_up, self.scale_gate_up), (self.down, self.scale_down)
        return deep_gemm.fp8_moe(self.x, gate_up, down, self.ids, self.weights)
