"""From a router's choices, or the ends of groups, to rows and blocks; and from rows back to tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import training as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.experts import sorted_pairs
from deep_gemm.configs.gemm import Choices
from deep_gemm.configs.launch import Arg, Launch, Values, View, under
from deep_gemm.configs.params import BLOCK, GroupLayout, LayoutKind, matrix_values
from deep_gemm.configs.schedulers import choices_values
from deep_gemm.nn.training.launching import addresses, launch
from deep_gemm.ops.call import Call, dtype_name, no_range
from deep_gemm.ops.operation import operation
from deep_gemm.reference import training as reference
from deep_gemm.reference.moe import local_experts
from deep_gemm.runtime.results import Result, fake_of


def most_blocks(rows: int, groups: int) -> int:
    """Enough for any division of the rows. A weight gradient has a plan for each count, so counts come in steps."""
    return align(rows // BLOCK + groups, 8)


def _sorted(ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, first_expert: int) -> list[Result]:
    return [
        Result("rows", tuple(ids.shape), torch.int32),
        Result("sources", (ids.numel(),), torch.int32),
        Result("factors", (ids.numel(),), torch.float32),
        Result("ends", (experts,), torch.int32),
    ]


@operation("experts_sort", label="fp8_experts", fake=fake_of(_sorted), ranges=no_range)
def sort(
    call: Call, ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, first_expert: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each pair's row, or -1; each live row's token and its routing weight; and the row at which each expert ends."""
    if not call.on_gpu:
        return reference.sort(local_experts(ids, first_expert, expert_map), weights, experts)
    if not ids.is_contiguous() or not (expert_map is None or expert_map.is_contiguous()):
        return sort(ids.contiguous(), weights, None if expert_map is None else expert_map.contiguous(), *call.args[3:])
    results = _sorted(*call.args)
    choices = Choices(call.view("ids"), call.view("weights"), experts, first_expert, call.optional_view("expert_map"))
    values = {**under("choices", choices_values(choices)), **{each.name: Arg(each.name) for each in results}}
    ctas = min(ceil_div(max(ids.numel(), 1), kernels.SORT.threads), call.limits.sms)  # Each reads all the ids.
    return launch(call, kernels.SORT, values, (ctas,), results)  # type: ignore[no-any-return]


def _divided(offsets: Tensor, rows: int, op: str) -> list[Result]:
    groups = offsets.shape[0]
    return [Result("ends", (groups,), torch.int32), Result("blocks", (most_blocks(rows, groups), 2), torch.int32)]


@operation("experts_divide", fake=fake_of(_divided), ranges=no_range)
def divide(call: Call, offsets: Tensor, rows: int, op: str) -> tuple[Tensor, Tensor]:
    """The groups' ends, in order and within `rows`; and the first row and the height of each block."""
    count = most_blocks(rows, len(offsets))
    if not call.on_gpu:
        return reference.divide(offsets, rows, count)
    if not offsets.is_contiguous():
        return divide(offsets.contiguous(), rows, op)
    layout = under("layout", GroupLayout(Arg("offsets"), LayoutKind.ENDS, len(offsets), rows, 1)._asdict())
    values = {**layout, "ends": Arg("ends"), "blocks": Arg("blocks"), "count": count}
    return launch(call, kernels.DIVIDE, values, (1,), _divided(*call.args))  # type: ignore[no-any-return]


@operation("experts_zero_tail", label="fp8_grouped_linear", writes=("d",), always_computes=True, ranges=no_range)
def zero_tail(call: Call, d: Tensor, ends: Tensor) -> None:
    """Zeroes the rows of a contiguous BF16 `d` that belong to no group."""
    if not call.on_gpu:
        d[int(ends[-1]) :] = 0
        return
    values: Values = {
        "ends": Arg("ends"),
        "data": Arg("d"),
        "groups": len(ends),
        "rows": len(d),
        "vectors": d.shape[1] // 8,
    }
    call.run([Launch(kernels.ZERO_TAIL, values, (min(len(d), call.limits.sms),))])


def _combined(outputs: Tensor, rows: Tensor, weights: Tensor | None, share: float) -> list[Result]:
    return [Result("y", (rows.shape[0], outputs.shape[1]), outputs.dtype)]


@operation("experts_combine", label="fp8_experts", fake=fake_of(_combined), ranges=no_range)
def combine(call: Call, outputs: Tensor, rows: Tensor, weights: Tensor | None, share: float) -> Tensor:
    """Each token's sum over its rows of `outputs`, times `weights`. About a `share` of the pairs have a row."""
    if not call.on_gpu:
        return reference.combine(outputs, rows, weights)
    results, (tokens, top_k) = _combined(*call.args), rows.shape
    y = View(Arg("y"), "bfloat16", results[0].shape, (outputs.shape[1], 1))
    views = call.view("outputs"), Arg("rows"), call.optional_view("weights"), y
    spec, values, grid, *_ = sorted_pairs.combine(*views, top_k, tokens, top_k * share, call.limits)
    return launch(call, spec, values, grid, results)  # type: ignore[no-any-return]


def _gradient(dots: Tensor, rows: Tensor, dtype: torch.dtype) -> list[Result]:
    return [Result("result", tuple(rows.shape), dtype)]


@operation("experts_routing_gradient", label="fp8_experts", fake=fake_of(_gradient), ranges=no_range)
def gradient(call: Call, dots: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of each pair's row of `dots`, or zero if it has no row."""
    if not call.on_gpu:
        return reference.routing_gradient(dots, rows, dtype)
    pairs, spec = rows.numel(), kernels.ROUTING_GRADIENT
    result = under("result", matrix_values(View(Arg("result"), dtype_name(dtype), (1, pairs), (pairs, 1))))
    values = {**addresses(call, "dots", "rows"), **result, "pairs": pairs, "parts": dots.shape[1]}
    return launch(call, spec, values, (ceil_div(pairs, spec.threads),), _gradient(*call.args))  # type: ignore[no-any-return]
