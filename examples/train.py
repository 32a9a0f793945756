"""Trains a small transformer to write Python, byte by byte, with the three GEMMs of each linear layer in FP8.

    python examples/train.py                                  # on the GPU if there is one
    python examples/train.py --dtype both --plot loss.png     # beside BF16, from the same weights and data
    python examples/train.py --experts 8                      # a mixture of experts in each block
    torchrun --nproc-per-node 8 examples/train.py             # data parallel

The text is the source of Python's own standard library. Every loss shown is that of one fixed, held-out batch.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import deep_gemm.nn

VOCABULARY = 256
HEAD_WIDTH = 64
TOP_K = 2
BALANCE = 0.01  # The weight of the loss that spreads tokens over the experts.
NOT_TEXT = {"site-packages", "dist-packages", "test", "encodings"}  # Not the standard library, or mostly tables.
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int  # For each rank.
    held_out: int
    learning_rate: float
    steps: int


SIZES = {
    "cuda": Size(width=512, layers=4, context=256, batch=64, held_out=512, learning_rate=1e-3, steps=300),
    "cpu": Size(width=128, layers=2, context=64, batch=8, held_out=16, learning_rate=3e-3, steps=30),
}


class Mixture(nn.Module):
    """SwiGLU experts, of which a router chooses `TOP_K` for each token."""

    def __init__(self, width: int, experts: int, fp8: bool) -> None:
        super().__init__()
        self.router, self.fp8 = nn.Linear(width, experts, bias=False), fp8
        self.gate_up = nn.Parameter(torch.randn(experts, 4 * width, width) / math.sqrt(3 * width))
        self.down = nn.Parameter(torch.randn(experts, width, 2 * width) / math.sqrt(6 * width))
        self.imbalance = torch.zeros(())  # Of the last batch. It is 1 if the experts share the tokens evenly.

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).float().softmax(dim=-1)
        weights, ids = scores.topk(min(TOP_K, len(self.down)))
        loads = torch.zeros_like(scores).scatter_(1, ids, 1 / ids.shape[1]).mean(dim=0)
        self.imbalance = len(self.down) * (loads * scores.mean(dim=0)).sum()
        experts = deep_gemm.nn.fp8_experts if self.fp8 else plain_experts
        return experts(tokens, self.gate_up, self.down, ids, weights).view_as(x)


def plain_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, slots = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], first).chunk(2, dim=-1)
        y.index_add_(0, tokens, (F.linear(F.silu(gate) * up, second) * weights[tokens, slots, None]).to(y.dtype))
    return y


class Block(nn.Module):
    def __init__(self, width: int, experts: int, fp8: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mlp = (
            Mixture(width, experts, fp8)
            if experts
            else nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """The rotary position embedding."""
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Transformer(nn.Module):
    def __init__(self, size: Size, experts: int, fp8: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size.width, experts, fp8) for _ in range(size.layers))
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, VOCABULARY)
        frequencies = torch.logspace(0, -4, HEAD_WIDTH // 2)
        self.register_buffer("angles", torch.outer(torch.arange(size.context), frequencies), persistent=False)

    def forward(self, passages: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it, and in training that of uneven experts."""
        with torch.autocast(passages.device.type, torch.bfloat16):
            x = self.embedding(passages[:, :-1].long())
            for block in self.blocks:
                x = block(x, self.angles)
            logits = self.head(self.norm(x))
        loss = F.cross_entropy(logits.float().flatten(0, 1), passages[:, 1:].flatten().long())
        mixtures = [layer for layer in self.modules() if isinstance(layer, Mixture) and torch.is_grad_enabled()]
        return loss + BALANCE * sum(layer.imbalance for layer in mixtures)


def read_passages(length: int) -> Tensor:
    """About 10 MB of source code, cut into rows of bytes and shuffled, the same way in every run."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for pattern in ("*.py", "*/*.py") for path in root.glob(pattern))
    text = bytearray().join(path.read_bytes() for path in files if path.parent.name not in NOT_TEXT)
    passages = torch.frombuffer(text, dtype=torch.uint8).unfold(0, length, length)
    return passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]


def train(dtype: str, size: Size, experts: int, steps: int, passages: Tensor) -> dict[int, float]:
    """Returns the held-out loss after some of the steps, the first and the last among them."""
    torch.manual_seed(0)
    model = Transformer(size, experts, dtype == "fp8").to(passages.device)
    if dtype == "fp8":
        deep_gemm.nn.convert(model, lambda name, _: name != "head")  # This is all that the linear layers take.
    replica = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # Warms up for a tenth of the run, and decays to zero.
        optimizer, lambda step: min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    held_out, passages = passages[: size.held_out], passages[size.held_out :]
    rows = torch.arange(size.batch, device=passages.device)
    losses = {}
    for step in tqdm(range(1, steps + 1), desc=dtype, unit="step", disable=RANK != 0):
        first_row = ((step - 1) * WORLD_SIZE + RANK) * size.batch
        replica(passages[(first_row + rows) % len(passages)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if RANK == 0 and (step in (1, steps) or step % max(5, steps // 20) == 0):
            with torch.no_grad():
                losses[step] = model(held_out).item()
            tqdm.write(f"{dtype} step {step} loss {losses[step]:.4f}")
    return losses


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    styles = {"fp8": {"color": "#2563eb", "linewidth": 2.5}, "bf16": {"color": "#f59e0b", "linestyle": "--"}}
    for dtype, losses in curves.items():
        label = f"{dtype.upper()}, ending at {losses[max(losses)]:.4f}"
        axes.plot(list(losses), list(losses.values()), label=label, **styles[dtype])
    axes.set(xlabel="step", ylabel="held-out loss (nats a byte)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, help="default: 300 on a GPU, 30 on a CPU")
    parser.add_argument("--experts", type=int, default=0, metavar="N", help="in each block; default: none")
    parser.add_argument("--dtype", choices=["fp8", "bf16", "both"], help="default: fp8, or both with --plot")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curves (needs matplotlib)")
    args = parser.parse_args()
    if args.device.partition(":")[0] not in SIZES:
        parser.error(f"--device is {args.device}, but must be cpu, cuda or cuda:N")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device is {args.device}, but torch sees no GPU")
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")
    if not 0 <= args.experts <= 1024:
        parser.error(f"--experts is {args.experts}, but must be from 0 to 1024")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    return args


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", device.index or 0)))
        device = torch.device("cuda", torch.cuda.current_device())
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    size = SIZES[device.type]
    passages = read_passages(size.context + 1).to(device)
    choice = args.dtype or ("both" if args.plot else "fp8")
    dtypes = ["fp8", "bf16"] if choice == "both" else [choice]
    curves = {dtype: train(dtype, size, args.experts, args.steps or size.steps, passages) for dtype in dtypes}

    if RANK == 0 and choice == "both":
        fp8, bf16 = (losses[max(losses)] for losses in curves.values())
        print(f"FP8 ends {fp8 / bf16 - 1:+.2%} from BF16")
    if RANK == 0 and args.plot:
        plot(curves, args.plot)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
