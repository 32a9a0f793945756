"""Runs a layer of experts in FP8: whole, and then split between two expert-parallel ranks.

python examples/moe.py    # Qwen3-30B-A3B's layer on a GPU, and a small one on the CPU
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from deep_gemm import fp8_moe
from deep_gemm.utils import per_block_cast_to_fp8

TOKENS, TOP_K = 64, 8


def to_fp8(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The two tensors that a block-FP8 checkpoint holds."""
    data, scales = per_block_cast_to_fp8(weights.flatten(0, 1))
    return data.view(weights.shape), scales.unflatten(0, (len(weights), -1))


def bf16_layer(x: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w_down)):
        tokens, slots = torch.where(topk_ids == expert)
        gate, up = F.linear(x[tokens], w_gate_up[expert]).chunk(2, dim=1)
        y[tokens] += topk_weights[tokens, slots, None] * F.linear(F.silu(gate) * up, w_down[expert])
    return y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    experts, hidden, inner = (128, 2048, 768) if device == "cuda" else (16, 256, 128)
    torch.manual_seed(0)
    with torch.device(device):
        w_gate_up = torch.randn(experts, 2 * inner, hidden, dtype=torch.bfloat16) / hidden**0.5
        w_down = torch.randn(experts, hidden, inner, dtype=torch.bfloat16) / inner**0.5
        x = torch.randn(TOKENS, hidden, dtype=torch.bfloat16)
        scores, topk_ids = torch.randn(TOKENS, experts).topk(TOP_K)
    topk_weights = scores.softmax(dim=1)
    gate_up, down = to_fp8(w_gate_up), to_fp8(w_down)

    y = fp8_moe(x, gate_up, down, topk_ids, topk_weights)
    expected = bf16_layer(x, w_gate_up, w_down, topk_ids, topk_weights)
    print(f"{experts} experts on {device}: {(y - expected).norm() / expected.norm():.1%} from the BF16 layer")

    # Each rank holds half of the experts and skips the other ids. An all-reduce would add the two results.
    total = torch.zeros_like(expected)
    for first in (0, experts // 2):
        local_gate_up, local_down = ([part[first : first + experts // 2] for part in pair] for pair in (gate_up, down))
        place = {"first_expert": first, "total_experts": experts}
        total += fp8_moe(x, local_gate_up, local_down, topk_ids, topk_weights, **place)
    print(f"two ranks: {(total - y).norm() / total.norm():.1%} from the whole layer")


if __name__ == "__main__":
    main()
