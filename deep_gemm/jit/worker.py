"""The process in which a compiler runs. It is started as a script, and imports only the standard library.

NVRTC compiles one program at a time in a process, and its precompiled header is valid only in the process that made
it: so parallel compiles need processes, and fast ones need those processes to stay. nvcc runs here too, because a
worker notices that its parent has died, however it died, and then stops the compile and removes its files.
"""

from __future__ import annotations

import ctypes
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypedDict

# nvcc hands paths to a shell, and splits its own options at commas.
_SAFE_PATH = re.compile(r"[\w./+-]+", re.ASCII)


class Job(TypedDict):
    kind: str  # "nvcc" or "nvrtc".
    compiler: str  # The program or the library.
    source: str
    flags: list[str]
    includes: list[str]
    keep_ptx: bool
    environment: dict[str, str]


class Result(TypedDict):
    cubin: bytes  # Empty if the compile failed.
    ptx: bytes
    log: str


def run_nvcc(job: Job) -> Result:
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        (folder / "kernel.cu").write_text(job["source"], encoding="utf-8")
        command = [job["compiler"], *job["flags"], "--cubin", "kernel.cu", "-o", "kernel.cubin"]
        for number, include in enumerate(job["includes"]):
            if _SAFE_PATH.fullmatch(include):
                command.append(f"-I{include}")
            else:
                (folder / f"include{number}").symlink_to(include)
                command.append(f"-Iinclude{number}")
        if job["keep_ptx"]:
            command.append("--keep")
        environment = job["environment"] | {"TMPDIR": str(folder.absolute())}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
        log = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode != 0:
            return Result(cubin=b"", ptx=b"", log=f"{log}\nnvcc exited with status {done.returncode}")
        ptx = (folder / "kernel.ptx").read_bytes() if job["keep_ptx"] else b""
        return Result(cubin=(folder / "kernel.cubin").read_bytes(), ptx=ptx, log=log)


def run_nvrtc(job: Job) -> Result:
    flags = [*job["flags"], *(f"-I{include}" for include in job["includes"])]
    result = _compile_with_nvrtc(job["compiler"], job["source"], flags)
    if result["cubin"] or "catastrophic" not in result["log"].lower() or "--pch" not in flags:
        return result
    # This is how NVRTC reports a precompiled header that is damaged, or that the disk has no room for.
    for header in Path().glob("*.pch"):
        header.unlink()
    return _compile_with_nvrtc(job["compiler"], job["source"], [flag for flag in flags if not flag.startswith("--pch")])


def describe_nvrtc(library: str) -> str:
    """Text with the full version, as `nvcc --version` words it. NVRTC tells its patch level only in PTX."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _open_nvrtc(library).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    result = _compile_with_nvrtc(library, "", ["--no-cache"] if (major.value, minor.value) >= (12, 9) else [])
    return result["log"] + result["ptx"].decode()


@cache
def _open_nvrtc(library: str) -> ctypes.CDLL:
    # NVRTC opens its other half by name, which the loader cannot find in a wheel unless it is loaded already.
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(library)


def _compile_with_nvrtc(library: str, source: str, flags: list[str]) -> Result:
    nvrtc = _open_nvrtc(library)
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            return Result(cubin=b"", ptx=b"", log=f"{log}\nNVRTC returned status {status}")
        return Result(cubin=fetch("CUBIN"), ptx=fetch("PTX").rstrip(b"\0"), log=log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def serve(connection: Connection, parent: int, idle_seconds: float | None) -> None:
    """Answers jobs until the parent hangs up or dies, or none has come for `idle_seconds`."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # Survives `_stop`'s first signal; compilers do not inherit this.
    usual = tempfile.gettempdir()
    scratch = tempfile.mkdtemp(prefix="deep_gemm-", dir=usual if _SAFE_PATH.fullmatch(usual) else "/tmp")
    os.chdir(scratch)  # NVRTC keeps its precompiled headers in the working folder.
    threading.Thread(target=_stop_with_parent, args=(connection, parent, scratch), daemon=True).start()
    try:
        with suppress(EOFError, ConnectionError):
            # If a cleaner of old files has taken the scratch folder, leave: the parent then starts a new worker.
            while connection.poll(idle_seconds) and Path(scratch).is_dir():
                connection.send(_answer(connection.recv()))
    finally:
        _stop(scratch)


def _answer(job: Job) -> Result:
    try:
        return run_nvcc(job) if job["kind"] == "nvcc" else run_nvrtc(job)
    except OSError as error:
        return Result(cubin=b"", ptx=b"", log=str(error))


def _stop_with_parent(connection: Connection, parent: int, scratch: str) -> None:
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    # A process forked by C code can keep the parent's end open, so also watch who the parent is.
    while not hang_up.poll(1000) and os.getppid() == parent:
        pass
    _stop(scratch)


def _stop(scratch: str) -> None:
    """This process leads a group of its own, which holds nvcc and all that nvcc starts."""
    os.killpg(os.getpid(), signal.SIGTERM)
    for _ in range(3):  # A dying compiler may still create a file.
        shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        print(describe_nvrtc(sys.argv[2]))
    else:
        serve(Connection(int(sys.argv[2])), parent=int(sys.argv[3]), idle_seconds=float(sys.argv[4]) or None)
