"""The two passes of a linear layer. Each is one plan, with its casts and its GEMMs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs import linear as layouts
from deep_gemm.configs.formats import E4M3
from deep_gemm.configs.gemm import Gemm, Operand, fixed
from deep_gemm.configs.launch import Arg, Size, Step, View
from deep_gemm.nn.scales import block_of, shape_of
from deep_gemm.ops import mxfp4
from deep_gemm.ops.call import Call, M, dtype_name, most_rows, no_range
from deep_gemm.ops.checks import FLOAT_DTYPES, MAX_SIZE, Checker
from deep_gemm.ops.gemm import operands, planning
from deep_gemm.ops.operation import operation
from deep_gemm.reference import linear as reference
from deep_gemm.runtime.results import Part, Result, ReturningPlan, empty, fake_of

_OP = "fp8_linear"
_check = Checker(_OP)


def _forward_results(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    format: str,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    keep_x: bool,
    keep_weight: bool,
) -> list[Result | None]:
    """Checks the arguments too."""
    n, k, _ = _check_weight(weight, scales, format)
    if x.dim() == 0 or x.shape[-1] != k:
        raise _check.fail(f"`x` has shape {tuple(x.shape)}, but the weight takes {k} features")
    if x.dtype not in FLOAT_DTYPES:
        raise _check.fail(f"`x` is {x.dtype}, but must be BF16, FP16 or FP32")
    if scales is not None and (keep_x or keep_weight):
        raise _check.fail("`weight` is quantised, so there is no transpose to keep")
    if bias is not None:
        _check.tensor("bias", bias, FLOAT_DTYPES, None)
        _check.shape("bias", bias, (n,), "the rows of `weight` need")
    return [
        _result("y", (*x.shape[:-1], n), dtype or x.dtype),
        _kept(layouts.x_transposed(math.prod(x.shape[:-1]), k)) if keep_x else None,
        _kept(layouts.weight_transposed(n, k)) if keep_weight else None,
    ]


@operation("linear", label=_OP, fake=fake_of(_forward_results), ranges=no_range)
def forward(
    call: Call,
    x: Tensor,
    weight: Tensor,
    scale_weight: Tensor | None,
    format_weight: str,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    keep_x: bool,
    keep_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`y`, in `dtype` or that of `x`; then the bytes of `x.T` and of `weight.T` in FP8, or None if not kept.

    A weight with no scales is cast first.
    """
    results = _forward_results(*call.args)
    m, (n, k, format) = _tokens("x", x), _check_weight(weight, scale_weight, format_weight)
    if scale_weight is not None:
        operands.check_operand(call, "weight", 2)
    if max(n, k) > MAX_SIZE:
        raise _check.fail(f"`weight` has shape {n, k}, but no dimension may exceed {MAX_SIZE}")
    if 0 in (m, n, k):
        y, x_t, weight_t = _zeros(x, results)
        return y if bias is None else y.copy_(bias.detach()), x_t, weight_t
    if not call.on_gpu:
        y, x_t, weight_t = empty(x, results)
        reference.forward(x, *operands.for_reference(call, "weight"), format, bias, y, x_t, weight_t)
        return y, x_t, weight_t
    if (rows := _as_matrix("x", x, M)) is None:
        return forward(x.contiguous(), *call.args[1:])
    if bias is not None and bias.stride(0) != 1:
        return forward(x, weight, scale_weight, format_weight, bias.new_empty(n).copy_(bias), *call.args[5:])
    b: View | Operand
    b, copy = (call.view("weight"), []) if scale_weight is None else planning.operand(call, "weight", format)
    given = rows, b, call.optional_view("bias"), dtype_name(dtype or x.dtype), keep_x, keep_weight
    key, parts = (given, call.view("weight")), _parts(m, n, k, keep_x, keep_weight)
    return _run(call, key, lambda: [*copy, *layouts.forward(*given)], m, results, parts)  # type: ignore[no-any-return]


def _backward_results(
    grad: Tensor,
    weight: Tensor | None,
    weight_t: Tensor | None,
    x_t: Tensor | None,
    k: int,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> list[Result | None]:
    needs_grad_x = weight is not None or weight_t is not None
    return [
        _result("grad_x", (*grad.shape[:-1], k), x_dtype) if needs_grad_x else None,
        None if x_t is None else _result("grad_weight", (grad.shape[-1], k), weight_dtype),
    ]


@operation("linear_backward", label=_OP, fake=fake_of(_backward_results), ranges=no_range)
def backward(
    call: Call,
    grad: Tensor,
    weight: Tensor | None,
    weight_t: Tensor | None,
    x_t: Tensor | None,
    k: int,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, given `weight` or `weight_t`, and that of the weight, given `x_t`. Otherwise None."""
    grad_x, grad_weight = results = _backward_results(*call.args)
    m, n = _tokens("grad", grad), grad.shape[-1]
    _check_saved(call, m, n, k)
    if 0 in (m, n, k) or not (grad_x or grad_weight):
        return _zeros(grad, results)  # type: ignore[no-any-return]
    if not call.on_gpu:
        reference.backward(grad, weight, weight_t, x_t, *(gradients := empty(grad, results)))
        return gradients  # type: ignore[no-any-return]
    # The weight's gradient sums over tokens, and a plan must know the length of a sum.
    if (rows := _as_matrix("grad", grad, m if grad_weight else M)) is None:
        return backward(grad.contiguous(), *call.args[1:])
    dtypes = dtype_name(x_dtype) if grad_x else None, dtype_name(weight_dtype) if grad_weight else None
    given = rows, k, call.optional_view("weight"), *dtypes
    parts = _parts(m, n, k, x_t is not None, weight_t is not None)
    return _run(call, given, lambda: layouts.backward(*given), m, results, parts)  # type: ignore[no-any-return]


def _run(
    call: Call,
    key: Hashable,
    work: Callable[[], list[Step | Gemm]],
    m: int,
    results: list[Result | None],
    parts: list[Part],
) -> Any:
    """`key` holds all that `work` depends on. One plan serves a range of `m`."""

    def steps() -> Iterator[Step]:
        for step in work():
            if isinstance(step, Gemm):
                rows = most_rows(m) if isinstance(step.m, Arg) else step.m
                yield from planning.choose_dense(step, rows, call.limits).launches(step)
            else:
                yield step

    return call.run_returning(ReturningPlan(call.plan_by_key((key, most_rows(m)), steps), results, {"m": m}, parts))


def _check_weight(weight: Tensor, scales: Tensor | None, format: str) -> tuple[int, int, E4M3]:
    """Returns N, K and the blocks of the FP8 values that are multiplied."""
    k, shape = mxfp4.k_of(format), shape_of(weight, scales, format)
    if len(shape) != 2:
        raise _check.fail(f"`weight` has shape {shape}, but must be a matrix")
    if scales is None:
        if k or weight.dtype not in FLOAT_DTYPES:
            raise _check.fail(f"`weight` is {weight.dtype}, but must be BF16, FP16, FP32, or FP8 with scales")
        return *shape, layouts.WEIGHT
    return *shape, E4M3(1) if k else E4M3(*block_of(f"{_OP}: `weight[1]`", scales, *shape))


def _check_saved(call: Call, m: int, n: int, k: int) -> None:
    """Hooks on saved tensors may hand back anything."""
    _check.tensor("grad", call["grad"], FLOAT_DTYPES, None)
    if call["weight"] is not None and call["weight_t"] is not None:
        raise _check.fail("got both `weight` and `weight_t`, but takes at most one of them")
    if (weight := call["weight"]) is not None:
        _check.tensor("weight", weight, FLOAT_DTYPES, 2)
        _check.shape("weight", weight, (n, k), "the forward pass had")
    for name, shape, dtype, _ in map(_kept, (layouts.x_transposed(m, k), layouts.weight_transposed(n, k))):
        if call[name] is not None:
            _check.exactly(name, call[name], dtype, shape, "the forward pass kept")
            _check.contiguous(name, call[name])


def _tokens(name: str, x: Tensor) -> int:
    if (m := math.prod(x.shape[:-1])) > MAX_SIZE:
        raise _check.fail(f"`{name}` has shape {tuple(x.shape)}, but may have at most {MAX_SIZE} tokens")
    return m


def _as_matrix(name: str, x: Tensor, rows: Size) -> View | None:
    """With its leading dimensions as one, if their strides allow it."""
    try:
        strides = x.detach().view(-1, x.shape[-1]).stride()
    except RuntimeError:
        return None
    return View(Arg(name), dtype_name(x.dtype), (rows, x.shape[-1]), strides)


def _result(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Result:
    if dtype not in FLOAT_DTYPES:
        raise _check.fail(f"`{name}` would be {dtype}, but must be BF16, FP16 or FP32")
    return Result(name, shape, dtype)


def _kept(room: layouts.Quantized) -> Result:
    """The data and then the scales, in one allocation."""
    return Result(room.name, (sum(room.sizes),), torch.uint8)  # type: ignore[arg-type]


def _parts(m: int, n: int, k: int, x_t: bool, weight_t: bool) -> list[Part]:
    rooms = [layouts.x_transposed(m, k)] * x_t + [layouts.weight_transposed(n, k)] * weight_t
    return [(f"scale_{room.name}", room.name, fixed(room.sizes[0])) for room in rooms]


def _zeros(like: Tensor, results: list[Result | None]) -> Any:
    return tuple(None if x is None else x.zero_() for x in empty(like, results))
