"""Lists of kernels, for building ahead of time."""

from __future__ import annotations

from collections.abc import Iterator

from deep_gemm.configs import (
    dense,
    epilogues,
    experts,
    group_maps,
    grouped,
    logits,
    pack_scales,
    prenorm,
    prepare_mxfp4,
    quantize,
    repack,
    schedulers,
    training,
)
from deep_gemm.configs.experts.layer import OWN_PLANS, Layer
from deep_gemm.configs.formats import FP8, FP8_32X32, FP8_PER_ROW, MXFP4, Formats
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.launch import Launch, Limits, Step
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.jit.spec import KernelSpec

_GROUPED: tuple[GemmConfig, ...] = (*grouped.SWAP_AB, *grouped.GATHERING, *grouped.M_GROUPED, *grouped.K_GROUPED)


def _in(formats: Formats, configs: tuple[GemmConfig, ...]) -> list[KernelSpec]:
    return [config.spec for config in configs if config.formats == formats]


# Each holds every kernel that its kind of call can need, whatever the shapes and settings.
FAMILIES: dict[str, list[KernelSpec]] = {
    "casts": [*quantize.all_specs(), *repack.all_specs(), *pack_scales.all_specs(), schedulers.ZERO_COUNTER],
    "fp8": _in(FP8, dense.CONFIGS),
    "fp8_per_row": [*_in(FP8_PER_ROW, dense.CONFIGS + _GROUPED), group_maps.SPEC],
    "fp8_32x32": _in(FP8_32X32, dense.CONFIGS),
    "bf16": [*(config.spec for config in dense.CONFIGS + _GROUPED if not config.formats.scaled), group_maps.SPEC],
    "experts": [*_in(FP8, _GROUPED), *_in(FP8_PER_ROW, grouped.K_GROUPED), *experts.all_specs(), *training.all_specs()],
    "mxfp4": [*_in(MXFP4, dense.CONFIGS + _GROUPED), prepare_mxfp4.SPEC],
    "logits": logits.all_specs(),
    "prenorm": prenorm.all_specs(),
}


def all_specs() -> list[KernelSpec]:
    """Every kernel that any call can need."""
    return list(dict.fromkeys(spec for family in FAMILIES.values() for spec in family))


def buckets(max_m: int) -> Iterator[int]:
    """One M for each plan that calls with up to `max_m` rows use."""
    m = 0
    while m < max_m:
        yield (m := bucket(m + 1))


def specs_for_any_m(problem: Problem, max_m: int) -> list[KernelSpec]:
    """The kernels for dense problems that differ from this one in M alone."""
    return list(dict.fromkeys(dense.choose(problem._replace(m=m)).config.spec for m in buckets(max_m)))


def specs_of(steps: list[Step]) -> list[KernelSpec]:
    return [step.spec for step in steps if isinstance(step, Launch)]


def specs_for_any_tokens(layer: Layer, limits: Limits, max_tokens: int) -> list[KernelSpec]:
    """The kernels for expert layers that differ from this one in their tokens alone."""
    counts = layer.max_tokens, *range(1, OWN_PLANS + 1), *buckets(max_tokens)
    plans = (experts.plan(layer._replace(max_tokens=count), limits)[1] for count in counts)
    return list(dict.fromkeys(spec for steps in plans for spec in specs_of(steps)))


def dense_specs(n: int, k: int, max_m: int) -> list[KernelSpec]:
    """What `fp8_gemm_nt` needs for an NxK weight with a 16-bit output, on a whole H100 SXM or H200."""
    epilogue = epilogues.STAGED_32 if n % 8 else epilogues.STAGED_16
    return specs_for_any_m(Problem(max_m, n, k, epilogue=epilogue), max_m)
