"""The GEMM before a hyper-connection's norm, which also sums the squares that the norm needs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm.configs import prenorm as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.prenorm import BLOCK_K, PrenormTuning
from deep_gemm.errors import InputError
from deep_gemm.ops.library import operator
from deep_gemm.reference import prenorm as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, TensorMap, make_plan

_OP = "tf32_hc_prenorm_gemm"
_TMA_ALIGNMENT = 16  # Bytes.

_Launch = Callable[..., None]  # Takes M, and then the addresses and strides in the order that `_plan` names them.
_launches: dict[tuple[int, ...], _Launch] = settings.plan_cache()


def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """Writes `a @ b.T` to `d` [M, N], and the sum of squares of each row of `a` to `sqr_sum` [M].

    `a` is BF16 [M, K]. `b` is FP32 [N, K], and is rounded to TF32. The outputs are FP32. With `num_splits` = S they are
    [S, M, N] and [S, M]: each slice covers one of S nearly equal runs of K, and the caller adds them up.
    """
    for name, tensor in ("a", a), ("b", b), ("d", d), ("sqr_sum", sqr_sum):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{_OP}: `{name}` is a {type(tensor).__name__}, but must be a tensor")
    if num_splits is not None and not isinstance(num_splits, int | torch.SymInt):
        raise TypeError(f"{_OP}: `num_splits` is a {type(num_splits).__name__}, but must be an int or None")
    (_gemm.traced if torch.compiler.is_compiling() else _gemm.eager)(a, b, d, sqr_sum, num_splits)


@operator(_OP, mutates=("d", "sqr_sum"))
def _gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None) -> None:
    m, n, k = _check(a, b, d, sqr_sum, num_splits)
    splits, empty = num_splits or 1, 0 in (m, n, k)  # TMA cannot describe an empty matrix.
    tensors = () if empty else (*_operand("a", a, m, k), *_operand("b", b, n, k), *_outputs(d, sqr_sum, splits, m, n))
    if not device.runs_kernels(_OP, a.device) or empty:
        reference.prenorm_gemm(a, b, *((d, sqr_sum) if num_splits else (d[None], sqr_sum[None])))
        return

    index, rows, invariant = a.get_device(), kernels.covering_rows(m), settings.batch_invariant()
    key = index, rows, n, k, splits, settings.num_sms, invariant
    if (launch := _launches.get(key)) is None:
        sms = device.sm_budget(index)
        launch = _launches[key] = _plan(index, kernels.choose(rows, n, k, splits, sms, invariant), n, k, splits, sms)
    launch(m, *tensors)
    increment_version((d, sqr_sum))


def _check(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None) -> tuple[int, int, int]:
    """Returns M, N and K."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[1]:
        raise InputError(f"{_OP}: `a` has shape {tuple(a.shape)} and `b` {tuple(b.shape)}, but need [M, K] and [N, K]")
    if num_splits is not None and num_splits < 1:
        raise InputError(f"{_OP}: `num_splits` is {num_splits}, but must be positive or None")
    if a.dtype != torch.bfloat16:
        raise InputError(f"{_OP}: `a` is {a.dtype}, but must be torch.bfloat16")

    (m, k), n, where = a.shape, b.shape[0], a.device
    rows = (m,) if num_splits is None else (num_splits, m)
    for name, tensor, shape in ("b", b, (n, k)), ("d", d, (*rows, n)), ("sqr_sum", sqr_sum, rows):
        if tensor.dtype != torch.float32:
            raise InputError(f"{_OP}: `{name}` is {tensor.dtype}, but must be torch.float32")
        if tensor.device != where:
            raise InputError(f"{_OP}: `{name}` is on {tensor.device}, but `a` is on {where}")
        if tensor.shape != shape:
            raise InputError(
                f"{_OP}: `{name}` has shape {tuple(tensor.shape)}, but M={m}, N={n} and `num_splits`={num_splits} "
                f"need {shape}"
            )
    if n % 2:
        raise InputError(f"{_OP}: `b` has {n} rows, but needs an even number")
    return m, n, k


def _operand(name: str, x: Tensor, rows: int, k: int) -> tuple[int, int]:
    """The address and the pitch in bytes of a matrix that TMA will read."""
    address, (row_stride, k_stride), size = x.data_ptr(), x.stride(), x.element_size()
    pitch = row_stride * size if rows > 1 else align(k * size, _TMA_ALIGNMENT)
    if (k_stride != 1 and k > 1) or pitch < k * size or (address | pitch) % _TMA_ALIGNMENT:
        raise InputError(
            f"{_OP}: `{name}` has strides {x.stride()} at address {address:#x}, but needs separate, contiguous rows "
            f"that start at multiples of {_TMA_ALIGNMENT} bytes"
        )
    return address, pitch


def _outputs(d: Tensor, sqr_sum: Tensor, splits: int, m: int, n: int) -> tuple[int, ...]:
    """The address of each, and the strides of its splits and rows. The kernel stores two columns at a time."""
    address, (split_stride, row_stride, column_stride) = d.data_ptr(), (0, *d.stride())[-3:]
    misaligned = address % 8 or (splits > 1 and split_stride % 2) or (m > 1 and row_stride % 2)
    if column_stride != 1 or misaligned or not _separate(splits, split_stride, m, row_stride, n):
        raise InputError(
            f"{_OP}: `d` has strides {d.stride()} at address {address:#x}, but needs separate, contiguous rows that "
            "start at multiples of 8 bytes"
        )
    sum_split_stride, sum_row_stride = (0, *sqr_sum.stride())[-2:]
    if not _separate(splits, sum_split_stride, m, sum_row_stride, 1):
        raise InputError(f"{_OP}: `sqr_sum` has strides {sqr_sum.stride()}, but its elements must not overlap")
    return address, split_stride, row_stride, sqr_sum.data_ptr(), sum_split_stride, sum_row_stride


def _separate(splits: int, split_stride: int, m: int, row_stride: int, width: int) -> bool:
    """Whether rows of this width are sure not to overlap."""
    for stride, size in sorted(((split_stride, splits), (row_stride, m))):
        if size > 1 and stride < width:
            return False
        width += stride * (size - 1)
    return True


def _plan(index: int, tuning: PrenormTuning, n: int, k: int, splits: int, sms: int) -> _Launch:
    config, parts = tuning.config, tuning.parts
    ctas, m, a, a_pitch, b, b_pitch, d, d_split, d_row, squares, squares_split, squares_row = map(Arg, range(12))
    split_blocks, long_splits = divmod(ceil_div(k, BLOCK_K), splits)
    problem: dict[str, int | Arg | TensorMap] = {
        "a": TensorMap("bfloat16", a, (k, m, 1), (a_pitch, a_pitch), (BLOCK_K, config.rows, 1), 128, 256),
        "b": TensorMap("float32", b, (k, n, 1), (b_pitch, b_pitch), (BLOCK_K // 2, config.columns, 1), 128, 256),
        "d": d,
        "d_split_stride": d_split,
        "d_row_stride": d_row,
        "squares": squares,
        "squares_split_stride": squares_split,
        "squares_row_stride": squares_row,
        "m": m,
        "n": n,
        "tiles": m._replace(per=config.rows, times=config.tiles(1, n, splits)),
        "split_blocks": split_blocks,
        "long_splits": long_splits,
        **kernels.divisor("column_tiles", ceil_div(n, config.columns)),
        **kernels.divisor("splits", splits),
        **kernels.divisor("parts", parts),
    }
    values = {f"problem.{name}": value for name, value in problem.items()}
    values |= {"stages": tuning.stages, "stream_a": tuning.stream_a}
    shared_bytes = config.shared_bytes(tuning.stages, parts)
    plan = make_plan(config.spec, index, values, grid=(ctas,), shared_bytes=shared_bytes, cluster=parts)

    def launch(rows: int, *tensors: int) -> None:
        plan.launch(device.current_stream(index), min(config.tiles(rows, n, splits) * parts, sms), rows, *tensors)

    return launch
