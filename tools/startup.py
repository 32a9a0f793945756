"""Measures start-up: a client's warm-up over every M on a cold and on a filled cache, and the time for one kernel.

    python tools/startup.py [--shape N K] [--max-m M] [--only warm-up|compilers]

Each warm-up runs in a new process with a private cache, and ignores any installed bundle. Its clock starts after the
import and the operands, and stops when the GPU is idle. DG_JIT_USE_NVRTC chooses its compiler.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import deep_gemm
from deep_gemm import jit
from deep_gemm.configs import catalog
from deep_gemm.jit import bundle, choice, environment, toolchain
from deep_gemm.jit.store import Store

KERNELS_TIMED = 4


def warm_up(cache: str, n: int, k: int, max_m: int, compile_mode: int) -> float:
    """Seconds to call every M from 1 to `max_m`, with row-major scales."""
    os.environ.update(DG_JIT_CACHE_DIR=cache, DG_JIT_READONLY_DIRS="")
    os.environ["DG_JIT_DISABLE_COMPILE"] = str(compile_mode)  # Proves that the filled cache lacks nothing.
    bundle.installed = lambda: None  # type: ignore[assignment]
    blocks = -(-k // 128)
    a, b = (torch.zeros(rows, k, dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn) for rows in (max_m, n))
    scale_a, scale_b = (torch.ones(rows, blocks, device="cuda") for rows in (max_m, -(-n // 128)))
    d = torch.empty(max_m, n, dtype=torch.bfloat16, device="cuda")
    deep_gemm.set_compile_mode(compile_mode)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for m in range(1, max_m + 1):
        deep_gemm.fp8_gemm_nt((a[:m], scale_a[:m]), (b, scale_b), d[:m])
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_warm_ups(n: int, k: int, max_m: int) -> None:
    print(f"Every M from 1 to {max_m} at N={n}, K={k}, with {choice.require().identity}:")
    with tempfile.TemporaryDirectory() as cache:
        for label, compile_mode in ("cold cache, launching", 0), ("filled cache, compile mode", 1):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds = process.submit(warm_up, cache, n, k, max_m, compile_mode).result()
            print(f"  {label:<28}{seconds:6.2f} s  ({len(Store(Path(cache)).entry_files())} kernels)", flush=True)


def time_compilers(n: int, k: int, max_m: int) -> None:
    specs = catalog.dense_specs(n, k, max_m)
    # A precompiled header serves the kernels of one template, so "later" is timed within each.
    templates = {spec.template: [other for other in specs if other.template == spec.template] for spec in specs}
    print("Seconds for one kernel, compiled alone:")
    for kind in "nvcc", "nvrtc":
        compiler = toolchain.search(kind).found
        if compiler is None:
            print(f"  {kind}: not found")
            continue
        for template, kernels in templates.items():
            first, *later = (_time_compile(spec, compiler) for spec in kernels[:KERNELS_TIMED])
            rest = f", later {statistics.median(later):.2f} (median of {len(later)})" if later else ""
            print(f"  {compiler.identity:<15}{template:<13}first {first:.2f}{rest}", flush=True)


def _time_compile(spec: jit.KernelSpec, compiler: toolchain.Toolchain) -> float:
    start = time.perf_counter()
    jit.compile_spec(spec, compiler)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs=2, type=int, default=(4096, 7168), metavar=("N", "K"))
    parser.add_argument("--max-m", type=int, default=16384, metavar="M")
    parser.add_argument("--only", choices=("warm-up", "compilers"), help="the compilers' part needs no GPU")
    args = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if args.only != "compilers" and not has_gpu:
        parser.error("the warm-ups need a GPU; `--only compilers` does not")
    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, {environment.cpu_count()} cores")
    n, k = args.shape
    if args.only != "compilers":
        time_warm_ups(n, k, args.max_m)
    if args.only != "warm-up":
        time_compilers(n, k, args.max_m)


if __name__ == "__main__":
    main()
