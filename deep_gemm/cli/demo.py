"""Multiply two matrices in FP8, check the result and time it."""

from __future__ import annotations

import argparse
import time
import warnings

import torch

from deep_gemm import jit
from deep_gemm.benchmark.problem import GEMM_TOLERANCE, check_rows, exact_product
from deep_gemm.configs.catalog import dense_specs
from deep_gemm.ops.gemm.dense import fp8_gemm_nt
from deep_gemm.ops.quantize import per_block_cast_to_fp8, per_token_cast_to_fp8
from deep_gemm.runtime import hardware
from deep_gemm.runtime.device import ReferenceWarning
from deep_gemm.testing import bench

_GPU_SHAPE = 4096, 4096, 7168
_CPU_SHAPE = 128, 512, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options: `bench` has them."""


def run(args: argparse.Namespace) -> int:
    gpu = hardware.current_gpu(start_cuda=True)
    if gpu is not None and gpu.is_hopper:
        print(f"Running on an {gpu.name}.")
        _multiply(*_GPU_SHAPE, device="cuda")
        return 0

    print("There is no Hopper GPU here, so the real kernel is only compiled, and the plain-PyTorch reference computes.")
    _compile(*_GPU_SHAPE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReferenceWarning)  # Just said.
        _multiply(*_CPU_SHAPE, device="cpu")
    return 0


def _compile(m: int, n: int, k: int) -> None:
    spec = dense_specs(n, k, m)[-1]
    start = time.perf_counter()
    cubin = jit.compile_spec(spec).cubin
    print(f"  compiled    {spec.name}: {len(cubin) / 1e3:.0f} kB for Hopper, in {time.perf_counter() - start:.1f} s")


def _multiply(m: int, n: int, k: int, device: str) -> None:
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
    a, b = per_token_cast_to_fp8(x, column_major_scales=True), per_block_cast_to_fp8(weight)
    d = x.new_full((m, n), torch.nan)

    start = time.perf_counter()
    fp8_gemm_nt(a, b, d)
    first_call = time.perf_counter() - start
    print(f"  multiplied  fp8_gemm_nt with M={m}, N={n}, K={k}")

    error = check_rows(d, exact_product(a, b))
    print(f"  checked     every row against FP32: the worst is off by {error:.1e}, and {GEMM_TOLERANCE:.0e} would pass")

    if device == "cpu":
        print(f"  timed       {first_call * 1e3:.1f} ms for the reference, which says nothing of the kernel's speed")
        return
    fp8 = bench(lambda: fp8_gemm_nt(a, b, d), num_tests=50, high_precision=True)
    bf16 = bench(lambda: torch.mm(x, weight.T, out=d), num_tests=50, high_precision=True)
    print(f"  timed       {fp8 * 1e6:.0f} us, {2e-12 * m * n * k / fp8:.0f} TFLOPS: {bf16 / fp8:.2f}x torch's BF16")
    print(f"The first call, which finds or compiles the kernel, took {first_call:.2f} s.")
    print("For more shapes and rivals: python -m deep_gemm bench")
