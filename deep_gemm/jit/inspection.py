"""The variables that show or check a kernel's code."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from deep_gemm.errors import JitError
from deep_gemm.jit import environment, places, processes
from deep_gemm.jit.entry import Entry
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.jit.store import Store


def wants(listing: str) -> bool:
    """Whether to keep the "PTX" or the "SASS"."""
    return environment.enabled(f"DG_JIT_DUMP_{listing}") or environment.enabled("DG_JIT_DUMP_ASM")


def inspect(entry: Entry) -> None:
    """An entry keeps ptxas's report, so this treats a cached kernel like a new one."""
    environment.report("DG_JIT_PTXAS_VERBOSE", f"{entry.name}, from {entry.toolchain}:\n{entry.log.strip()}")
    if environment.enabled("DG_JIT_PTXAS_CHECK") and re.search(r"\b[1-9]\d* bytes (stack frame|spill)", entry.log):
        raise JitError(f"{entry.name} uses local memory, which DG_JIT_PTXAS_CHECK forbids:\n{entry.log.strip()}")


def lacks_dumps(store: Store | None, entry: Entry) -> bool:
    """Whether a listing is asked for that compiling `entry` again would add."""
    return store is not None and any(
        wants(listing) and not _dump_path(store, entry, listing).exists() for listing in ("PTX", "SASS")
    )


def write_dumps(store: Store, spec: KernelSpec, entry: Entry, ptx: str) -> None:
    """Puts the listings that were asked for, and the source, beside the entry."""
    listings = {"PTX": ptx, "SASS": _disassemble(entry.cubin) if wants("SASS") else ""}
    if any(listings.values()):
        for listing, text in (listings | {"CU": spec.source()}).items():
            if text:
                store.write(_dump_path(store, entry, listing), text.encode())


def _dump_path(store: Store, entry: Entry, listing: str) -> Path:
    return store.path(entry.toolchain, entry.name, entry.key, f".{listing.lower()}")


def _disassemble(cubin: bytes) -> str:
    nvdisasm = places.find_tool("nvdisasm")
    if nvdisasm is None:
        environment.warn_once("dumping SASS needs nvdisasm on PATH; `pip install nvidia-cuda-nvdisasm` brings one")
        return ""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return processes.output_of((nvdisasm, "--print-code", "--print-line-info", file.name))
