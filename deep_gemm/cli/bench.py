"""Check and time the kernels beside cuBLASLt, DeepGEMM, vLLM and Humming."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from deep_gemm._version import __version__
from deep_gemm.benchmark.cases import SUITES, Case
from deep_gemm.benchmark.measure import load_libraries, measure, warm_up
from deep_gemm.benchmark.results import OURS, Report
from deep_gemm.benchmark.table import LEGEND, format_suite
from deep_gemm.benchmark.timing import FULL, QUICK
from deep_gemm.errors import InputError
from deep_gemm.runtime import hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = f"{', '.join(SUITES)} (default: all)"
    add("--suites", nargs="+", action="extend", choices=SUITES, metavar="SUITE", help=suites)
    add("--shape", nargs=3, type=int, action="append", metavar=("M", "N", "K"), help="a dense GEMM; may be repeated")
    add("--peer", type=Path, metavar="DIR", help="a folder that holds DeepGEMM's deep_gemm/ package")
    add("--jobs", type=int, default=0, help="processes that compile first; saves minutes on DeepGEMM's first run")
    add("--compile-only", action="store_true", help="stop after that, having checked each result and timed nothing")
    add("--quick", action="store_true", help="time each case for about a quarter as long; figures are noisier")
    add("--json", type=Path, metavar="FILE", help="write every figure there, after each suite")
    add("--plot", type=Path, metavar="FILE", help="draw the results there (needs matplotlib)")
    add("--from-json", type=Path, metavar="FILE", help="show an earlier run instead of timing; needs no GPU")


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    if args.compile_only:
        _require_hopper()
        faults = _warm_up(args)
        for case, name, fault in faults:
            print(f"{case.kind} {case.label}: {name}: {fault}")
        return int(any(name == OURS for _, name, _ in faults))
    report = _recall(args) if args.from_json else _measure(args)
    if args.plot:
        from deep_gemm.benchmark.plot import save_plot

        save_plot(report, args.plot)
    return int(any(OURS in result.faults for result in report.results))


def _check_arguments(args: argparse.Namespace) -> None:
    """Finds now what would otherwise fail after a minute of timing."""
    for shape in args.shape or ():
        if min(shape) < 1:
            raise InputError(f"--shape is {' '.join(map(str, shape))}, but its sizes must be positive")
    if args.from_json and (args.shape or args.peer):
        raise InputError("--from-json times nothing, so it takes neither --shape nor --peer")
    if args.compile_only and (args.json or args.plot or args.from_json):
        raise InputError("--compile-only gives no figures, so it takes none of --json, --plot and --from-json")
    if args.peer and not (args.peer / "deep_gemm" / "__init__.py").is_file():
        raise InputError(f"--peer is {args.peer}, which holds no deep_gemm/__init__.py")
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path and not path.parent.is_dir():
            raise InputError(f"{flag} is {path}, but the folder {path.parent} does not exist")
        if path and path.is_dir():
            raise InputError(f"{flag} is {path}, which is a folder, but must name a file")
    if args.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise InputError("--plot needs matplotlib: pip install matplotlib")
        from deep_gemm.benchmark.plot import SUFFIXES

        if args.plot.suffix and args.plot.suffix.lower() not in SUFFIXES:
            raise InputError(f"--plot is {args.plot}, but must end in one of {', '.join(SUFFIXES)}")


def _recall(args: argparse.Namespace) -> Report:
    saved = Report.load(args.from_json)
    report = Report(saved.gpu, saved.software, [r for r in saved.results if not args.suites or r.suite in args.suites])
    if not report.results:
        held = ", ".join(saved.suites()) or "no results"
        raise InputError(f"{args.from_json} has none of the suites asked for; it has: {held}")
    _print_heading(report)
    for suite, results in report.suites().items():
        print(f"\n{format_suite(suite, results)}")
    if absent := [suite for suite in args.suites or () if suite not in saved.suites()]:
        print(f"\n{args.from_json} has no results for {', '.join(absent)}")
    if args.json:
        report.save(args.json)
    return report


def _require_hopper() -> str:
    """Returns the GPU's name."""
    gpu = hardware.current_gpu(start_cuda=True)
    if gpu is None or not gpu.is_hopper:
        found = "torch sees no GPU" if gpu is None else f"this one is an {gpu.name}"
        raise InputError(f"timing needs a Hopper GPU, and {found}; --from-json shows an earlier run without one")
    return gpu.name


def _suites(args: argparse.Namespace) -> dict[str, list[Case]]:
    suites = {name: SUITES[name] for name in args.suites or ([] if args.shape else SUITES)}
    if args.shape:
        suites["shapes"] = [Case("dense", *shape) for shape in args.shape]
    return suites


def _warm_up(args: argparse.Namespace) -> list[tuple[Case, str, str]]:
    """Fills every library's kernel cache from a pool of processes. Returns each fault, with its case and contender."""
    cases = [case for suite in _suites(args).values() for case in suite]
    with ProcessPoolExecutor(max(args.jobs, 1), multiprocessing.get_context("spawn")) as pool:
        results = tqdm(pool.map(partial(warm_up, peer=args.peer), cases), "compiling", len(cases), disable=None)
        return [(case, name, faults[name]) for case, faults in zip(cases, results, strict=True) for name in faults]


def _measure(args: argparse.Namespace) -> Report:
    gpu = _require_hopper()
    if args.jobs > 0:
        _warm_up(args)

    libraries, effort = load_libraries(args.peer), QUICK if args.quick else FULL
    report = Report(gpu, f"deep_gemm {__version__}, torch {torch.__version__}", [])
    _print_heading(report)
    for suite, cases in _suites(args).items():
        results = [measure(suite, case, libraries, effort) for case in tqdm(cases, suite, leave=False, disable=None)]
        print(f"\n{format_suite(suite, results)}", flush=True)
        report.results.extend(results)
        if args.json:
            report.save(args.json)  # A run that is cut short keeps the suites that it finished.
    return report


def _print_heading(report: Report) -> None:
    print(f"{report.gpu}; {report.software}\n{LEGEND}")
