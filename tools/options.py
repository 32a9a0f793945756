"""What each option of `fp8_gemm_nt` costs, as its time over the plain call's, back to back in a CUDA graph.

python tools/options.py
"""

from __future__ import annotations

from typing import Any

import torch

import deep_gemm
from deep_gemm.benchmark.problem import Call, Problem, cold_copies, random_operand
from deep_gemm.benchmark.timing import QUICK, time_in_stream

SHAPES = [(m, n, k) for m in (16, 128, 4096) for n, k in ((576, 7168), (4096, 7168), (7168, 2048))]


def time_options(m: int, n: int, k: int) -> dict[str, float]:
    (a, row_major), (b, scale_b) = random_operand(m, k, 1), random_operand(n, k, 128)
    scale_a, weights = deep_gemm.get_mn_major_tma_aligned_tensor(row_major), cold_copies(b)
    d, wide = torch.zeros(m, n, dtype=torch.bfloat16), torch.zeros(m, n)

    def call(scales: torch.Tensor = scale_a, out: torch.Tensor = d, n_major: bool = False, **options: Any) -> Call:
        operands = [weight.view(k, n).T for weight in weights] if n_major else weights
        return lambda i: deep_gemm.fp8_gemm_nt((a, scales), (operands[i], scale_b), out, **options)

    def batch_invariant(i: int) -> None:
        deep_gemm.use_deterministic_algorithms(True)
        calls["plain"](i)
        deep_gemm.use_deterministic_algorithms(False)

    calls = {
        "plain": call(),
        "batch-invariant": batch_invariant,
        "row-major scales": call(scales=row_major),
        "bias": call(bias=torch.randn(n)),
        "FP32 d": call(out=wide),
        "BF16 c": call(c=torch.zeros_like(d)),
        "N-major b": call(n_major=True),
    }
    for warm_up in calls.values():
        warm_up(0)
    return time_in_stream(calls, Problem({}, 2 * m * n * k, a.nbytes + b.nbytes + d.nbytes, len(weights)), QUICK)


def main() -> None:
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    for shape in SHAPES:
        seconds = time_options(*shape)
        plain = seconds.pop("plain")
        costs = ", ".join(f"{name} {time / plain:.2f}" for name, time in seconds.items())
        print(f"{'x'.join(map(str, shape))}: {plain * 1e6:.1f} us; {costs}", flush=True)


if __name__ == "__main__":
    main()
