"""Starts the JIT's child processes, safely for fork and exit, and keeps the compile workers for reuse."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deep_gemm.jit.worker import Job, Result

# -S skips site-packages, so a worker starts in milliseconds; -B keeps it from writing bytecode.
WORKER_COMMAND = (sys.executable, "-S", "-B", str(Path(__file__).absolute().with_name("worker.py")))

# One worker stays, with its precompiled headers. Those that a burst of compiles added give their memory back.
SPARE_IDLE_SECONDS = 30
_PROBE_SECONDS = 60

# A fork waits for this lock. Otherwise its child could inherit a pipe that `Popen` is waiting to see closed.
_lock = threading.RLock()
_workers: list[_Worker] = []
_exiting = False


class _Worker:
    def __init__(self, idle_seconds: float) -> None:
        self.busy = True
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*WORKER_COMMAND, "serve", str(theirs.fileno()), str(os.getpid()), str(idle_seconds)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stays = idle_seconds == 0

    def hang_up(self) -> None:
        """Makes the worker end its compile and remove its files. Closing would not, while another thread reads."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)

    def discard(self) -> None:
        with _lock:
            _workers.remove(self)
            self.hang_up()
            self.connection.close()
        self.wait()

    def kill_leftovers(self) -> None:
        """A worker that was killed leaves its compiler running. Until we reap it, its id names no other group."""
        with _lock, suppress(OSError):
            if not _exiting:
                os.killpg(self.process.pid, signal.SIGKILL)


def run_job(job: Job) -> Result:
    """Runs `job` in an idle worker or a new one. Any number of threads may call this at once."""
    # A worker may be retiring just as the job is sent, or may have been killed: that earns a second try.
    for reuse in True, False:
        worker = _take_worker(reuse)
        try:
            worker.connection.send(job)
            result: Result = worker.connection.recv()
        except (EOFError, OSError):
            worker.kill_leftovers()
            worker.discard()
        except BaseException:
            worker.discard()
            raise
        else:
            worker.busy = False
            return result
    raise OSError("the compiler's process died, twice; is the machine out of memory?")


def output_of(command: tuple[str, ...]) -> str:
    """What a short command prints, whether or not it succeeds."""
    with _lock:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        return process.communicate(timeout=_PROBE_SECONDS)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return f"no answer in {_PROBE_SECONDS} s"


def _take_worker(reuse: bool) -> _Worker:
    with _lock:
        if _exiting:
            raise OSError("the interpreter is exiting")
        # An idle worker has nothing to say, unless it has retired.
        for retired in [worker for worker in _workers if not worker.busy and worker.connection.poll()]:
            retired.discard()
        for worker in _workers:
            if reuse and not worker.busy:
                worker.busy = True
                return worker
        _workers.append(_Worker(SPARE_IDLE_SECONDS if any(worker.stays for worker in _workers) else 0))
        return _workers[-1]


@atexit.register
def _stop_workers() -> None:
    global _exiting
    with _lock:
        _exiting = True
        for worker in _workers:
            worker.hang_up()
        for worker in _workers:
            worker.wait()


def _disown_workers() -> None:
    """A forked child starts workers of its own."""
    global _lock
    _lock = threading.RLock()
    for worker in _workers:
        worker.connection.close()
        worker.process.poll()  # Learns that it is not this process's child, and so never warns about it.
    _workers.clear()


os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_disown_workers
)
