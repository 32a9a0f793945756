"""Lists of kernels, for building ahead of time."""

from __future__ import annotations

from collections.abc import Iterator

from deep_gemm.configs import dense, grouped, logits, moe, pack_scales, prenorm, quantize, repack
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.configs.thin import ThinConfig
from deep_gemm.configs.wide import WideConfig
from deep_gemm.jit.spec import KernelSpec


def all_specs() -> list[KernelSpec]:
    """Every kernel that any call can need."""
    gemms: tuple[ThinConfig | WideConfig, ...] = (
        *dense.THIN,
        *dense.WIDE,
        dense.BATCH_SUM,
        *grouped.M_GROUPED,
        *grouped.K_GROUPED,
    )
    others = logits, moe, pack_scales, prenorm, quantize, repack
    return [
        *(config.spec for config in gemms),
        grouped.GROUP_MAPS,
        *(s for family in others for s in family.all_specs()),
    ]


def buckets(max_m: int) -> Iterator[int]:
    """One M for each plan that calls with up to `max_m` rows use."""
    m = 0
    while m < max_m:
        yield (m := bucket(m + 1))


def specs_for_any_m(problem: Problem, max_m: int) -> list[KernelSpec]:
    """The kernels for problems that differ from this one in M alone."""
    return list(dict.fromkeys(dense.choose(problem._replace(m=m)).config.spec for m in buckets(max_m)))


def dense_specs(n: int, k: int, max_m: int) -> list[KernelSpec]:
    """What `fp8_gemm_nt` needs for an NxK weight with a 16-bit output, on a whole H100 SXM or H200."""
    return specs_for_any_m(Problem(max_m, n, k, epilogue="general" if n % 8 else "packed"), max_m)


def expert_specs(groups: int, n: int, k: int) -> list[KernelSpec]:
    """What the M-grouped calls need for `groups` NxK weights, however many rows they get."""
    problem = Problem(1, n, k, groups, epilogue="general" if n % 8 else "packed")
    return [config.spec for config in grouped.suitable(grouped.M_GROUPED, problem)]
