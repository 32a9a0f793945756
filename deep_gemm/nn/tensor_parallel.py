"""A linear layer on DTensors: each rank multiplies its own shards, and the weight never moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deep_gemm.errors import InputError
from deep_gemm.nn.scales import block_of


def linear(
    local_linear: Callable[..., Tensor], x: Any, weight: Any, scales: Any, format: str, bias: Any, *options: Any
) -> Tensor:
    from torch.distributed.tensor import Partial, Replicate, Shard

    _check(x, weight, scales, bias)
    mesh, last, whole, partial = weight.device_mesh, x.ndim - 1, Replicate(), Partial()
    # For each dimension of the mesh, the placements of `x`, the bias and `y`; then of the gradients of `x`, the weight
    # and the bias.
    rows: list[tuple[Any, ...]] = []
    for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
        if of_weight.is_shard(0):
            rows.append((whole, Shard(0), Shard(last), partial, of_weight, Shard(0)))
        elif of_weight.is_shard(1):
            rows.append((Shard(last), whole, partial, Shard(last), of_weight, whole))
        elif type(of_x) is Shard and of_x.dim % x.ndim != last:
            rows.append((of_x, whole, of_x, of_x, partial, partial))
        else:
            rows.append((whole,) * 6)
    x_at, bias_at, y_at, grad_x_at, grad_weight_at, grad_bias_at = zip(*rows, strict=True)

    if bias is not None:
        bias = _local(bias, bias_at, grad_bias_at)
        if any(at.is_partial() and mesh.get_local_rank(dim) != 0 for dim, at in enumerate(y_at)):
            bias = bias - bias.detach()  # One rank adds it to the sum, and every rank gets its gradient.
    local_weight, local_scales = weight.to_local(grad_placements=grad_weight_at), _local_scales(weight, scales)
    y = local_linear(_local(x, x_at, grad_x_at), local_weight, local_scales, format, bias, *options)
    grad_y_at = tuple(whole if at.is_partial() else at for at in y_at)
    return _FromShards.apply(y, mesh, y_at, grad_y_at, (*x.shape[:-1], weight.shape[0]))  # type: ignore[no-untyped-call, no-any-return]


class _FromShards(torch.autograd.Function):
    """`DTensor.from_local`, which in some versions of torch lets a partial gradient of a partial sum through."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, mesh: Any, placements: Any, grad_placements: Any, shape: tuple[int, ...]
    ) -> Tensor:
        from torch.distributed.tensor import DTensor

        ctx.placements = grad_placements
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(y, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides))

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        return grad.redistribute(placements=ctx.placements).to_local(), None, None, None, None


def _local(x: Any, placements: tuple[Any, ...], grad_placements: tuple[Any, ...]) -> Tensor:
    x = x if x.placements == placements else x.redistribute(placements=placements)
    return x.to_local(grad_placements=grad_placements)  # type: ignore[no-any-return]


def _local_scales(weight: Any, scales: Any) -> Tensor | None:
    if scales is None:
        return None
    block = block_of("fp8_linear: `weight[1]`", scales, *weight.shape)
    for axis in 0, 1:
        shards = 1
        for dim, placement in enumerate(weight.placements):
            shards *= weight.device_mesh.size(dim) if placement.is_shard(axis) else 1
        if shards > 1 and weight.shape[axis] % (shards * block[axis]):
            raise InputError(
                f"fp8_linear: `weight` has shape {tuple(weight.shape)} in {shards} shards, "
                f"but each must hold the same number of whole {block[0]}x{block[1]} blocks"
            )
    return _local(scales, weight.placements, weight.placements)


def _check(x: Any, weight: Any, scales: Any, bias: Any) -> None:
    """Every rank raises, or none does."""
    from torch.distributed.tensor import Replicate, Shard

    if weight.ndim != 2:
        raise InputError(f"fp8_linear: `weight` has shape {tuple(weight.shape)}, but must be a matrix")
    n, k = weight.shape
    if x.ndim == 0 or x.shape[-1] != k:
        raise InputError(f"fp8_linear: `x` has shape {tuple(x.shape)}, but the weight takes {k} features")
    if bias is not None and bias.shape != (n,):
        raise InputError(f"fp8_linear: `bias` has shape {tuple(bias.shape)}, but the rows of `weight` need ({n},)")
    if not all(type(placement) is Replicate or type(placement) is Shard for placement in weight.placements):
        raise InputError(f"fp8_linear: `weight` has placements {weight.placements}, but needs Shard or Replicate")
    for name, tensor in ("x", x), ("weight[1]", scales), ("bias", bias):
        if tensor is not None and tensor.device_mesh != weight.device_mesh:
            raise InputError(f"fp8_linear: `{name}` is on {tensor.device_mesh}, but `weight` on {weight.device_mesh}")
