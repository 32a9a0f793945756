"""Turns a spec into machine code, with no cache involved."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass

from deep_gemm.errors import JitError
from deep_gemm.jit import choice, environment, key, processes
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.jit.toolchain import Toolchain
from deep_gemm.jit.worker import Job


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str  # The compiler's output, with ptxas's verbose report.
    ptx: str = ""  # Only when asked for.


def compile_spec(spec: KernelSpec, compiler: Toolchain | None = None, *, keep_ptx: bool = False) -> Compiled:
    """Compiles `spec`, by default with the compiler that the environment chooses."""
    compiler = compiler or choice.require()
    job = Job(
        kind=compiler.kind,
        compiler=str(compiler.path),
        source=spec.source(),
        flags=_flags(compiler),
        includes=[str(folder) for folder in (*key.include_folders(), *compiler.includes)],
        keep_ptx=keep_ptx,
        environment=dict(os.environ),
    )
    command = shlex.join([job["compiler"], *job["flags"], *(f"-I{folder}" for folder in job["includes"])])
    environment.report("DG_JIT_PRINT_COMPILER_COMMAND", f"compiling {spec.name}: {command}")
    environment.report("DG_JIT_DEBUG", f"source of {spec.name}:\n{job['source']}")
    try:
        result = processes.run_job(job)
    except OSError as error:
        raise JitError(f"could not run {compiler.identity} on {spec.name}: {error}") from error
    if not result["cubin"]:
        raise JitError(f"{compiler.identity} could not compile {spec.name}:\n{command}\n{result['log'].strip()}")
    return Compiled(result["cubin"], result["log"], result["ptx"].decode() if keep_ptx else "")


def _flags(compiler: Toolchain) -> list[str]:
    flags = [*key.common_flags(), *key.DIALECT_FLAGS[compiler.kind]]
    if compiler.kind == "nvrtc" and compiler.version >= (12, 8):
        # Saves the parsed headers, for every later source of this worker that starts with the same includes.
        flags += ["--pch", "--pch-dir=.", "--pch-verbose=false"]
    if compiler.kind == "nvrtc" and compiler.version >= (12, 9):
        # NVRTC's own cache would start CUDA, write to the home folder, and on a hit leave out ptxas's report.
        flags.append("--no-cache")
    return flags
