"""From a router's choices, or the ends of groups, to rows and blocks; and from rows back to tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import training as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.experts import sorted_pairs
from deep_gemm.configs.gemm import Choices
from deep_gemm.configs.launch import Arg, under
from deep_gemm.configs.params import BLOCK, LayoutKind
from deep_gemm.configs.schedulers import choices_values
from deep_gemm.nn.training.launching import launch
from deep_gemm.ops.call import Call, view_of
from deep_gemm.ops.operation import operation
from deep_gemm.reference import training as reference
from deep_gemm.reference.moe import local_experts


def most_blocks(rows: int, groups: int) -> int:
    """Enough for any division of the rows. A weight gradient has a plan for each count, so counts come in steps."""
    return align(rows // BLOCK + groups, 8)


def _sorted(
    ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, first_expert: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, sources, ends = (ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, [ids.numel()], [experts]))
    return rows, sources, ids.new_empty(ids.numel(), dtype=torch.float32), ends


@operation("experts_sort", label="fp8_experts", fake=_sorted)
def sort(
    call: Call, ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, first_expert: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each pair's row, or -1; each live row's token and its routing weight; and the row at which each expert ends."""
    if not call.on_gpu:
        return reference.sort(local_experts(ids, first_expert, expert_map), weights, experts)
    rows, sources, factors, ends = _sorted(*call.args)
    ids, table = ids.contiguous(), None
    call.arguments["ids"] = ids.data_ptr()
    if expert_map is not None:
        expert_map = expert_map.contiguous()
        table, call.arguments["expert_map"] = view_of("expert_map", expert_map), expert_map.data_ptr()
    choices = choices_values(Choices(view_of("ids", ids), call.view("weights"), experts, first_expert, table))
    values = {**under("choices", choices), "rows": rows, "sources": sources, "factors": factors, "ends": ends}
    ctas = min(ceil_div(max(ids.numel(), 1), kernels.SORT.threads), call.limits.sms)  # Each reads all the ids.
    launch(call, kernels.SORT, values, (ctas,))
    return rows, sources, factors, ends


def _divided(offsets: Tensor, rows: int, op: str) -> tuple[Tensor, Tensor]:
    return offsets.new_empty(offsets.shape), offsets.new_empty((most_blocks(rows, offsets.shape[0]), 2))


@operation("experts_divide", fake=_divided)
def divide(call: Call, offsets: Tensor, rows: int, op: str) -> tuple[Tensor, Tensor]:
    """The groups' ends, in order and within `rows`; and the first row and the height of each block."""
    if not call.on_gpu:
        return reference.divide(offsets, rows, most_blocks(rows, len(offsets)))
    ends, blocks = _divided(*call.args)
    layout = under("layout", {"kind": LayoutKind.ENDS, "groups": len(ends), "limit": rows, "alignment": 1})
    values = {**layout, "layout.values": offsets.contiguous(), "ends": ends, "blocks": blocks, "count": len(blocks)}
    launch(call, kernels.DIVIDE, values, (1,))
    return ends, blocks


@operation("experts_zero_tail", label="fp8_grouped_linear", writes=("d",), always_computes=True)
def zero_tail(call: Call, d: Tensor, ends: Tensor) -> None:
    """Zeroes the rows of a contiguous BF16 `d` that belong to no group."""
    if not call.on_gpu:
        d[int(ends[-1]) :] = 0
        return
    values = {"ends": ends, "data": d, "groups": len(ends), "rows": len(d), "vectors": d.shape[1] // 8}
    launch(call, kernels.ZERO_TAIL, values, (min(len(d), call.limits.sms),))


def _combined(outputs: Tensor, rows: Tensor, weights: Tensor | None, share: float) -> Tensor:
    return outputs.new_empty((rows.shape[0], outputs.shape[1]))


@operation("experts_combine", label="fp8_experts", fake=_combined)
def combine(call: Call, outputs: Tensor, rows: Tensor, weights: Tensor | None, share: float) -> Tensor:
    """Each token's sum over its rows of `outputs`, times `weights`. About a `share` of the pairs have a row."""
    if not call.on_gpu:
        return reference.combine(outputs, rows, weights)
    y, (tokens, top_k) = _combined(*call.args), rows.shape
    call.arguments["y"] = y.data_ptr()
    views = call.view("outputs"), Arg("rows"), call.optional_view("weights"), view_of("y", y)
    launch(call, *sorted_pairs.combine(*views, top_k, tokens, top_k * share, call.limits)[:3])
    return y
