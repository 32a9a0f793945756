"""FP8 GEMMs whose epilogue applies an activation and casts to FP8 again: the first half of a feed-forward layer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.activation import Activation
from deep_gemm.configs.gemm import ActivatedOutput
from deep_gemm.configs.params import BLOCK
from deep_gemm.ops import activations, arguments
from deep_gemm.ops.call import Call
from deep_gemm.ops.gemm import operands, planning, row_groups
from deep_gemm.ops.gemm.operands import BLOCK_SCALES, Pair, Weights, fp8, weights
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import fits_tma
from deep_gemm.reference import swiglu as reference


def fp8_gemm_nt_swiglu(a: Pair, b: Weights, d: Pair, *, activation: Activation = activations.DEFAULT) -> None:
    """Writes `activation(a @ gate.T, a @ up.T)` to `d` in 1x128 blocks of FP8, straight from the FP32 products.

    `b` is `[2 * inner, K]`, gate rows first, or `[inner, K]` if there is no gate. 32 divides `inner`, and gate and up
    rows each start a block of scales. `d` is E4M3 `[M, inner]` with rows aligned to 16 bytes, and FP32 scales
    `[M, ceil(inner / 128)]` at any strides.
    """
    _call("fp8_gemm_nt_swiglu", a, b, d, activation, "dense", None, 0)


def m_grouped_fp8_gemm_nt_masked_swiglu(
    a: Pair, b: Weights, d: Pair, masked_m: Tensor, expected_m: int, *, activation: Activation = activations.DEFAULT
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` with the epilogue of `fp8_gemm_nt_swiglu`."""
    op = "m_grouped_fp8_gemm_nt_masked_swiglu"
    _call(op, a, b, d, activation, "masked", masked_m, arguments.integer(op, "expected_m", expected_m))


def m_grouped_fp8_gemm_nt_ragged_swiglu(
    a: Pair, b: Weights, d: Pair, offsets: Tensor, *, activation: Activation = activations.DEFAULT
) -> None:
    """`m_grouped_fp8_gemm_nt_ragged` with the epilogue of `fp8_gemm_nt_swiglu`."""
    _call("m_grouped_fp8_gemm_nt_ragged_swiglu", a, b, d, activation, "ragged", offsets, 0)


def _call(
    op: str, a: Pair, b: Weights, d: Pair, activation: Activation, form: str, layout: Tensor | None, expected_m: int
) -> None:
    constants = activations.pack(op, activation)
    _gemm(*fp8(op, "a", a), *weights(op, "b", b), *fp8(op, "d", d), layout, expected_m, constants, form, op)


@operation(
    "swiglu_gemm",
    aliases=row_groups.aliases,
    writes=("d", "scale_d"),
    ranges=row_groups.ranges,
    rows={"a": -2, "scale_a": -2, "d": -2, "scale_d": -2},
    any_strides={"scale_a": (-3, -2, -1), "scale_d": (-3, -2, -1)},
    numbers=("expected_m",),
)
def _gemm(
    call: Call,
    a: Tensor,
    scale_a: Tensor,
    format_a: str,
    b: Tensor,
    scale_b: Tensor,
    format_b: str,
    d: Tensor,
    scale_d: Tensor,
    format_d: str,
    layout: Tensor | None,
    expected_m: int,
    activation: Sequence[float],
    form: str,
    op: str,
) -> None:
    """`form` is "dense", or one of `row_groups.FORMS`."""
    groups, constants = row_groups.FORMS.get(form), activations.unpack(activation)
    formats = (
        row_groups.check_inputs(call, groups, BLOCK_SCALES, gated=constants.gated)
        if groups
        else operands.check_operands(call, 2, 2, BLOCK_SCALES, gated=constants.gated)
    )
    inner = activations.check_inner(call.check, "b", operands.shape_of(call, "b")[-2], constants.gated)
    _check_output(call, a, inner, d, scale_d)
    if d.numel() == 0:
        return
    if not call.on_gpu:
        tensors = a, scale_a, *operands.for_reference(call, "b"), d, scale_d
        block_n = 1 if formats.packed else BLOCK
        return reference.activated_gemm(*tensors, constants, block_n, layout, groups.kind if groups else None)
    output = ActivatedOutput(call.view("d"), call.view("scale_d"), constants)
    if groups:
        return row_groups.run(call, groups, formats, output)
    planning.run_dense(call, formats, output)


def _check_output(call: Call, a: Tensor, inner: int, d: Tensor, scale_d: Tensor) -> None:
    check = call.check
    check.exactly("d", d, torch.float8_e4m3fn, (*a.shape[:-1], inner), "the operands give")
    check.tensor("scale_d", scale_d, (torch.float32,), a.dim())
    operands.check_scales(call, "d", 1, BLOCK)
    if d.numel() and not fits_tma(d):
        raise check.fail(
            f"`d` has strides {d.stride()} and starts at {d.data_ptr():#x}, but needs a last stride of 1, "
            "and rows that start at multiples of 16 bytes"
        )
