"""Locks that keep threads and processes from compiling one kernel twice. They only save work: none guards a result."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from deep_gemm.jit.store import Store

DEADLINE_SECONDS = 60.0  # Far longer than a compile; a holder that takes longer is stuck.
_POLL_SECONDS = 0.05

_thread_locks: dict[Hashable, threading.Lock] = {}
_descriptors: set[int] = set()


def among_threads(subject: Hashable) -> threading.Lock:
    return _thread_locks.setdefault(subject, threading.Lock())


@contextmanager
def among_processes(store: Store | None, toolchain: str, key: str) -> Iterator[None]:
    """Runs the body in any case: without the lock if the file system refuses it or the deadline passes.

    The kernel drops the lock when its holder dies. The file is never deleted, or two processes could each lock
    their own file of that name.
    """
    with ExitStack() as cleanup:
        if store is not None:
            with suppress(OSError):
                path = store.lock_path(toolchain, key)
                store.make_folder(path.parent)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                _descriptors.add(descriptor)
                cleanup.callback(_release, descriptor)
                _acquire(descriptor)
        yield


def _acquire(descriptor: int) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)


def _release(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    # Closing alone would leave it locked while any forked process has a copy.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    with suppress(OSError):
        os.close(descriptor)


def _forget_parents_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    _thread_locks.clear()
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_forget_parents_locks)
