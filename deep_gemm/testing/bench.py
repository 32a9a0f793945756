"""Timing one function on the GPU."""

from __future__ import annotations

import contextlib
import os
import re
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.profiler import DeviceType

_FLUSH_BYTES = 256 << 20  # Five times Hopper's L2.
_FLUSH_KERNEL = re.compile(r"reduce_kernel<.*complex<float>")  # Its odd dtype tells it from a caller's own sums.
_HEAD_START_CYCLES = 20_000_000  # About 10 ms.


class Span(NamedTuple):
    """One kernel or copy on the GPU's clock, in seconds."""

    name: str
    start: float
    end: float


def flush_l2() -> None:
    """Evicts everything by reading: a write would leave dirty lines, for the next kernel to pay for."""
    torch.empty(_FLUSH_BYTES // 8, dtype=torch.complex64, device="cuda").sum()


def mean_seconds(fn: Callable[[], object], repeats: int) -> float:
    """The mean time of back-to-back calls, between two CUDA events."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def profile_spans(fn: Callable[[], object], trace_path: str | None = None) -> list[Span]:
    """What the GPU ran during `fn`, in order of starting."""
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")  # Its advice on schedules, which we do not use.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            fn()
            torch.cuda.synchronize()
    if trace_path is not None:
        profile.export_chrome_trace(trace_path)
    events = [event for event in profile.events() or () if event.device_type == DeviceType.CUDA]
    spans = [Span(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events]
    return sorted(spans, key=lambda span: span.start)


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """Mean seconds a call. `high_precision` queues the calls behind a long kernel, which hides the host's time."""
    flush_l2()
    for _ in range(num_warmups):
        fn()
    if high_precision:
        torch.cuda._sleep(_HEAD_START_CYCLES)
    return mean_seconds(fn, num_tests)


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Mean profiled seconds of the kernel whose name contains the string, or 0 if none does. A tuple gives a tuple.

    Several kernels that match one string raise AssertionError, unless `with_multiple_kernels`. `barrier` lines ranks
    up before each call. With `DG_USE_NVIDIA_TOOLS=1` another profiler owns the GPU, so nothing runs and times are 1.
    """
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    if os.environ.get("DG_USE_NVIDIA_TOOLS", "0") not in ("", "0"):
        times = (1.0,) * len(names)
    else:
        fn()  # Compiles, outside the profile.
        with _silence() if suppress_kineto_output else contextlib.nullcontext():
            spans = profile_spans(lambda: _repeat(fn, num_tests, flush_l2, barrier), trace_path)
        times = tuple(mean_duration(spans, name, with_multiple_kernels) for name in names)
    return times[0] if isinstance(kernel_names, str) else times


def mean_duration(spans: Iterable[Span], name: str, allow_several: bool) -> float:
    matches = [span for span in spans if name in span.name and not _FLUSH_KERNEL.search(span.name)]
    kernels = sorted({span.name for span in matches})
    if len(kernels) > 1 and not allow_several:
        raise AssertionError(f"bench_kineto: {name!r} matches several kernels: {', '.join(kernels)}")
    return statistics.fmean(span.end - span.start for span in matches) if matches else 0.0


def _repeat(fn: Callable[[], object], repeats: int, cold: bool, barrier: Callable[[], object] | None) -> None:
    for _ in range(repeats):
        if cold:
            flush_l2()
        if barrier is not None:
            torch.cuda._sleep(_HEAD_START_CYCLES)
            barrier()
        fn()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Discards standard output and error by file descriptor, since the profiler prints from C++."""
    sys.stdout.flush()
    sys.stderr.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as null:
            for descriptor in originals:
                os.dup2(null.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
