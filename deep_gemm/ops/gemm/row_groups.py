"""The operation behind the M-grouped GEMMs, and the forms in which a tensor says which rows are whose."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import Formats
from deep_gemm.configs.gemm import ActivatedOutput, Gemm, LinearOutput, RowGroups
from deep_gemm.configs.launch import Arg
from deep_gemm.configs.params import WGMMA_M, GroupLayout, LayoutKind
from deep_gemm.configs.tactic import Tactic
from deep_gemm.ops.call import Call, M, most_rows
from deep_gemm.ops.gemm import operands, planning, raw_fp4
from deep_gemm.ops.operation import operation
from deep_gemm.reference import m_grouped as reference


class Form(NamedTuple):
    argument: str  # The caller's name for the tensor.
    parameter: str  # Ours: `row_ids` has M entries, and `layout` has one for each group.
    kind: LayoutKind
    aligned: bool  # Whether groups start at multiples of the process-wide alignment.


FORMS = {
    "row_ids": Form("grouped_layout", "row_ids", LayoutKind.ROW_IDS, aligned=True),
    "prefix_sums": Form("grouped_layout", "layout", LayoutKind.ENDS, aligned=True),
    "ragged": Form("offsets", "layout", LayoutKind.ENDS, aligned=False),
    "masked": Form("masked_m", "layout", LayoutKind.COUNTS, aligned=False),
}


def aliases(args: tuple[Any, ...]) -> dict[str, str]:
    """For operations whose last two arguments are a form and a label."""
    form = FORMS.get(args[-2])
    return {} if form is None else {form.parameter: form.argument}


def ranges(values: dict[str, Any]) -> Hashable:
    """The size that a signal needs depends on M itself."""
    return values["m"] if "signal" in values else most_rows(values["m"]), most_rows(values["expected_m"])


@operation(
    "m_grouped_gemm",
    aliases=aliases,
    writes=("d", "signal"),
    ranges=ranges,
    rows={"a": -2, "scale_a": -2, "d": -2, "row_ids": -1},
    any_strides={"scale_a": (-3, -2, -1)},
    numbers=("expected_m",),
)
def gemm(
    call: Call,
    a: Tensor,
    scale_a: Tensor | None,
    format_a: str,
    b: Tensor,
    scale_b: Tensor | None,
    format_b: str,
    d: Tensor,
    row_ids: Tensor | None,
    layout: Tensor | None,
    signal: Tensor | None,
    alpha: float,
    expected_m: int,
    blocks: Sequence[int],
    zero_padding: bool,
    signal_columns: int,
    form: str,
    op: str,
) -> None:
    """`signal_columns` is the width of the tiles that `signal` counts."""
    if replaced := raw_fp4.replacements(call, 3):
        return call.again(**replaced)
    groups = FORMS[form]
    formats = check_inputs(call, groups, operands.BLOCK_SCALES, operands.ROW_SCALES)
    call.check.output(d, (*a.shape[:-1], operands.shape_of(call, "b")[1]))
    if signal is not None:
        if formats.packed and signal_columns < 128:
            raise call.check.fail("`max_block_n` is below 128, but must be at least that for MXFP4 weights")
        _check_signal(call, signal, len(a) * ceil_div(a.shape[1], WGMMA_M))
    if d.numel() == 0:
        return
    if call.on_gpu:
        output = planning.linear_output(call, signal=None if signal is None else Arg("signal"))
        return run(call, groups, formats, output, zero_padding, signal_columns)
    tensors = a, scale_a, *operands.for_reference(call, "b"), d, call[groups.parameter]
    reference.in_any_form(*tensors, groups.kind, call.alignment if groups.aligned else 1, zero_padding, alpha)
    if signal is not None and layout is not None:
        reference.count_tiles(signal, layout, d.shape[1], ceil_div(d.shape[2], signal_columns))


def check_inputs(call: Call, form: Form, *recipes: tuple[int, int, int], gated: bool = False) -> Formats:
    check, layout = call.check, call[form.parameter]
    formats = operands.check_operands(call, 3 if form.kind == LayoutKind.COUNTS else 2, 3, *recipes, gated=gated)
    check.groups("b", len(call["b"]))
    check.strided(form.argument, layout)
    if form.kind == LayoutKind.ROW_IDS:
        check.indices(form.argument, layout, len(call["a"]), "an id for each row of `a` needs")
    else:
        check.indices(form.argument, layout, len(call["b"]), "an entry for each group of `b` needs")
    return formats


def run(
    call: Call,
    form: Form,
    formats: Formats,
    output: LinearOutput | ActivatedOutput,
    zero_padding: bool = False,
    signal_columns: int = 0,
) -> None:
    def choose(product: Gemm) -> Tactic:
        rows, hint = most_rows(call["a"].shape[-2]), most_rows(call["expected_m"])
        return planning.choose_m_grouped(product, rows, hint, call.limits, signal_columns)

    layout = GroupLayout(Arg(form.parameter), form.kind, len(call["b"]), M, call.alignment if form.aligned else 1)
    planning.run(call, formats, output, choose, RowGroups(layout, zero_padding))


def _check_signal(call: Call, signal: Tensor, needed: int) -> None:
    call.check.tensor("signal", signal, (torch.int32,), None)
    if signal.numel() < needed or not signal.is_contiguous():
        raise call.check.fail(
            f"`signal` has shape {tuple(signal.shape)} and strides {signal.stride()}, but needs {needed} "
            f"contiguous entries: one for each {WGMMA_M} rows of each group"
        )
