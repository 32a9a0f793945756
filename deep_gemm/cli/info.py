"""Show the GPU, compiler, cache, bundle and clients, and what is wrong with them."""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import deep_gemm
from deep_gemm._version import __version__
from deep_gemm.cli.cache import damaged_entries, describe
from deep_gemm.errors import JitError
from deep_gemm.integrations import clients
from deep_gemm.jit import bundle, choice, environment, key, store, toolchain
from deep_gemm.runtime import hardware

_LOW_SPACE = 2**20  # Bytes: room for only a few more kernels.
_CLIENT_CALLS = {
    clients.VLLM: "calls fp8_gemm_nt for block-FP8 dense layers, and fp8_moe for block-FP8 and MXFP4 experts",
    clients.SGLANG: "calls fp8_gemm_nt for block-FP8 dense layers and, with --moe-runner-backend deep_gemm, "
    "fp8_moe for block-FP8 and MXFP4 experts",
}


class Fact(NamedTuple):
    label: str
    text: str


class Problem(NamedTuple):
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It writes no file, and exits with status 0 even if it finds problems."


def run(args: argparse.Namespace) -> int:
    topics = _software, _gpus, _compilers, _kernels, _clients, _variables
    findings = [finding for topic in topics for finding in topic()]
    for fact in findings:
        if isinstance(fact, Fact):
            print(f"{fact.label:<10} {fact.text}")
    problems = [finding.text for finding in findings if isinstance(finding, Problem)]
    print("\nProblems:" if problems else "\nNo problems found.")
    for problem in problems:
        print("- " + problem.replace("\n", "\n  "))
    return 0


def _software() -> Iterator[Fact | Problem]:
    yield Fact("deep_gemm", f"{__version__} in {Path(deep_gemm.__file__).parent}")
    yield Fact("Python", f"{platform.python_version()}, torch {torch.__version__}")
    try:
        yield Fact("CUTLASS", key.cutlass_version())
    except JitError as error:
        yield Problem(str(error))


def _gpus() -> Iterator[Fact | Problem]:
    driver = toolchain.driver_version()
    yield Fact("driver", f"supports CUDA {toolchain.dotted(driver)}" if driver else "none")
    if not torch.cuda.is_available():
        reason = "this build of torch has no CUDA" if torch.version.cuda is None else "torch sees no GPU"
        yield Fact("GPU", "none")
        yield Problem(f"{reason}, so only the slow reference can run, on CPU tensors")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        yield Fact(f"GPU {index}", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}")
        if not hardware.gpu(index).is_hopper:
            yield Problem(f"GPU {index} is no Hopper. DG_ALLOW_REFERENCE=1 runs the slow reference on it")


def _compilers() -> Iterator[Fact | Problem]:
    for kind in "nvcc", "nvrtc":
        search = toolchain.search(kind)
        found = search.found
        yield Fact(kind, f"{toolchain.dotted(found.version)}, {found.path}" if found else "none usable")
        yield from (Fact("", f"passed over {reason}") for reason in search.rejected)
    try:
        chosen = choice.choose()
    except JitError as error:
        yield Problem(f"only prebuilt and cached kernels can run: {error}")
        return
    disabled = "" if environment.compiling_allowed() else ", but DG_JIT_DISABLE_COMPILE is set"
    yield Fact("compiler", f"{chosen.identity}{disabled}")
    yield from map(Problem, choice.problems(chosen))


def _kernels() -> Iterator[Fact | Problem]:
    if prebuilt := bundle.installed():
        yield from _folder("bundle", prebuilt.store)
        if prebuilt.problem:
            yield Problem(prebuilt.problem)
    else:
        yield Fact("bundle", f"none; to make one, run: {bundle.REBUILD_COMMAND}")

    for folder in store.read_only_stores():
        yield from _folder("read-only", folder)
        if not folder.entry_files():
            yield Problem(f"DG_JIT_READONLY_DIRS names {folder.root}, which has no kernels or cannot be read")

    if untrusted := store.cache_problem():
        yield Fact("cache", "none")
        yield Problem(untrusted)
    elif cache := store.writable_store():
        yield from _folder("cache", cache)
        nearest = next(path for path in (cache.root, *cache.root.parents) if os.access(path, os.F_OK))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield Problem(f"{cache.root} cannot be written, so each process compiles for itself")
        elif shutil.disk_usage(nearest).free < _LOW_SPACE:
            yield Problem(f"the disk that holds {cache.root} is full, so each process compiles for itself")


def _folder(label: str, folder: store.Store) -> Iterator[Fact | Problem]:
    yield Fact(label, describe(folder))
    if damaged := damaged_entries(folder):
        command = shlex.join(["python", "-m", "deep_gemm", "cache", "verify", "--dir", str(folder.root)])
        yield Problem(f"{len(damaged)} of the kernels in {folder.root} cannot be read. To see which, run: {command}")
    for identity in folder.toolchains():
        if objection := toolchain.driver_objection(store.toolchain_version(identity)):
            yield Problem(f"the kernels from {identity} in {folder.root} cannot run: {objection}")


def _clients() -> Iterator[Fact | Problem]:
    """From pip's records, since importing a client takes many seconds."""
    seen = []
    for client, calls in _CLIENT_CALLS.items():
        if version := clients.installed_version(client.package):
            try:
                client.check_loaded()
                client.check()
                clients.require(_has_hopper(), "there is no Hopper GPU")
            except clients.Declined as reason:
                calls = f"gets no layers from the plug-in: {reason}"
            seen.append(f"{client.name} {version} {calls}")
    if version := clients.installed_version("transformers"):
        loader = "deep_gemm.integrations.transformers.from_pretrained"
        seen.append(f"transformers {version} calls our kernels in a model loaded with {loader}")
    for index, text in enumerate(seen or ["none of vLLM, SGLang and transformers is installed"]):
        yield Fact("" if index else "clients", text)
    if clients.installed_version("sgl-deep-gemm"):
        yield Problem("sgl-deep-gemm owns the same folder as this package: uninstall both, then install one of them")


def _has_hopper() -> bool:
    return torch.cuda.is_available() and hardware.gpu(0).is_hopper


def _variables() -> Iterator[Fact | Problem]:
    settings = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith(("DG_", "NVCC_")))
    yield Fact("variables", " ".join(settings) or "none set")
