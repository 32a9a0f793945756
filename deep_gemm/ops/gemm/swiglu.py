"""FP8 GEMMs whose epilogue applies SwiGLU and casts to FP8 again, as the first half of a feed-forward layer does."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.gemm import ActivatedOutput, Activation
from deep_gemm.configs.params import BLOCK, LayoutKind
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, most_rows
from deep_gemm.ops.gemm import operands, planning, row_groups
from deep_gemm.ops.gemm.operands import BLOCK_SCALES, Pair, fp8, weights
from deep_gemm.ops.operation import operation
from deep_gemm.reference import dense as dense_reference
from deep_gemm.reference.swiglu import quantize_swiglu


def fp8_gemm_nt_swiglu(a: Pair, b: Pair, d: Pair) -> None:
    """Writes `silu(a @ gate.T) * (a @ up.T)` to `d` in 1x128 blocks of FP8, straight from the FP32 products.

    `b` is `[2 * inner, K]`, gate rows first, and 128 divides `inner`. `d` is E4M3 `[M, inner]` with rows aligned to
    16 bytes, and FP32 scales `[M, inner / 128]` at any strides.
    """
    _call("fp8_gemm_nt_swiglu", a, b, d, "dense", None, 0)


def m_grouped_fp8_gemm_nt_masked_swiglu(a: Pair, b: Pair, d: Pair, masked_m: Tensor, expected_m: int) -> None:
    """`m_grouped_fp8_gemm_nt_masked` with the epilogue of `fp8_gemm_nt_swiglu`."""
    op = "m_grouped_fp8_gemm_nt_masked_swiglu"
    _call(op, a, b, d, "masked", masked_m, arguments.integer(op, "expected_m", expected_m))


def m_grouped_fp8_gemm_nt_ragged_swiglu(a: Pair, b: Pair, d: Pair, offsets: Tensor) -> None:
    """`m_grouped_fp8_gemm_nt_ragged` with the epilogue of `fp8_gemm_nt_swiglu`."""
    _call("m_grouped_fp8_gemm_nt_ragged_swiglu", a, b, d, "ragged", offsets, 0)


def _call(op: str, a: Pair, b: Pair, d: Pair, form: str, layout: Tensor | None, expected_m: int) -> None:
    _gemm(*fp8(op, "a", a), *weights(op, "b", b), *fp8(op, "d", d), layout, expected_m, form, op)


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
    form: str,
    op: str,
) -> None:
    """`form` is "dense", or one of `row_groups.FORMS`."""
    groups = row_groups.FORMS.get(form)
    formats = (
        row_groups.check_inputs(call, groups, BLOCK_SCALES)
        if groups
        else operands.check_operands(call, 2, 2, BLOCK_SCALES)
    )
    _check_output(call, a, b, d, scale_d)
    if d.numel() == 0:
        return
    if not call.on_gpu:
        return _run_reference(call, groups, d, scale_d)
    output = ActivatedOutput(call.view("d"), call.view("scale_d"), Activation())
    if groups:
        return row_groups.run(call, groups, formats, output)
    planning.run(call, formats, output, lambda it: planning.choose_dense(it, most_rows(len(a)), call.limits))


def _check_output(call: Call, a: Tensor, b: Tensor, d: Tensor, scale_d: Tensor) -> None:
    check = call.check
    if b.shape[-2] % (2 * BLOCK):
        raise check.fail(f"`b` has {b.shape[-2]} rows, but needs 2 * inner, with inner a multiple of {BLOCK}")
    check.exactly("d", d, torch.float8_e4m3fn, (*a.shape[:-1], b.shape[-2] // 2), "the operands give")
    check.tensor("scale_d", scale_d, (torch.float32,), a.dim())
    operands.check_scales(call, "d", 1, BLOCK)
    if d.numel() and not planning.fits_tma(d):
        raise check.fail(
            f"`d` has strides {d.stride()} and starts at {d.data_ptr():#x}, but needs a last stride of 1, "
            "and rows that start at multiples of 16 bytes"
        )


def _run_reference(call: Call, groups: row_groups.Form | None, d: Tensor, scale_d: Tensor) -> None:
    product = d.new_zeros(*d.shape[:-1], call["b"].shape[-2], dtype=torch.float32)
    rows, layout = torch.arange(d.shape[-2], device=d.device), call["layout"]
    if groups is None:
        dense_reference.gemm(call["a"], call["scale_a"], call["b"], call["scale_b"], product)
        live = rows >= 0
    else:
        row_groups.run_reference(call, groups, product)
        live = rows < (layout[:, None] if groups.kind == LayoutKind.COUNTS else layout.max())
    data, scales = quantize_swiglu(product[live])
    d.view(torch.uint8)[live], scale_d[live] = data.view(torch.uint8), scales
