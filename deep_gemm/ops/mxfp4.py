"""The two tensors of a prepared MXFP4 weight as operations see them, and the operation that fills them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs import prepare_mxfp4 as kernel
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.formats import Mxfp4
from deep_gemm.configs.launch import Launch
from deep_gemm.ops.call import Call, view_of
from deep_gemm.ops.checks import TMA_ALIGNMENT, Checker
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import dense_copy, has_aligned_rows
from deep_gemm.reference import mxfp4 as reference

ROW_MULTIPLE = 2 * Mxfp4.unit_rows  # A warp multiplies two units at a time.

_UNIT_BYTES = Mxfp4.unit_rows * Mxfp4.row_bytes
_PREFIX = "mxfp4, K = "


def format_name(k: int) -> str:
    """What an operation takes beside the tensors. It holds K, which their padding hides."""
    return f"{_PREFIX}{k}"


def k_of(format: str) -> int:
    """0 for the name of any other format."""
    return int(format.removeprefix(_PREFIX)) if format.startswith(_PREFIX) else 0


def units_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *batch, n, k = shape
    return *batch, align(n, ROW_MULTIPLE) // Mxfp4.unit_rows, ceil_div(k, Mxfp4.block_k), _UNIT_BYTES


def check_prepared(check: Checker, name: str, units: Tensor, row_scales: Tensor, shape: Sequence[int]) -> None:
    reason = f"a prepared {'x'.join(map(str, shape))} weight needs"
    check.exactly(name, units, torch.uint8, units_shape(shape), reason)
    check.exactly(f"scale_{name}", row_scales, torch.float32, (*shape[:-1], 1), reason)
    if units.numel():
        check.contiguous(name, units[0] if len(shape) == 3 else units)
        check.aligned(name, units)
        if len(units) > 1 and (units.stride(0) == 0 or units.stride(0) % TMA_ALIGNMENT):
            raise check.fail(f"`{name}` has strides {units.stride()}, but needs those that `prepare_mxfp4` gives")


@operation("prepare_mxfp4", label="prepare_mxfp4", writes=("out", "scale_out"), always_computes=True)
def prepare(call: Call, codes: Tensor, scales: Tensor, out: Tensor, scale_out: Tensor) -> None:
    """`codes` is `[batch?, N, K / 2]`."""
    check, dims = call.check, 3 if codes.dim() > 2 else 2
    check.tensor("codes", codes, (torch.uint8,), dims)
    check.tensor("scales", scales, (torch.uint8, torch.float32), dims)
    shape = *scales.shape[:-1], scales.shape[-1] * reference.GROUP
    check.shape("codes", codes, (*shape[:-1], shape[-1] // 2), "32 values for each of `scales` need")
    check_prepared(check, "out", out, scale_out, shape)

    def steps() -> list[Launch]:
        units = view_of("out", out.flatten(-2))
        return [kernel.launch(call.view("codes"), call.view("scales"), units, call.view("scale_out"))]

    if out.numel() == 0:
        return
    if not call.on_gpu:
        reference.prepare(codes, scales, out, scale_out)
    elif not has_aligned_rows(codes):
        call.again(codes=dense_copy(codes))
    else:
        call.run_by_key(call.layouts, steps)
