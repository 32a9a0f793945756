"""The passes of a linear layer. What one keeps for the next has the bytes that the kernels give it."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import linear as layouts
from deep_gemm.configs.formats import E4M3
from deep_gemm.reference.dense import gemm
from deep_gemm.reference.quantize import cast_to_fp8

Pair = tuple[Tensor, Tensor]


def forward(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    format: E4M3,
    bias: Tensor | None,
    y: Tensor,
    x_t: Tensor | None,
    weight_t: Tensor | None,
) -> None:
    """`format` is that of the weight, which is cast if it has no `scales`."""
    x, y = x.reshape(-1, x.shape[-1]), y.view(-1, len(weight))
    weight_fp8 = _cast(weight, format) if scales is None else (weight, scales)
    block_n, block_k = format.block_rows, format.block_k
    gemm(*_cast(x, E4M3(1, block_k)), *weight_fp8, y, bias=bias, block_n=block_n, block_k=block_k)
    for matrix, kept, layout in (x, x_t, layouts.x_transposed), (weight, weight_t, layouts.weight_transposed):
        if kept is not None:
            room = layout(*matrix.shape)
            for target, source in zip(_unpack(kept.zero_(), room), _cast(matrix.T, room.format), strict=True):
                target.copy_(source)


def backward(
    grad: Tensor,
    weight: Tensor | None,
    weight_t: Tensor | None,
    x_t: Tensor | None,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    grad = grad.reshape(-1, grad.shape[-1])
    m, n = grad.shape
    if grad_x is not None:
        k = grad_x.shape[-1]
        if weight is not None:
            transposed = _cast(weight.T, layouts.WEIGHT)
        else:
            assert weight_t is not None
            transposed = _unpack(weight_t, layouts.weight_transposed(n, k))
        gemm(*_cast(grad, layouts.TOKENS), *transposed, grad_x.view(m, k))
    if grad_weight is not None and x_t is not None:
        room = layouts.x_transposed(m, grad_weight.shape[1])
        gemm(*_cast(grad.T, layouts.TOKENS), *_unpack(x_t, room), grad_weight, block_n=room.format.block_rows)


def _cast(x: Tensor, format: E4M3) -> Pair:
    return cast_to_fp8(x, format.block_rows, format.block_k, use_ue8m0=False)


def _unpack(kept: Tensor, room: layouts.Quantized) -> Pair:
    data, scales = kept.split(room.sizes)
    return (
        data.view(torch.float8_e4m3fn).as_strided(room.data.shape, room.data.strides),
        scales.view(torch.float32).as_strided(room.scales.shape, room.scales.strides),
    )
