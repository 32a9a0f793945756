"""The forward and backward passes of experts, on BF16 tokens. They keep no FP8 tensor from one to the other.

Each large intermediate is dropped after its last use, and the order of the products keeps few of them alive at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm.nn.functional import refuse_second_derivatives
from deep_gemm.nn.projection import Form, Projection
from deep_gemm.nn.training import casts, routing
from deep_gemm.ops.quantize import Quantized


class Options(NamedTuple):
    gate_up: Form
    down: Form
    activation: tuple[float, ...]
    first_expert: int


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        bias_gate_up: Tensor | None,
        bias_down: Tensor | None,
        gate_up_scales: Tensor | None,
        down_scales: Tensor | None,
        ids: Tensor,
        expert_map: Tensor | None,
        options: Options,
    ) -> Tensor:
        op, experts = options.down.op, down.shape[0]
        rows, sources, factors, ends = routing.sort(ids, weights, expert_map, experts, options.first_expert)
        ends, blocks = routing.divide(ends, ids.numel(), op)
        first = Projection(gate_up, gate_up_scales, options.gate_up, ends)
        second = Projection(down, down_scales, options.down, ends)

        pre = first.forward(_input_rows(x, blocks, sources, op), bias_gate_up)
        outputs = second.forward(casts.activate(pre, blocks, options.activation), bias_down)
        given = x if ctx.needs_input_grad[2] else None, gate_up, gate_up_scales, down, down_scales, bias_down
        ctx.save_for_backward(pre, rows, sources, factors, ends, blocks, *given)
        ctx.options, ctx.weights_dtype = options, weights.dtype
        ctx.bias_dtype = None if bias_gate_up is None else bias_gate_up.dtype
        return routing.combine(outputs, rows, weights, experts / options.down.total_experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        options, op = ctx.options, ctx.options.down.op
        refuse_second_derivatives(op)
        *made, x, gate_up, gate_up_scales, down, down_scales, bias_down = ctx.saved_tensors
        pre, rows, sources, factors, ends, blocks = _contiguous(made)
        del made
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `pre` can then go as soon as it is used.
        of_x, of_weights, of_gate_up, of_down, of_bias_gate_up, of_bias_down = ctx.needs_input_grad[:6]
        grad_x = grad_weights = grad_gate_up = grad_down = grad_bias_gate_up = grad_bias_down = None
        first = Projection(gate_up, gate_up_scales, options.gate_up, ends)
        second = Projection(down, down_scales, options.down, ends)

        both = casts.gather(grad, blocks, sources, factors, True, of_down or of_bias_down, op)
        grad_inner, grad_columns = second.input_gradient(both[:2]), both[2:]
        del both
        wanted = of_x, of_gate_up or of_bias_gate_up, of_down
        results = casts.activate_backward(pre, grad_inner, blocks, factors, options.activation, *wanted)
        pre_rows, pre_columns, inner_columns, dots = results[:2], results[2:4], results[4:6], results[6]
        del pre, grad_inner, results

        if of_weights:
            grad_weights = _routing_gradient(dots, rows, ends, grad, bias_down, ctx.weights_dtype)
        if of_bias_down:
            grad_bias_down = second.bias_gradient(grad_columns, bias_down.dtype)
        if of_down:
            grad_down = second.weight_gradient(grad_columns, inner_columns)
        del grad_columns, inner_columns

        if of_x:
            share = down.shape[0] / options.down.total_experts
            grad_x = routing.combine(first.input_gradient(pre_rows), rows, None, share)
        del pre_rows
        if of_bias_gate_up:
            grad_bias_gate_up = first.bias_gradient(pre_columns, ctx.bias_dtype)
        if of_gate_up:
            grad_gate_up = first.weight_gradient(pre_columns, _input_columns(x, blocks, sources, op))
        gradients = grad_x, grad_weights, grad_gate_up, grad_down, grad_bias_gate_up, grad_bias_down
        return *gradients, None, None, None, None, None


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, offsets: Tensor, form: Form) -> Tensor:
        ends, blocks = routing.divide(offsets, x.shape[0], form.op)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, scales, ends, blocks)
        ctx.form = form
        projection = Projection(weight, scales, form, ends, zero_tail=True)
        return projection.forward(_input_rows(x, blocks, None, form.op), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (of_x, of_weight), op = ctx.needs_input_grad[:2], ctx.form.op
        refuse_second_derivatives(op)
        x, weight, scales, *made = ctx.saved_tensors
        ends, blocks = _contiguous(made)
        grad_x = grad_weight = None
        projection = Projection(weight, scales, ctx.form, ends, zero_tail=True)
        both = casts.gather(grad, blocks, None, None, of_x, of_weight, op)
        if of_x:
            grad_x = projection.input_gradient(both[:2])
        if of_weight:
            grad_weight = projection.weight_gradient(both[2:], _input_columns(x, blocks, None, op))
        return grad_x, grad_weight, None, None, None


def _contiguous(saved: list[Tensor]) -> list[Tensor]:
    """Hooks on saved tensors may hand them back at other strides, and the kernels take only their addresses."""
    return [x.contiguous() for x in saved]


def _input_rows(x: Tensor, blocks: Tensor, sources: Tensor | None, op: str) -> Quantized:
    return casts.gather(x, blocks, sources, None, True, False, op)[:2]


def _input_columns(x: Tensor, blocks: Tensor, sources: Tensor | None, op: str) -> Quantized:
    return casts.gather(x, blocks, sources, None, False, True, op)[2:]


def _routing_gradient(
    dots: Tensor, rows: Tensor, ends: Tensor, grad: Tensor, bias_down: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The dot product of `grad` with each pair's output, which was not kept: `dots` has all of it but the bias."""
    if bias_down is None:
        return routing.gradient(dots, rows, dtype)
    experts = torch.searchsorted(ends, rows, right=True)
    of_bias = (grad @ bias_down.to(grad.dtype).contiguous().T).gather(1, experts)
    return (routing.gradient(dots, rows, torch.float32) + torch.where(rows >= 0, of_bias, 0)).to(dtype)
