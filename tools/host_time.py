"""Measures the host's time for one `fp8_gemm_nt` call, beside `torch._scaled_mm` with the same block scales, and
for one warm `fp8_moe` call.

It also times the linear layers, beside a BF16 `nn.Linear`.

    python tools/host_time.py

A warm call repeats its shape. A call with a new M has an M that the process has never used, as each prefill step does.
A plan serves a range of M; the unplanned run starts with none, so its mean includes making them all.
Kernels are loaded beforehand, and the GPU is drained between short rounds, so no call waits for room in its queue.
"""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import deep_gemm
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear
from deep_gemm.runtime import plan
from deep_gemm.utils import per_block_cast_to_fp8, per_token_cast_to_fp8

N, K, MAX_M, WARM_M = 4096, 7168, 8192, 128
ROUND = 32  # Calls between synchronisations.
Call = Callable[[], object]


class Operands:
    """Views of one activation for any M, with the scales dense and column-major, as both libraries take them."""

    def __init__(self) -> None:
        x, weight = (torch.randn(rows, K, dtype=torch.bfloat16, device="cuda") for rows in (MAX_M, N))
        self.a, self.scale_a = per_token_cast_to_fp8(x)
        self.b, self.scale_b = per_block_cast_to_fp8(weight)
        self.d = x.new_empty(MAX_M, N)

    def calls(self, m: int) -> dict[str, Call]:
        a, scale_a, d = self.a[:m], self.scale_a.as_strided((m, K // 128), (1, m)), self.d[:m]
        return {
            "deep_gemm": partial(deep_gemm.fp8_gemm_nt, (a, scale_a), (self.b, self.scale_b), d),
            "torch": partial(torch._scaled_mm, a, self.b.T, scale_a, self.scale_b.T, out_dtype=d.dtype, out=d),
        }


class Layers:
    """A frozen layer's forward pass, or both passes of a trained one."""

    def __init__(self, trained: bool) -> None:
        plain = torch.nn.Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(trained)
        ours: torch.nn.Module = FrozenFp8Linear(*per_block_cast_to_fp8(plain.weight.detach()))
        if trained:
            ours = Fp8Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16)
        self.layers, self.trained = {"deep_gemm": ours, "torch": plain}, trained

    def calls(self, m: int) -> dict[str, Call]:
        x, grad = (torch.randn(1, m, width, dtype=torch.bfloat16, device="cuda") for width in (K, N))

        def step(layer: torch.nn.Module) -> object:
            return torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

        x.requires_grad_(self.trained)
        return {
            name: partial(step, layer) if self.trained else partial(layer, x) for name, layer in self.layers.items()
        }


def microseconds(operands: Operands | Layers, ms: list[int]) -> dict[str, list[float]]:
    """Times one call for each M. The libraries take turns, a round at a time."""
    samples: dict[str, list[float]] = {"deep_gemm": [], "torch": []}
    for first in range(0, len(ms), ROUND):
        calls = [operands.calls(m) for m in ms[first : first + ROUND]]
        for name, times in samples.items():
            torch.cuda.synchronize()
            for call in [each[name] for each in calls]:
                start = time.perf_counter_ns()
                call()
                times.append((time.perf_counter_ns() - start) / 1e3)
    return samples


def report(title: str, samples: dict[str, list[float]]) -> None:
    for statistic in (statistics.mean, statistics.median):
        ours, theirs = (statistic(times) for times in samples.values())
        print(f"{title + ', ' + statistic.__name__:<26}{ours:12.2f}{theirs:19.2f}{ours / theirs:8.2f}")


def layer_microseconds(tokens: int, in_place: bool) -> list[float]:
    """Of warm calls of a small expert layer."""
    experts, top_k, hidden, inner = 32, 8, 1024, 256

    def weights(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        data, scales = per_block_cast_to_fp8(torch.randn(experts * n, k, device="cuda") / k**0.5)
        return data.view(experts, n, k), scales.view(experts, n // 128, k // 128)

    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    factors, ids = torch.rand(tokens, experts, device="cuda").topk(top_k)
    operands = x, weights(2 * inner, hidden), weights(hidden, inner), ids, factors
    call, times = partial(deep_gemm.fp8_moe, *operands, out=x if in_place else None), []
    for turn in range(2048):
        if turn % ROUND == 0:
            torch.cuda.synchronize()
        start = time.perf_counter_ns()
        call()
        times.append((time.perf_counter_ns() - start) / 1e3)
    return times[ROUND:]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a Hopper GPU, and torch sees none.")
    operands = Operands()

    # cuBLASLt takes only multiples of 4. A grid that is finer than any tile loads the kernels; the rest stay unseen.
    seen = [*range(4, 64, 4), *range(64, 256, 8), *range(256, MAX_M + 1, 16)]
    unseen = sorted(set(range(4, MAX_M, 4)) - set(seen))
    random.Random(0).shuffle(unseen)
    microseconds(operands, seen)

    print(f"Host microseconds a call on an {torch.cuda.get_device_name()}, N={N}, K={K}")
    print(f"{'':<26}{'deep_gemm':>12}{'torch._scaled_mm':>19}{'ratio':>8}")
    report("warm", microseconds(operands, [WARM_M] * 4096))
    report("new M", microseconds(operands, unseen[0::2]))
    plan.cache.clear()  # The kernels stay loaded.
    report("new M, unplanned", microseconds(operands, unseen[1::2]))

    print(f"\n{'fp8_moe, warm, median':<26}{'new output':>12}{'out=x':>19}")
    for tokens in (1, 64, 1024):
        new, in_place = (statistics.median(layer_microseconds(tokens, in_place)) for in_place in (False, True))
        print(f"{f'tokens={tokens}':<26}{new:12.2f}{in_place:19.2f}")

    print(f"\n{'':<26}{'deep_gemm':>12}{'nn.Linear':>19}{'ratio':>8}")
    for title, layers, m in ("frozen layer", Layers(trained=False), 1), ("training step", Layers(trained=True), WARM_M):
        microseconds(layers, [m] * ROUND)
        report(title, microseconds(layers, [m] * 1024))


if __name__ == "__main__":
    main()
