"""The GEMM before a hyper-connection's norm, which also sums the squares that the norm needs."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import prenorm as kernels
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call
from deep_gemm.ops.checks import TMA_ALIGNMENT, Checker
from deep_gemm.ops.operation import operation
from deep_gemm.reference import prenorm as reference

_OP = "tf32_hc_prenorm_gemm"


def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """Writes `a @ b.T` to `d` [M, N], and the sum of squares of each row of `a` to `sqr_sum` [M].

    `a` is BF16 [M, K]. `b` is FP32 [N, K], and is rounded to TF32. The outputs are FP32. With `num_splits` = S they are
    [S, M, N] and [S, M]: each slice covers one of S nearly equal runs of K, and the caller adds them up.
    """
    _gemm(a, b, d, sqr_sum, None if num_splits is None else arguments.integer(_OP, "num_splits", num_splits, least=1))


@operation(
    _OP,
    label=_OP,
    writes=("d", "sqr_sum"),
    ranges=lambda values: kernels.covering_rows(values["m"]),
    rows={"a": -2, "d": -2, "sqr_sum": -1},
    any_strides={"d": (-3,), "sqr_sum": (-2,)},
)
def _gemm(call: Call, a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None) -> None:
    check = call.check
    check.tensor("a", a, (torch.bfloat16,), 2)
    check.tensor("b", b, (torch.float32,), 2)
    (m, k), n = a.shape, len(b)
    check.shape("b", b, (n, k), "the K of `a` needs")
    rows = (m,) if num_splits is None else (num_splits, m)
    reason = f"M={m}, N={n} and `num_splits`={num_splits} need"
    check.exactly("d", d, torch.float32, (*rows, n), reason)
    check.exactly("sqr_sum", sqr_sum, torch.float32, rows, reason)
    if n % 2:
        raise check.fail(f"`b` has {n} rows, but needs an even number")
    empty = 0 in (m, n, k)  # TMA cannot describe an empty matrix.
    if not empty:
        for name, x, alignment in ("a", a, TMA_ALIGNMENT), ("b", b, TMA_ALIGNMENT), ("d", d, kernels.STORE_BYTES):
            _check_rows(check, name, x, alignment)

    if empty or not call.on_gpu:
        return reference.prenorm_gemm(a, b, *((d, sqr_sum) if num_splits else (d[None], sqr_sum[None])))
    most_rows = kernels.covering_rows(m)
    tuning = kernels.choose(most_rows, n, k, num_splits or 1, call.limits)
    views = call.view("a"), call.view("b"), call.view("d"), call.view("sqr_sum")
    call.run([kernels.launch(*views, tuning, most_rows, call.limits.sms)])


def _check_rows(check: Checker, name: str, x: Tensor, alignment: int) -> None:
    *outer, (columns, column_stride) = zip(x.shape, x.stride(), strict=True)
    strides = [stride for size, stride in outer if size > 1]
    misaligned = x.data_ptr() % alignment or any(stride * x.itemsize % alignment for stride in strides)
    if misaligned or (column_stride != 1 and columns > 1) or min(strides, default=columns) < columns:
        raise check.fail(
            f"`{name}` has strides {x.stride()} at address {x.data_ptr():#x}, but needs separate, contiguous rows "
            f"that start at multiples of {alignment} bytes"
        )
