"""From a case to its result."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from deep_gemm.benchmark import bf16, einsum, gemms, logits, moe, mxfp4, prenorm, training
from deep_gemm.benchmark.cases import CASTS, Case
from deep_gemm.benchmark.problem import Call, Libraries, Problem
from deep_gemm.benchmark.results import OURS, Result
from deep_gemm.benchmark.timing import FULL, Effort, time_alone, time_in_stream

_PEER_MODULE = "deep_gemm_peer"  # Its own name is ours.

_BUILDERS: dict[str, Callable[[Case, Libraries], Problem]] = {
    "dense": gemms.dense,
    "contiguous": gemms.contiguous,
    "masked": gemms.masked,
    "ragged": gemms.ragged,
    "wgrad": gemms.wgrad,
    "k_grouped": gemms.k_grouped,
    "fine_blocks": gemms.fine_blocks,
    "mxfp4_dense": mxfp4.dense,
    "mxfp4_masked": mxfp4.masked,
    "mxfp4_contiguous": mxfp4.contiguous,
    "mxfp4_prepare": mxfp4.prepare,
    "bf16": bf16.dense,
    "bf16_contiguous": bf16.contiguous,
    "bf16_masked": bf16.masked,
    "bf16_k_grouped": bf16.k_grouped,
    "heads": einsum.heads,
    "transposed_heads": einsum.transposed_heads,
    "fp8_heads": einsum.fp8_heads,
    "skip_head_mid": einsum.skip_head_mid,
    "moe": moe.layer,
    "linear": training.linear,
    "experts": training.experts,
    "logits": logits.dense,
    "paged_logits": logits.paged,
    "prenorm": prenorm.prenorm,
    **dict.fromkeys(CASTS, training.cast),
}


def load_libraries(peer: Path | None) -> Libraries:
    """This library and, if `peer` is a folder that holds its `deep_gemm/`, DeepGEMM."""
    libraries = {OURS: importlib.import_module("deep_gemm")}
    if peer is not None:
        if _PEER_MODULE not in sys.modules:
            spec = importlib.util.spec_from_file_location(_PEER_MODULE, peer / "deep_gemm" / "__init__.py")
            assert spec is not None and spec.loader is not None
            sys.modules[_PEER_MODULE] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_PEER_MODULE])
        libraries["DeepGEMM"] = sys.modules[_PEER_MODULE]
    for library in libraries.values():
        if hasattr(library, "set_pdl"):
            library.set_pdl(True)  # As serving engines do.
    return libraries


def build(case: Case, libraries: Libraries, device: str) -> Problem:
    torch.manual_seed(case.draw(1)[0])
    with torch.device(device):
        return _BUILDERS[case.kind](case, libraries)


def check(problem: Problem) -> tuple[dict[str, Call], dict[str, str]]:
    """The contenders whose results are right, and what went wrong with the rest."""
    calls, faults = {}, {}
    for name, contender in problem.contenders.items():
        try:
            contender.check()
            calls[name] = contender.call
        except Exception as error:  # Each library refuses in its own way.
            faults[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return calls, faults


def warm_up(case: Case, peer: Path | None) -> dict[str, str]:
    """Runs each contender once, so that its kernels are in its cache, and returns the faults. Meant for a pool."""
    try:
        return check(build(case, load_libraries(peer), "cuda"))[1]
    except torch.OutOfMemoryError:
        return {"set-up": "out of GPU memory; use fewer --jobs"}
    finally:
        torch.cuda.empty_cache()


def measure(suite: str, case: Case, libraries: Libraries, effort: Effort = FULL) -> Result:
    """A wrong result is never timed."""
    problem = build(case, libraries, "cuda")
    calls, faults = check(problem)
    return Result(
        suite,
        case.label,
        problem.flops,
        problem.bytes,
        stream=time_in_stream(calls, problem, effort) if calls else {},
        alone=time_alone(calls, problem, effort) if calls else {},
        faults=faults,
        rival_share=problem.rival_share,
        saved_bytes=problem.saved_bytes,
        errors=problem.errors,
    )
