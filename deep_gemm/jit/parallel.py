"""Many kernels at once: while the caller waits, or in the background. The threads only wait for worker processes."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import TypeVar

from deep_gemm.jit import environment, loader
from deep_gemm.jit.entry import Entry
from deep_gemm.jit.spec import KernelSpec

_T = TypeVar("_T")
OnDone = Callable[[KernelSpec], object]

# A compiler takes a few hundred megabytes, and a container may see many more cores than it has memory for.
_MOST_JOBS = 32
_MOST_BACKGROUND_JOBS = 16


def load_all(specs: Iterable[KernelSpec], jobs: int | None = None, on_done: OnDone | None = None) -> list[bytes]:
    """`load` of each spec, in parallel. `on_done(spec)` runs in the caller's thread as each one finishes."""
    return _map(loader.load, specs, jobs, on_done)


def build_all(specs: Iterable[KernelSpec], jobs: int | None = None, on_done: OnDone | None = None) -> list[Entry]:
    """Like `load_all`, but puts every kernel in the cache, even if a bundle has it or compiling is disabled."""
    return _map(loader.build, specs, jobs, on_done)


def compile_in_background(specs: Callable[[], Iterable[KernelSpec]]) -> None:
    """Returns at once; even `specs` is called later. `load` waits for a compile in progress, and jumps the queue."""
    if environment.compiling_allowed():
        _background.add([partial(_queue_specs, specs)])


def _map(
    function: Callable[[KernelSpec], _T], specs: Iterable[KernelSpec], jobs: int | None, on_done: OnDone | None
) -> list[_T]:
    pool = ThreadPoolExecutor(jobs or min(environment.cpu_count(), _MOST_JOBS), "deep_gemm-compile")
    try:
        futures = {pool.submit(function, spec): spec for spec in specs}
        for future in as_completed(futures):
            future.result()
            if on_done is not None:
                on_done(futures[future])
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


class _Background:
    """A queue served by daemon threads that end when it is empty. An executor's threads would hold up exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], object]] = deque()
        self._threads = 0

    def add(self, tasks: list[Callable[[], object]]) -> None:
        limit = environment.integer("DG_JIT_BACKGROUND_JOBS", min(environment.cpu_count(), _MOST_BACKGROUND_JOBS))
        if limit == 0:
            return
        with self._lock:
            self._tasks.extend(tasks)
            for _ in range(min(len(tasks), limit - self._threads)):
                try:
                    threading.Thread(target=self._serve, name="deep_gemm-background", daemon=True).start()
                except RuntimeError:  # The process may have no more threads, or is exiting.
                    return
                self._threads += 1

    def _serve(self) -> None:
        while task := self._next_task():
            try:
                task()
            except Exception as error:  # Nobody needs this kernel yet. Whoever comes to need it meets the error then.
                environment.report("DG_JIT_DEBUG", f"a background compile failed: {error}")

    def _next_task(self) -> Callable[[], object] | None:
        with self._lock:
            if self._tasks:
                return self._tasks.popleft()
            self._threads -= 1
            return None


def _queue_specs(specs: Callable[[], Iterable[KernelSpec]]) -> None:
    _background.add([partial(_build_if_missing, spec) for spec in specs()])


def _build_if_missing(spec: KernelSpec) -> None:
    if environment.compiling_allowed() and loader.find(spec) is None:
        loader.build(spec)


def _leave_queue_to_parent() -> None:
    global _background
    _background = _Background()


_background = _Background()
os.register_at_fork(after_in_child=_leave_queue_to_parent)
