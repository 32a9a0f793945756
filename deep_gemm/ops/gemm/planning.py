"""From the checked tensors of a GEMM to its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from deep_gemm import jit
from deep_gemm.configs import catalog, dense, grouped, repack
from deep_gemm.configs.formats import Bf16, Format, Formats, Mxfp4
from deep_gemm.configs.gemm import ActivatedOutput, Gemm, LinearOutput, Operand, RowGroups, Store
from deep_gemm.configs.launch import Arg, Limits, Step
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.tactic import Tactic
from deep_gemm.jit import environment
from deep_gemm.ops.call import Call, range_of_m
from deep_gemm.ops.checks import TMA_ALIGNMENT
from deep_gemm.ops.gemm import operands
from deep_gemm.ops.strides import aligned_copy, dense_copy, fits_tma

WARM_UP_ROWS = 16384  # Serving engines call every M up to this at start-up.

_seen: dict[object, object] = {}


def run(
    call: Call,
    formats: Formats,
    output: LinearOutput | ActivatedOutput,
    choose: Callable[[Gemm], Tactic],
    groups: RowGroups | None = None,
) -> None:
    """Plans and launches the product of the call's `a` and `b`."""
    if copies := _copies(call, transposable="b" if groups else "ab"):
        return call.again(**copies)
    (a, copy_a), (b, copy_b) = operand(call, "a", formats.a), operand(call, "b", formats.b)
    gemm = Gemm(a, b, output, groups)
    call.run([*copy_a, *copy_b, *choose(gemm).launches(gemm)])


def run_dense(call: Call, formats: Formats, output: LinearOutput | ActivatedOutput) -> None:
    run(call, formats, output, lambda gemm: choose_dense(gemm, range_of_m(call.arguments), call.limits))


def operand(call: Call, name: str, format: Format) -> tuple[Operand, list[Step]]:
    """An argument as the kernels read it, and the steps that first copy FP8 data which TMA cannot read in place."""
    data, scales = call.view(name), call.optional_view(f"scale_{name}")
    if operands.is_prepared(call, name):
        units = data._replace(shape=operands.shape_of(call, name), strides=(*data.strides[:-2], 1))
        return Operand(Mxfp4(), units, None, scales), []
    if fits_tma(call[name]):
        return Operand(format, data, scales), []
    if isinstance(format, Bf16):
        return Operand(Bf16(transposed=True), data), []
    scratch, copy = repack.scratch_for(f"{name}_copy", data, data.shape[-1])
    return Operand(format, copy, scales), [scratch, repack.k_major(data, copy)]


def linear_output(call: Call, **options: Any) -> LinearOutput:
    """`alpha * product + bias + c`, with those of the three that the call has."""
    alpha = Arg("alpha") if "alpha" in call.arguments else 1.0
    terms = call.optional_view("c"), call.optional_view("bias"), alpha
    return LinearOutput(call.view("d"), store_for(call["d"], call["c"]), *terms, **options)


def store_for(d: Tensor, c: Tensor | None) -> Store:
    if not fits_tma(d) or d.shape[-1] * d.itemsize % TMA_ALIGNMENT:
        return Store.BY_THREADS
    if c is None:
        return Store.TMA_STORE
    if d.itemsize == 2:
        return Store.TMA_STORE_SUM if c.dtype == d.dtype and fits_tma(c) else Store.BY_THREADS
    return Store.TMA_ADD if c.data_ptr() == d.data_ptr() else Store.BY_THREADS


def choose_dense(gemm: Gemm, most_rows: int, limits: Limits) -> Tactic:
    problem = Problem.of(gemm, most_rows, limits)
    # In a weight gradient M never changes.
    varies = not (problem.formats.scale_for_each_column or problem.formats.a.transposed)
    return chosen(problem, dense.choose(problem), lambda: catalog.specs_for_any_m(problem, WARM_UP_ROWS * varies))


def choose_m_grouped(gemm: Gemm, most_rows: int, hint: int, limits: Limits, signal_columns: int = 0) -> Tactic:
    """`hint` is the caller's guess at a group's rows, or 0."""
    assert isinstance(gemm.groups, RowGroups)
    _, kind, groups, _, alignment = gemm.groups.layout
    assert isinstance(groups, int) and isinstance(alignment, int)
    problem = Problem.of(gemm, grouped.expected_rows(kind, groups, most_rows, alignment, hint), limits)
    tactic = grouped.choose_m_grouped(problem, signal_columns)
    return chosen(problem, tactic, lambda: [config.spec for config in grouped.suitable(grouped.M_GROUPED, problem)])


def chosen(problem: Problem, tactic: Tactic, relatives: Callable[[], list[jit.KernelSpec]] | None = None) -> Tactic:
    """Reports a choice. If its kernel must be compiled, this starts on those that other values of M will need."""
    environment.report("DG_PRINT_CONFIGS", f"M={problem.m} N={problem.n} K={problem.k}: {tactic}")
    if relatives:
        warm_up([tactic.config.spec], relatives)
    return tactic


def warm_up(needed: Iterable[jit.KernelSpec], relatives: Callable[[], list[jit.KernelSpec]]) -> None:
    """If a kernel is needed for the first time and must be compiled, starts on its relatives in the background."""
    mine = object()
    if any(_seen.setdefault(spec, mine) is mine and jit.find(spec) is None for spec in needed):
        jit.compile_in_background(relatives)


def _copies(call: Call, transposable: Iterable[str]) -> dict[str, Tensor]:
    """Copies, by torch, of the inputs that no kernel can read. BF16 operands in `transposable` may be column-major."""
    copies = {}
    for name in "ab":
        x, scales = call[name], call[f"scale_{name}"]
        if x.shape[-1] == 0:  # A tensor map cannot be empty, and zeros add nothing.
            copies[name] = x.new_zeros(*x.shape[:-1], 16)
            if scales is not None:
                copies[f"scale_{name}"] = x.new_zeros(*scales.shape[:-1], 1, dtype=torch.float32)
        elif call[f"format_{name}"] == "bf16" and not (fits_tma(x) or (name in transposable and fits_tma(x.mT))):
            copies[name] = aligned_copy(x)
    for name in ("c", "bias"):
        if (x := call[name]) is not None and x.stride(-1) != 1:
            copies[name] = dense_copy(x)
    return copies
