"""The problems of training: the casts beside a plain copy, and whole layers beside BF16."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deep_gemm.benchmark.cases import Case
from deep_gemm.benchmark.problem import BLOCK, Contender, Libraries, Problem, check_rows, cold_copies
from deep_gemm.benchmark.results import OURS
from deep_gemm.nn import convert, fp8_experts
from deep_gemm.ops import quantize
from deep_gemm.reference.quantize import cast_to_fp8
from deep_gemm.testing import assert_bitwise_equal, count_bytes

_LAYER_TOLERANCE = 0.06  # Rounding both operands to E4M3 moves a product by about 0.04.
_EXPERTS_TOLERANCE = 0.1  # Of a whole tensor. Each result has passed through two or three such products.
_TOP_K = 8

# Each cast as a function to its `(data, scales)` pairs, of `x` and perhaps of `x.T`; and its block.
_CASTS: dict[str, tuple[Callable[[Tensor], Any], tuple[int, int]]] = {
    "token": (lambda x: [quantize.per_token_cast_to_fp8(x)], (1, BLOCK)),
    "channel": (lambda x: [quantize.per_channel_cast_to_fp8(x)], (BLOCK, 1)),
    "block": (lambda x: [quantize.per_block_cast_to_fp8(x)], (BLOCK, BLOCK)),
    "token+T": (quantize.per_token_cast_to_fp8_and_transpose, (1, BLOCK)),
    "block+T": (quantize.per_block_cast_to_fp8_and_transpose, (BLOCK, BLOCK)),
}


def cast(case: Case, libraries: Libraries) -> Problem:
    """The rivals move the same input through the driver's copy and through a kernel, and the faster one counts."""
    function, block = _CASTS[case.kind]
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16)
    inputs, target = cold_copies(x), torch.empty_like(x)

    def check() -> None:
        for (data, scales), source in zip(function(x), (x, x.T), strict=False):
            expected_data, expected_scales = cast_to_fp8(source, *block, use_ue8m0=False)
            assert_bitwise_equal(data, expected_data, "data")
            assert_bitwise_equal(scales, expected_scales, "scales")

    contenders = {
        OURS: Contender(lambda i: function(inputs[i]), check),
        "copy": Contender(lambda i: target.copy_(inputs[i]), lambda: assert_bitwise_equal(target.copy_(x), x)),
        "negate": Contender(
            lambda i: torch.neg(inputs[i], out=target), lambda: assert_bitwise_equal(torch.neg(x, out=target), -x)
        ),
    }
    traffic = count_bytes(x, function(x))
    return Problem(contenders, 0, traffic, len(inputs), rival_share=2 * x.nbytes / traffic)


def linear(case: Case, libraries: Libraries) -> Problem:
    """Forward and backward, casts included, launched eagerly as a training loop does."""
    baseline = nn.Linear(case.k, case.n, dtype=torch.bfloat16)
    layers = {OURS: convert(copy.deepcopy(baseline)), "BF16": baseline}
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(case.m, case.n, dtype=torch.bfloat16)

    def step(layer: nn.Module, _: int = 0) -> list[Tensor]:
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)]

    expected = step(copy.deepcopy(baseline))

    def check(layer: nn.Module) -> None:
        for result, wanted in zip(step(layer), expected, strict=True):
            check_rows(result, wanted.float(), _LAYER_TOLERANCE)

    return Problem(
        {name: Contender(partial(step, layer), partial(check, layer)) for name, layer in layers.items()},
        flops=6 * case.m * case.n * case.k,
        bytes=count_bytes(x, grad, baseline.weight, expected),
        in_graph=False,
        saved_bytes={name: saved_for_backward(layer, x) for name, layer in layers.items()},
    )


def experts(case: Case, libraries: Libraries) -> Problem:
    """The same for a layer of experts, whose inner width is N. The router's choices are given."""
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, requires_grad=True)
    gate_up, down = (
        (torch.randn(case.groups, n, k, dtype=torch.bfloat16) * k**-0.5).requires_grad_()
        for n, k in ((2 * case.n, case.k), (case.k, case.n))
    )
    weights, ids = torch.rand(case.m, case.groups, dtype=torch.bfloat16).topk(_TOP_K)
    leaves, grad = [x, gate_up, down, weights.requires_grad_()], torch.randn_like(x)
    layers: dict[str, Callable[..., Tensor]] = {OURS: fp8_experts, "BF16": _bf16_experts}

    def step(layer: Callable[..., Tensor], _: int = 0) -> list[Tensor]:
        y = layer(x, gate_up, down, ids, weights)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad)]

    expected = step(partial(_bf16_experts, multiply=_one_by_one))

    def check(layer: Callable[..., Tensor]) -> None:
        for result, wanted in zip(step(layer), expected, strict=True):
            check_rows(result.reshape(1, -1), wanted.float().reshape(1, -1), _EXPERTS_TOLERANCE)

    return Problem(
        {name: Contender(partial(step, layer), partial(check, layer)) for name, layer in layers.items()},
        flops=18 * ids.numel() * case.n * case.k,
        bytes=count_bytes(leaves, grad, expected),
        in_graph=False,
    )


def _one_by_one(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, weight, strict=True)])


_grouped_mm = getattr(torch, "_grouped_mm", _one_by_one)


def _bf16_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    multiply: Callable[..., Tensor] = _grouped_mm,
) -> Tensor:
    """In plain PyTorch, around its grouped GEMM if it has one."""
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = multiply(x[order // _TOP_K], gate_up.mT, ends).chunk(2, dim=1)
    outputs = multiply(nn.functional.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    return outputs[order.argsort()].view(len(x), _TOP_K, -1).sum(dim=1)


def saved_for_backward(layer: nn.Module, x: Tensor) -> int:
    """The bytes that a forward pass keeps alive, beyond the layer's own parameters."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)
