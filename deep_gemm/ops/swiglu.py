"""FP8 GEMMs whose epilogue applies SwiGLU and casts to FP8 again, as the first half of a feed-forward layer does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm.configs.params import BLOCK, LayoutKind
from deep_gemm.ops import arguments, gemm_plan, m_grouped
from deep_gemm.ops.arguments import DEFAULT_BLOCKS, Pair
from deep_gemm.ops.checks import Checker
from deep_gemm.ops.gemm import Gemm, fits_tma, signature
from deep_gemm.ops.library import operator
from deep_gemm.ops.m_grouped import Grouping
from deep_gemm.reference import dense as dense_reference
from deep_gemm.reference import m_grouped as grouped_reference
from deep_gemm.reference.swiglu import quantize_swiglu
from deep_gemm.runtime.positional import Plan


def fp8_gemm_nt_swiglu(a: Pair, b: Pair, d: Pair) -> None:
    """Writes `silu(a @ gate.T) * (a @ up.T)` to `d` in 1x128 blocks of FP8, straight from the FP32 products.

    `b` is `[2 * inner, K]`, gate rows first, and 128 divides `inner`. `d` is E4M3 `[M, inner]` with rows aligned to
    16 bytes, and FP32 scales `[M, inner / 128]` at any strides.
    """
    _call("fp8_gemm_nt_swiglu", a, b, d, None, ())


def m_grouped_fp8_gemm_nt_masked_swiglu(a: Pair, b: Pair, d: Pair, masked_m: Tensor, expected_m: int) -> None:
    """`m_grouped_fp8_gemm_nt_masked` with the epilogue of `fp8_gemm_nt_swiglu`."""
    op = "m_grouped_fp8_gemm_nt_masked_swiglu"
    _call(op, a, b, d, arguments.tensor(op, "masked_m", masked_m), m_grouped.masked(op, expected_m))


def m_grouped_fp8_gemm_nt_ragged_swiglu(a: Pair, b: Pair, d: Pair, offsets: Tensor) -> None:
    """`m_grouped_fp8_gemm_nt_ragged` with the epilogue of `fp8_gemm_nt_swiglu`."""
    op = "m_grouped_fp8_gemm_nt_ragged_swiglu"
    _call(op, a, b, d, arguments.tensor(op, "offsets", offsets), m_grouped.RAGGED)


def _call(op: str, a: Pair, b: Pair, d: Pair, layout: Tensor | None, grouping: Sequence[int]) -> None:
    (_swiglu_gemm.traced if torch.compiler.is_compiling() else _swiglu_gemm.eager)(
        *arguments.unpack(op, "a", a),
        *arguments.unpack(op, "b", b),
        *arguments.unpack(op, "d", d),
        layout,
        [*grouping],
        op,
    )


@operator("swiglu_gemm", mutates=("d", "scale_d"))
def _swiglu_gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    d: Tensor,
    scale_d: Tensor,
    layout: Tensor | None,
    grouping: Sequence[int],
    op: str,
) -> None:
    gemm = Gemm(a, scale_a, b, scale_b, d)

    def plan(ready: Gemm) -> Plan:
        scales = gemm_plan.view(scale_d, gemm_plan.EXTRA)
        if layout is not None:
            return m_grouped.plan(ready, DEFAULT_BLOCKS, Grouping(*grouping), scales=scales)
        return gemm_plan.plan_dense(ready, DEFAULT_BLOCKS, scales=scales)

    gemm_plan.run(
        op,
        gemm,
        (signature(scale_d), signature(layout), *grouping),
        check=lambda: _check(gemm, scale_d, layout, grouping, op),
        reference=lambda: _run_reference(gemm, scale_d, layout, grouping),
        plan=plan,
        layout=layout,
        extra=scale_d,
    )
    increment_version(scale_d)


def _run_reference(gemm: Gemm, scale_d: Tensor, layout: Tensor | None, grouping: Sequence[int]) -> None:
    a, scale_a, b, scale_b, d = gemm[:5]
    product = a.new_zeros(*d.shape[:-1], b.shape[-2], dtype=torch.float32)
    rows = torch.arange(d.shape[-2], device=d.device)
    if layout is None:
        dense_reference.gemm(a, scale_a, b, scale_b, product)
        live = rows >= 0
    elif grouping[0] == LayoutKind.COUNTS:
        grouped_reference.masked(a, scale_a, b, scale_b, product, layout)
        live = rows < layout[:, None]
    else:
        grouped_reference.prefix_sums(a, scale_a, b, scale_b, product, layout, 1, False)
        live = rows < layout.max()
    data, scales = quantize_swiglu(product[live])
    d.view(torch.uint8)[live], scale_d[live] = data.view(torch.uint8), scales


def _check(gemm: Gemm, scale_d: Tensor, layout: Tensor | None, grouping: Sequence[int], op: str) -> None:
    a, _, b, _, d = gemm[:5]
    check = Checker(op, a)
    if layout is None:
        check.operands(gemm, DEFAULT_BLOCKS, 2, 2)
    else:
        m_grouped.check_inputs(check, gemm, DEFAULT_BLOCKS, layout, grouping[0])
    if b.shape[-2] % (2 * BLOCK):
        raise check.fail(f"`b` has {b.shape[-2]} rows, but needs 2 * inner, with inner a multiple of {BLOCK}")
    check.operand("d", d, scale_d, a.dim())
    check.shape("`d`", d, (*a.shape[:-1], b.shape[-2] // 2), "the operands give")
    check.scales("d", d, scale_d, 1, BLOCK)
    if d.numel() and not fits_tma(d):
        raise check.fail(
            f"`d` has strides {d.stride()} and starts at {d.data_ptr():#x}, but needs a last stride of 1, "
            "and rows that start at multiples of 16 bytes"
        )
    check.writable("`d`", d)
    check.writable("the scales of `d`", scale_d)
