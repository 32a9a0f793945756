"""Layers of experts whose products, forward and backward, run in FP8."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.activation import Activation
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.nn.expert_passes import Experts, GroupedLinear, Options
from deep_gemm.nn.functional import autocast_dtype
from deep_gemm.nn.projection import Form
from deep_gemm.nn.scales import shape_of
from deep_gemm.ops import activations, arguments, mxfp4
from deep_gemm.ops.checks import FLOAT_DTYPES, SCALE_DTYPES, Checker
from deep_gemm.ops.gemm import operands
from deep_gemm.ops.gemm.operands import Operand, Weights
from deep_gemm.ops.moe import MAX_WIDTH, check_routing
from deep_gemm.reference.moe import local_experts

MAX_ROWS = 2**29  # Of tokens times `top_k`. With each expert's last block filled, they stay within a GEMM's limit.


def fp8_experts(
    x: Tensor,
    gate_up: Tensor | Weights,
    down: Tensor | Weights,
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
    interleaved: bool = False,
) -> Tensor:
    """`deep_gemm.fp8_moe` with gradients: for `x`, `topk_weights`, the biases and each weight that is not frozen.

    A weight is a BF16, FP16 or FP32 tensor at any strides, or a frozen one as `fp8_moe` takes it. With `interleaved`,
    the rows of `gate_up`, which is then not frozen, and of its bias alternate between gates and up values. The result
    has autocast's dtype, or else that of `x`.
    """
    check, constants = Checker("fp8_experts"), activations.pack("fp8_experts", activation)
    parts = 2 if activation.gated else 1
    _check_input(check, x, activations.SIZE_MULTIPLE)
    first, second = _weight(check, "gate_up", gate_up, x, parts), _weight(check, "down", down, x, 1)
    (experts, rows, _), hidden = shape_of(*first), x.shape[1]
    inner = activations.check_inner(check, "gate_up", rows, activation.gated)
    _check_shape(check, "gate_up", first, (experts, rows, hidden), "the width of `x`")
    _check_shape(check, "down", second, (experts, hidden, inner), "`gate_up` with this activation")
    for name, bias, width in ("bias_gate_up", bias_gate_up, rows), ("bias_down", bias_down, hidden):
        if bias is not None:
            _check_tensor(check, name, bias, x, FLOAT_DTYPES, 2)
            check.shape(name, bias, (experts, width), "a value for each row of each expert needs")
    if interleaved and (parts == 1 or first[1] is not None):
        raise check.fail(
            "`interleaved` is True, but needs an activation with a gate and a `gate_up` that is not frozen"
        )
    first_expert = arguments.integer(check.op, "first_expert", first_expert)
    total = 0 if total_experts is None else arguments.integer(check.op, "total_experts", total_experts, 1)
    _check_routing(check, x, topk_ids, topk_weights, expert_map, first_expert, total)

    total = max(expert_map.shape[0] if expert_map is not None else total or first_expert + experts, experts)
    forms = Form(check.op, first[2], total, parts, bool(interleaved)), Form(check.op, second[2], total)
    if interleaved and bias_gate_up is not None:
        bias_gate_up = bias_gate_up.unflatten(1, (inner, 2)).mT.flatten(1)
    tokens, top_k = topk_ids.shape
    inputs, ids, weights = x, topk_ids, topk_weights
    if weights_on_input:  # Each pair becomes a token of its own. A skipped one's weight may be anything.
        local = local_experts(ids, first_expert, expert_map)
        inputs = (x[:, None] * torch.where((local >= 0) & (local < experts), weights, 0)[..., None]).flatten(0, 1)
        ids, weights = ids.reshape(tokens * top_k, 1), weights.new_ones((tokens * top_k, 1))
    parameters = first[0], second[0], bias_gate_up, bias_down, first[1], second[1]
    options = Options(*forms, constants, first_expert)
    y: Tensor = Experts.apply(inputs.bfloat16(), weights, *parameters, ids, expert_map, options)  # type: ignore[no-untyped-call]
    if weights_on_input and top_k != 1:
        y = y.view(tokens, top_k, hidden).sum(dim=1)
    return y.to(autocast_dtype(x) or x.dtype)


def fp8_grouped_linear(x: Tensor, weight: Tensor | Weights, offsets: Tensor) -> Tensor:
    """Multiplies each group of the rows of `x` `[M, K]` by the transpose of its matrix in `weight` `[G, N, K]`.

    `offsets`, int32 `[G]`, holds each group's end. Rows past the last give zeros. N and K are multiples of 8. The
    weight and the result are as in `fp8_experts`.
    """
    check = Checker("fp8_grouped_linear")
    _check_input(check, x, 8)
    data, scales, format = operand = _weight(check, "weight", weight, x, 1)
    groups, n, _ = shape_of(*operand)
    _check_shape(check, "weight", operand, (groups, n, x.shape[1]), "the width of `x`")
    if n % 8:
        raise check.fail(f"`weight` has {n} rows in each matrix, but needs a multiple of 8")
    _check_tensor(check, "offsets", offsets, x, (torch.int32,), 1)
    check.shape("offsets", offsets, (groups,), "an end for each group of `weight` needs")
    y: Tensor = GroupedLinear.apply(x.bfloat16(), data, scales, offsets, Form(check.op, format, groups))  # type: ignore[no-untyped-call]
    return y.to(autocast_dtype(x) or x.dtype)


def _check_tensor(
    check: Checker, name: str, tensor: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...], dims: int
) -> None:
    check.strided(name, tensor)
    if hasattr(tensor, "device_mesh"):  # Importing the class would take a second.
        raise check.fail(f"`{name}` is a DTensor, but must be a local tensor, as `to_local()` gives")
    check.device(name, tensor, x.device)
    check.tensor(name, tensor, dtypes, dims)


def _check_input(check: Checker, x: Tensor, multiple: int) -> None:
    _check_tensor(check, "x", x, x, FLOAT_DTYPES, 2)
    rows, columns = x.shape
    if not 0 < columns <= MAX_WIDTH or columns % multiple:
        raise check.fail(f"`x` has {columns} columns, but needs a positive multiple of {multiple} up to {MAX_WIDTH}")
    if rows > MAX_ROWS:
        raise check.fail(f"`x` has {rows} rows, but may have at most {MAX_ROWS}")


def _weight(check: Checker, name: str, weight: Tensor | Weights, x: Tensor, parts: int) -> Operand:
    """Checks a weight on its own."""
    operand: Operand = (weight, None, "") if isinstance(weight, Tensor) else operands.weights(check.op, name, weight)
    data, scales, format = operand
    if scales is None:
        _check_tensor(check, name, data, x, FLOAT_DTYPES, 3)
    else:
        packed = mxfp4.k_of(format) > 0
        _check_tensor(check, f"scale_{name}", scales, x, (torch.float32,) if packed else SCALE_DTYPES, 3)
        _check_tensor(check, name, data, x, (torch.uint8 if packed else torch.float8_e4m3fn,), 4 if packed else 3)
        if torch.is_grad_enabled() and (data.requires_grad or scales.requires_grad):
            raise check.fail(f"a quantised `{name}` has no gradient, but its data or scales require one")
    experts, n, k = shape_of(*operand)
    check.groups(name, experts)
    if not 0 < n <= parts * MAX_WIDTH:
        raise check.fail(f"`{name}` has {n} rows in each matrix, but must have 1 to {parts * MAX_WIDTH}")
    if scales is not None and scales.shape != (experts, n, 1):
        blocks = experts, parts * ceil_div(n // parts, BLOCK), ceil_div(k, BLOCK)
        check.shape(f"scale_{name}", scales, blocks, f"must have {experts, n, 1} or, for 128x128 blocks,")
    return operand


def _check_shape(check: Checker, name: str, weight: Operand, expected: tuple[int, ...], reason: str) -> None:
    if (shape := shape_of(*weight)) != expected:
        raise check.fail(f"`{name}` has shape {shape}, but {reason} needs {expected}")


def _check_routing(
    check: Checker, x: Tensor, ids: Tensor, weights: Tensor, table: Tensor | None, first_expert: int, total: int
) -> None:
    _check_tensor(check, "topk_ids", ids, x, (torch.int32, torch.int64), 2)
    _check_tensor(check, "topk_weights", weights, x, FLOAT_DTYPES, 2)
    if table is not None:
        _check_tensor(check, "expert_map", table, x, (torch.int32,), 1)
    check_routing(check, x.shape[0], ids, weights, table, first_expert, total)
    if ids.numel() > MAX_ROWS:
        raise check.fail(f"`topk_ids` has shape {tuple(ids.shape)}, but may have at most {MAX_ROWS} ids")
