"""Compile kernels ahead of time, in parallel and with no GPU."""

from __future__ import annotations

import argparse
import shlex
import time
from pathlib import Path

from tqdm import tqdm

from deep_gemm import jit
from deep_gemm.cli.model_config import unused_families
from deep_gemm.configs import catalog
from deep_gemm.errors import InputError, JitError
from deep_gemm.jit import bundle, choice
from deep_gemm.jit.entry import Entry
from deep_gemm.jit.store import Store, writable_store

_ANY_M = 2**31 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to compile (any combination)")
    what.add_argument("--all", action="store_true", help="every shape-independent kernel; with these no call compiles")
    what.add_argument(
        "--shape",
        nargs=2,
        type=_positive,
        action="append",
        default=[],
        metavar=("N", "K"),
        help="the kernels for one NxK weight; may be repeated",
    )
    what.add_argument(
        "--model",
        type=Path,
        action="append",
        default=[],
        metavar="CONFIG",
        help="the kernels that serve a Hugging Face config.json, or its folder; may be repeated",
    )
    parser.add_argument(
        "--tp", type=_positive, metavar="N", help="the GPUs that --model is split over; its kernels serve any split"
    )
    parser.add_argument(
        "--max-m",
        type=_positive,
        default=_ANY_M,
        metavar="M",
        help="the most rows in a call, for --shape (default: any)",
    )
    parser.add_argument("--wheel", type=Path, metavar="DIR", help="also pack the kernels as a package, into DIR")
    parser.add_argument("-j", "--jobs", type=_positive, help="compiles at a time (default: one a core, up to 32)")


def run(args: argparse.Namespace) -> int:
    specs = _chosen_specs(args)
    compiler = choice.require()
    if args.wheel:
        args.wheel.mkdir(parents=True, exist_ok=True)  # A bad folder shows now, and not after minutes of compiling.
    start = time.perf_counter()
    with tqdm(total=len(specs), desc=compiler.identity, unit="kernel") as progress:
        entries = jit.build_all(specs, args.jobs, on_done=lambda _: progress.update())
    summary = f"{len(entries)} kernels ready in {time.perf_counter() - start:.1f} s"
    if args.wheel:
        wheel = bundle.write_wheel(entries, args.wheel)
        print(f"{summary}. To install them, run: pip install {shlex.quote(str(wheel))}")
    else:
        print(f"{summary}, in {_cache_holding(entries).root}")
    return 0


def _chosen_specs(args: argparse.Namespace) -> list[jit.KernelSpec]:
    if args.tp and not args.model:
        raise InputError("--tp says how a model is split, so it needs --model")
    if not (args.all or args.shape or args.model):
        raise InputError("say what to compile: --all, --shape N K or --model config.json")
    specs = list(catalog.all_specs()) if args.all else []
    for model in args.model:
        unused = unused_families(model)
        families = [family for family in catalog.FAMILIES if family not in unused]
        print(f"Kernel families for {model}: {', '.join(families)}", flush=True)
        specs += [spec for family in families for spec in catalog.FAMILIES[family]]
    for n, k in args.shape:
        specs += catalog.dense_specs(n, k, args.max_m)
    return list(dict.fromkeys(specs))


def _cache_holding(entries: list[Entry]) -> Store:
    """A running program shrugs off a cache that it cannot write, but here filling it was the whole point."""
    cache = writable_store()
    if cache is None or not all(cache.read(entry.toolchain, entry.name, entry.key) for entry in entries):
        raise JitError("the kernels were compiled, but could not be saved. Set DG_JIT_CACHE_DIR to a writable folder")
    return cache


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)
