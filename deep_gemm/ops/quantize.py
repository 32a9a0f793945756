"""Casts to block-scaled FP8. On a Hopper GPU each is one kernel that reads its input once."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from deep_gemm.configs import quantize as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.launch import Arg, Launch, View
from deep_gemm.configs.quantize import BLOCK_LENGTHS, Blocks
from deep_gemm.configs.tiles import TILE_SIZE
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, dtype_name, no_range
from deep_gemm.ops.checks import FLOAT_DTYPES, TMA_ALIGNMENT, Checker
from deep_gemm.ops.operation import operation
from deep_gemm.reference import quantize as reference
from deep_gemm.reference.quantize import CastError
from deep_gemm.runtime.device import ReferenceWarning, user_stacklevel
from deep_gemm.runtime.results import Result, ReturningPlan

Quantized = tuple[Tensor, Tensor]  # FP8 data and its scales.


def per_token_cast_to_fp8(
    x: Tensor,
    use_ue8m0: bool = False,
    gran_k: int = 128,
    use_packed_ue8m0: bool = False,
    *,
    column_major_scales: bool = False,
) -> Quantized:
    """Quantises `x` [M, K] in blocks of 1 x `gran_k`, and returns `(data, scales)`.

    `use_ue8m0` rounds scales up to powers of two; `use_packed_ue8m0` then packs four exponents into each int32.
    `column_major_scales` gives the layout that the GEMMs read fastest.
    """
    op = "per_token_cast_to_fp8"
    gran_k = _check(op, "x", x, gran_k)
    if use_packed_ue8m0 and not use_ue8m0:
        raise CastError(f"{op}: `use_packed_ue8m0` keeps only exponents, so it needs `use_ue8m0=True`")
    return _cast(x, bool(use_ue8m0), 1, gran_k, bool(column_major_scales), bool(use_packed_ue8m0))


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [K, N] in blocks of `gran_k` x 1, and returns `(data, scales)`. `gran_k` must divide K."""
    op = "per_channel_cast_to_fp8"
    gran_k = _check(op, "x", x, gran_k)
    if x.shape[0] % gran_k:
        raise CastError(f"{op}: `x` has {x.shape[0]} rows, but needs a multiple of `gran_k` = {gran_k}")
    return _cast(x, bool(use_ue8m0), gran_k, 1, False, False)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Quantized:
    """Quantises `x` [N, K] in blocks of `gran_k` x `gran_k`, and returns `(data, scales)`."""
    gran_k = _check("per_block_cast_to_fp8", "x", x, gran_k)
    return _cast(x, bool(use_ue8m0), gran_k, gran_k, False, False)


def per_token_cast_to_fp8_and_transpose(x: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_token_cast_to_fp8` of `x` and of `x.T`, as a backward pass needs them, from one read of `x`.

    Both scale tensors are column-major, and the rows of the transposed data start at multiples of 16 bytes.
    """
    _check("per_token_cast_to_fp8_and_transpose", "x", x)
    return _both_ways(x, use_ue8m0, square_blocks=False)


def per_block_cast_to_fp8_and_transpose(w: Tensor, use_ue8m0: bool = False) -> tuple[Quantized, Quantized]:
    """`per_block_cast_to_fp8` of `w` and of `w.T`, from one read of `w`.

    The rows of the transposed data start at multiples of 16 bytes.
    """
    _check("per_block_cast_to_fp8_and_transpose", "w", w)
    return _both_ways(w, use_ue8m0, square_blocks=True)


def _check(op: str, name: str, x: Tensor, gran_k: int = 128) -> int:
    """Returns `gran_k` as a Python integer."""
    if not isinstance(x, Tensor):
        Checker(op).strided(name, x)
    if x.dim() != 2:
        raise CastError(f"{op}: `{name}` has shape {tuple(x.shape)}, but must be a matrix")
    if x.dtype not in FLOAT_DTYPES:
        raise CastError(f"{op}: `{name}` is {x.dtype}, but must be torch.bfloat16, torch.float16 or torch.float32")
    if type(gran_k) is not int:
        gran_k = arguments.integer(op, "gran_k", gran_k, least=None)
    if gran_k < 1:
        raise CastError(f"{op}: `gran_k` is {gran_k}, but must be positive")
    return gran_k


def _both_ways(x: Tensor, use_ue8m0: bool, square_blocks: bool) -> tuple[Quantized, Quantized]:
    # torch.compile specialises on whether a tensor is contiguous, so a pitch that is padded for some row counts and
    # not for others would make it compile twice.
    always_pad = torch.compiler.is_compiling()
    data, scales, data_t, scales_t = _cast_and_transpose(x, bool(use_ue8m0), square_blocks, always_pad)
    return (data, scales), (data_t, scales_t)


def _results(name: str, rows: int, columns: int, pitch: int, blocks: Blocks, column_major: bool) -> list[Result]:
    """A cast's data and scales. Sizes may be symbolic."""
    height, width = ceil_div(rows, blocks.rows), ceil_div(columns, blocks.columns)
    width, dtype = (ceil_div(width, 4), torch.int32) if blocks.packed else (width, torch.float32)
    strides = (1, align(height, 4)) if column_major else (width, 1)
    data = Result(name, (rows, columns), torch.float8_e4m3fn, (pitch, 1))
    return [data, Result(sys.intern(f"scale_{name}"), (height, width), dtype, strides)]


def _one_way(
    x: Tensor, use_ue8m0: bool, block_rows: int, block_columns: int, column_major: bool, packed: bool
) -> tuple[Blocks, list[Result]]:
    (rows, columns), blocks = x.shape, Blocks(block_rows, block_columns, use_ue8m0, packed)
    return blocks, _results("cast", rows, columns, columns, blocks, column_major)


def _two_ways(x: Tensor, use_ue8m0: bool, square_blocks: bool, always_pad: bool) -> tuple[Blocks, list[Result]]:
    (rows, columns), blocks = x.shape, Blocks(128 if square_blocks else 1, 128, use_ue8m0)
    pitch = align(rows + 1, TILE_SIZE) if always_pad else align(rows, TMA_ALIGNMENT)
    straight = _results("cast", rows, columns, columns, blocks, not square_blocks)
    return blocks, straight + _results("transpose", columns, rows, pitch, blocks, not square_blocks)


def _fake(ways: Callable[..., tuple[Blocks, list[Result]]], x: Tensor, *options: object) -> tuple[Tensor, ...]:
    return tuple(result.empty(x) for result in ways(x, *options)[1])


@operation("cast_to_fp8", label="cast_to_fp8", fake=partial(_fake, _one_way), ranges=no_range)
def _cast(
    call: Call, x: Tensor, use_ue8m0: bool, block_rows: int, block_columns: int, column_major: bool, packed: bool
) -> tuple[Tensor, Tensor]:
    data, scales = _run(call, x, *_one_way(x, use_ue8m0, block_rows, block_columns, column_major, packed))
    return data, scales


@operation(
    "cast_to_fp8_and_transpose", label="cast_to_fp8_and_transpose", fake=partial(_fake, _two_ways), ranges=no_range
)
def _cast_and_transpose(
    call: Call, x: Tensor, use_ue8m0: bool, square_blocks: bool, always_pad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    data, scales, data_t, scales_t = _run(call, x, *_two_ways(x, use_ue8m0, square_blocks, always_pad))
    return data, scales, data_t, scales_t


def _run(call: Call, x: Tensor, blocks: Blocks, results: list[Result]) -> Sequence[Tensor]:
    if not call.on_gpu or max(blocks[:2]) not in BLOCK_LENGTHS:
        _run_reference(call, x, blocks, outputs := [result.empty(x) for result in results])
        return outputs
    # One plan serves any length of the outer axis, which is the one that counts tokens.
    shape, strides = x.shape, x.stride()
    outer = 1 if strides[0] == 1 and strides[1] != 1 else 0
    numbers = {"lines": shape[outer], "line_stride": strides[outer]}
    for result in results:
        numbers |= zip(_stride_names(result), result.strides, strict=True)

    def steps() -> list[Launch]:
        sizes, pitches = (Arg("lines"), shape[1 - outer]), (Arg("line_stride"), strides[1 - outer])
        source = View(Arg("x"), dtype_name(x.dtype), *((sizes[::-1], pitches[::-1]) if outer else (sizes, pitches)))
        views = [View(Arg(it.name), dtype_name(it.dtype), (), (*map(Arg, _stride_names(it)),)) for it in results]
        cast, *transposed = zip(views[::2], views[1::2], strict=True)
        return [kernels.launch(source, blocks, cast, transposed[0] if transposed else None)]

    key = x.dtype, outer, shape[1 - outer], strides[1 - outer], blocks
    return call.run_returning(ReturningPlan(call.plan_by_key(key, steps), results, numbers))  # type: ignore[no-any-return]


def _stride_names(result: Result) -> tuple[str, str]:
    return sys.intern(f"{result.name}.stride(0)"), sys.intern(f"{result.name}.stride(1)")


def _run_reference(call: Call, x: Tensor, blocks: Blocks, outputs: list[Tensor]) -> None:
    if call.on_gpu:
        warnings.warn(
            f"the FP8 casts have kernels for `gran_k` in {BLOCK_LENGTHS}, "
            f"so {max(blocks[:2])} runs as slow plain PyTorch",
            ReferenceWarning,
            stacklevel=user_stacklevel(),
        )
    for matrix, data, scales in zip((x, x.T), outputs[::2], outputs[1::2], strict=False):
        reference.cast_into(data, scales, matrix, blocks)
