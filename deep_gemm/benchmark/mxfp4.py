"""MXFP4 weights beside our own FP8 on the same shapes, and their preparation beside a plain copy."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from deep_gemm.benchmark import gemms
from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import (
    BLOCK,
    Call,
    Contender,
    Libraries,
    Problem,
    checked,
    cold_copies,
    gaussian,
    random_operand,
)
from deep_gemm.benchmark.results import OURS
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4
from deep_gemm.ops.quantize import Quantized
from deep_gemm.reference.mxfp4 import GROUP
from deep_gemm.testing import assert_bitwise_equal
from deep_gemm.utils import cast_back_from_fp4, cast_back_from_fp8, per_token_cast_to_fp4
from deep_gemm.utils import get_mn_major_tma_aligned_tensor as column_major

_FP8 = "FP8"


def dense(case: Case, libraries: Libraries) -> Problem:
    ours = libraries[OURS]
    fp8 = gemms.dense(case, {OURS: ours})
    a, b = random_operand(case.m, case.k, 1), _random_weight(case)
    lhs, d = (a[0], column_major(a[1])), torch.empty(case.m, case.n, dtype=torch.bfloat16)
    weights = [prepare_mxfp4(*b) for _ in range(fp8.copies)]

    calls: dict[str, Call] = {OURS: lambda i: ours.fp8_gemm_nt(lhs, weights[i], d)}
    contenders = checked(calls, d, _exact_product(a, b)) | {_FP8: fp8.contenders[OURS]}
    return replace(fp8, contenders=contenders, bytes=fp8.bytes - case.n * case.k + weights[0].nbytes)


def contiguous(case: Case, libraries: Libraries) -> Problem:
    return _grouped(case, libraries, gemms.Experts.padded)


def masked(case: Case, libraries: Libraries) -> Problem:
    return _grouped(case, libraries, gemms.Experts.masked)


def prepare(case: Case, libraries: Libraries) -> Problem:
    codes = torch.randint(256, (case.groups, case.n, case.k // 2), dtype=torch.uint8)
    scales = torch.randint(120, 128, (case.groups, case.n, case.k // GROUP), dtype=torch.uint8)
    inputs, target, out = cold_copies(codes), torch.empty_like(codes), Mxfp4Weight.empty((*codes.shape[:2], case.k))

    def check() -> None:
        exported = prepare_mxfp4(codes, scales, out=out).to_checkpoint()
        assert_bitwise_equal(exported[0], codes, "codes")
        assert_bitwise_equal(exported[1], scales, "scales")

    contenders = {
        OURS: Contender(lambda i: prepare_mxfp4(inputs[i], scales, out=out), check),
        "copy": Contender(lambda i: target.copy_(inputs[i]), lambda: assert_bitwise_equal(target.copy_(codes), codes)),
    }
    traffic = codes.nbytes + scales.nbytes + out.nbytes
    return Problem(contenders, 0, traffic, len(inputs), rival_share=2 * codes.nbytes / traffic)


def _grouped(
    case: Case, libraries: Libraries, form: Callable[[gemms.Experts, Libraries], dict[str, Contender]]
) -> Problem:
    fp8, stored = gemms.Experts(case), [_random_weight(case) for _ in range(case.groups)]
    experts, (codes, scales) = copy.copy(fp8), map(torch.stack, zip(*stored, strict=True))
    rows = zip(*(tensor.split(fp8.sizes) for tensor in fp8.rows), strict=True)
    experts.expected = torch.cat(list(map(_exact_product, rows, stored)))
    experts.weights = weights = [prepare_mxfp4(codes, scales) for _ in fp8.weights]

    problem = fp8.problem(form(experts, {OURS: libraries[OURS]}) | form(fp8, {_FP8: libraries[OURS]}))
    return replace(problem, bytes=problem.bytes - case.groups * case.n * case.k + weights[0].nbytes)


def _random_weight(case: Case) -> tuple[Tensor, Tensor]:
    return per_token_cast_to_fp4(gaussian(case.n, case.k), use_ue8m0=True, gran_k=GROUP)


def _exact_product(a: Quantized, b: tuple[Tensor, Tensor]) -> Tensor:
    return cast_back_from_fp8(*a, BLOCK) @ cast_back_from_fp4(*b, GROUP).T
