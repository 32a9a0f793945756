"""A whole layer of experts: from the router's choices to each token's weighted sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.activation import Activation
from deep_gemm.configs import catalog, experts
from deep_gemm.configs.experts.layer import OWN_PLANS, Layer
from deep_gemm.configs.experts.sorted_pairs import MAX_TOP_K
from deep_gemm.configs.gemm import Choices
from deep_gemm.configs.launch import Step
from deep_gemm.jit import environment
from deep_gemm.ops import activations, arguments, expert_weights
from deep_gemm.ops.activations import SIZE_MULTIPLE
from deep_gemm.ops.call import Call, most_rows
from deep_gemm.ops.checks import FLOAT_DTYPES, MAX_SIZE, Checker
from deep_gemm.ops.gemm import planning
from deep_gemm.ops.gemm.operands import Weights, weights
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import dense_copy, has_aligned_rows
from deep_gemm.reference import moe as reference

MAX_WIDTH = 2**20  # Of hidden and of inner.

_OP = "fp8_moe"


def fp8_moe(
    x: Tensor,
    w_gate_up: Weights,
    w_down: Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: Activation = activations.DEFAULT,
    bias_gate_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x`, BF16 or FP16 `[tokens, hidden]`, through its experts, and returns their weighted sum.

    `w_gate_up` is `[experts, 2 * inner, hidden]`, gate rows first, and `w_down` is `[experts, hidden, inner]`, each a
    pair of FP8 data and its scales: for blocks of 128x128, or `[experts, N, 1]`. Either may instead be a result of
    `prepare_mxfp4`. Biases are `[experts, N]`.

    The weights belong to the experts from `first_expert` on, unless `expert_map` gives each id's place among them. Any
    other id in `topk_ids` `[tokens, top_k]`, such as -1, is skipped. `total_experts`, the number that the router
    chooses from, helps to choose kernels. With `weights_on_input`, `topk_weights` multiply the token and not the
    result. `out` may be `x`.
    """
    gate_up, gate_up_scales, gate_up_format = weights(_OP, "w_gate_up", w_gate_up)
    down, down_scales, down_format = weights(_OP, "w_down", w_down)
    new: Any = _moe(
        x,
        gate_up,
        gate_up_scales,
        gate_up_format,
        down,
        down_scales,
        down_format,
        topk_ids,
        topk_weights,
        bias_gate_up,
        bias_down,
        expert_map,
        out,
        activations.pack(_OP, activation),
        arguments.integer(_OP, "first_expert", first_expert),
        0 if total_experts is None else arguments.integer(_OP, "total_experts", total_experts, 1),
        bool(weights_on_input),
    )
    return new if out is None else out


def most_tokens(tokens: int) -> int:
    """The top of the range of token counts that shares a plan with this one."""
    return tokens if tokens <= OWN_PLANS else most_rows(tokens)


@operation(
    _OP,
    label=_OP,
    writes=("out",),
    allocates="out",
    in_place={"x": "out"},
    always_computes=True,
    ranges=lambda values: most_tokens(values["m"]),
    rows={"x": -2, "topk_ids": -2, "topk_weights": -2, "out": -2},
)
def _moe(
    call: Call,
    x: Tensor,
    w_gate_up: Tensor,
    scale_w_gate_up: Tensor,
    format_w_gate_up: str,
    w_down: Tensor,
    scale_w_down: Tensor,
    format_w_down: str,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias_gate_up: Tensor | None,
    bias_down: Tensor | None,
    expert_map: Tensor | None,
    out: Tensor,
    activation: Sequence[float],
    first_expert: int,
    total_experts: int,
    weights_on_input: bool,
) -> None:
    """`total_experts` is 0 if the caller did not say."""
    constants = activations.unpack(activation)
    count = _check_sizes(call, x, constants.gated)
    check_routing(call.check, len(x), topk_ids, topk_weights, expert_map, first_expert, total_experts)
    if most_tokens(len(x)) * topk_ids.shape[1] > MAX_SIZE:
        raise call.check.fail(
            f"`topk_ids` has shape {tuple(topk_ids.shape)}, but may have at most about {MAX_SIZE} ids"
        )
    if not call.on_gpu:
        gate_up, down = (expert_weights.for_reference(call, name) for name in ("w_gate_up", "w_down"))
        local = reference.local_experts(topk_ids, first_expert, expert_map)
        options = constants, bias_gate_up, bias_down, weights_on_input
        out.copy_(reference.moe(x, gate_up, down, local, topk_weights, *options))
    elif topk_ids.numel() == 0:
        out.zero_()
    elif copies := _copies(call):
        call.again(**copies)
        if "out" in copies:
            out.copy_(copies["out"])
    else:
        call.run(_steps(call, count))


def _copies(call: Call) -> dict[str, Tensor]:
    """Contiguous stand-ins for the tensors that the kernels cannot use where they are."""
    unfit = [name for name in ("x", "out") if not has_aligned_rows(call[name])]
    unfit += [name for name in ("bias_gate_up", "bias_down") if call[name] is not None and call[name].stride(1) != 1]
    unfit += [name for name in ("topk_ids", "expert_map") if call[name] is not None and not call[name].is_contiguous()]
    return {name: dense_copy(call[name]) for name in unfit}


def _steps(call: Call, count: int) -> list[Step]:
    (gate_up, copy_gate_up), (down, copy_down) = (expert_weights.for_kernels(call, x) for x in ("w_gate_up", "w_down"))
    first, table, limits = call["first_expert"], call["expert_map"], call.limits
    total = len(table) if table is not None else call["total_experts"] or first + count
    layer = Layer(
        x=call.view("x"),
        out=call.view("out"),
        gate_up=gate_up,
        down=down,
        choices=Choices(
            call.view("topk_ids"), call.view("topk_weights"), count, first, call.optional_view("expert_map")
        ),
        activation=activations.unpack(call["activation"]),
        bias_gate_up=call.optional_view("bias_gate_up"),
        bias_down=call.optional_view("bias_down"),
        weights_on_input=call["weights_on_input"],
        max_tokens=most_tokens(len(call["x"])),
        total_experts=max(total, count),
    )
    (first_gemm, second_gemm), steps = experts.plan(layer, limits)
    environment.report("DG_PRINT_CONFIGS", f"up to {layer.max_tokens} tokens: {first_gemm}; then {second_gemm}")
    planning.warm_up(
        catalog.specs_of(steps), lambda: catalog.specs_for_any_tokens(layer, limits, planning.WARM_UP_ROWS)
    )
    return [*copy_gate_up, *copy_down, *steps]


def _check_sizes(call: Call, x: Tensor, gated: bool) -> int:
    """Returns the number of experts here."""
    check = call.check
    check.tensor("x", x, (torch.bfloat16, torch.float16), 2)
    check.exactly("out", call["out"], x.dtype, x.shape, "must match `x`, which has")
    hidden = x.shape[1]
    if not 0 < hidden <= MAX_WIDTH or hidden % SIZE_MULTIPLE:
        raise check.fail(
            f"`x` has {hidden} columns, but needs a positive multiple of {SIZE_MULTIPLE} up to {MAX_WIDTH}"
        )

    count, rows, _ = shape = expert_weights.check(call, "w_gate_up", gated)
    check.groups("w_gate_up", count)
    inner = activations.check_inner(check, "w_gate_up", rows, gated)
    if not 0 < inner <= MAX_WIDTH:
        raise check.fail(f"`w_gate_up` has {rows} rows, but inner must be positive and at most {MAX_WIDTH}")
    if shape != (expected := (count, rows, hidden)):
        raise check.fail(f"`w_gate_up` has shape {shape}, but the width of `x` needs {expected}")
    if (shape := expert_weights.check(call, "w_down")) != (expected := (count, hidden, inner)):
        raise check.fail(f"`w_down` has shape {shape}, but `w_gate_up` with this activation needs {expected}")

    for name, width in ("bias_gate_up", rows), ("bias_down", hidden):
        if (bias := call[name]) is not None:
            check.tensor(name, bias, FLOAT_DTYPES, 2)
            check.shape(name, bias, (count, width), "a value for each row of each expert needs")
    return count


def check_routing(
    check: Checker,
    tokens: int,
    ids: Tensor,
    weights: Tensor,
    table: Tensor | None,
    first_expert: int,
    total_experts: int,
) -> None:
    check.tensor("topk_ids", ids, (torch.int32, torch.int64), 2)
    check.tensor("topk_weights", weights, FLOAT_DTYPES, 2)
    top_k = ids.shape[1]
    check.shape("topk_ids", ids, (tokens, top_k), "a row for each token of `x` needs")
    check.shape("topk_weights", weights, ids.shape, "must match `topk_ids`, which has")
    if top_k > MAX_TOP_K:
        raise check.fail(f"`topk_ids` has shape {tuple(ids.shape)}, but may have at most {MAX_TOP_K} ids a token")
    for name, value in ("first_expert", first_expert), ("total_experts", total_experts):
        if value > MAX_SIZE:
            raise check.fail(f"`{name}` is {value}, but may be at most {MAX_SIZE}")
    if table is None:
        return
    check.tensor("expert_map", table, (torch.int32,), 1)
    if first_expert:
        raise check.fail(f"got both `expert_map` and `first_expert` = {first_expert}, but takes at most one of them")
    if len(table) == 0:
        raise check.fail("`expert_map` is empty, but needs an entry for each expert that the router chooses from")
    if total_experts:
        check.shape("expert_map", table, (total_experts,), "`total_experts` needs")
