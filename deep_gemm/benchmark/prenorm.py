"""The hyper-connection GEMM. A case's groups are its splits, and one group stands for `num_splits=None`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import Contender, Libraries, Problem, check_rows, cold_copies
from deep_gemm.benchmark.results import OURS
from deep_gemm.ops.prenorm import tf32_hc_prenorm_gemm
from deep_gemm.reference.prenorm import round_to_tf32
from deep_gemm.testing import count_bytes

_TOLERANCE = 3e-4  # Truncating `b` instead of rounding it moves a row by about 5e-4.
_WEIGHT_COPIES = 64  # Twice the L2. More would only lengthen the runs with many rows.


def prenorm(case: Case, libraries: Libraries) -> Problem:
    m, n, k, splits = case.m, case.n, case.k, case.groups if case.groups > 1 else None
    a, b = torch.randn(m, k, dtype=torch.bfloat16), torch.randn(n, k)
    product, squares = a.double() @ round_to_tf32(b).double().T, a.double().square().sum(dim=1)
    rows = (splits, m) if splits else (m,)
    d, sqr_sum, weights = torch.empty(*rows, n), torch.empty(rows), cold_copies(b)[:_WEIGHT_COPIES]

    def call(gemm: Callable[..., None], i: int) -> None:
        gemm(a, weights[i], d, sqr_sum, splits)

    def check(gemm: Callable[..., None]) -> None:
        d.fill_(torch.nan)
        sqr_sum.fill_(torch.nan)
        call(gemm, 0)
        check_rows(d.view(-1, m, n).sum(dim=0), product, _TOLERANCE)
        check_rows(sqr_sum.view(-1, m, 1).sum(dim=0), squares[:, None], _TOLERANCE)

    rivals = {name: library for name, library in libraries.items() if name != OURS}
    gemms = {OURS: tf32_hc_prenorm_gemm} | {name: library.tf32_hc_prenorm_gemm for name, library in rivals.items()}
    contenders = {name: Contender(partial(call, gemm), partial(check, gemm)) for name, gemm in gemms.items()}
    return Problem(contenders, 2 * m * n * k, count_bytes(a, b, d, sqr_sum), len(weights))
