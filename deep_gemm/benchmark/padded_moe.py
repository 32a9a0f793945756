"""An expert layer from contiguous GEMMs, our casts and `torch.compile`: what `fp8_moe` is measured against.

It never waits for the host, so its buffers have room for any routing. Only the GEMMs see the padding: the glue touches
live rows alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from deep_gemm.benchmark.problem import BLOCK
from deep_gemm.configs.arithmetic import align
from deep_gemm.ops.quantize import Quantized, per_token_cast_to_fp8


def padded_moe(
    gemm: Callable[..., None], x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor
) -> Tensor:
    """`gemm` is a library's `m_grouped_fp8_gemm_nt_contiguous`. Every id must name an expert."""

    def multiply(words: Tensor, scales: Tensor, b: Quantized) -> Tensor:
        d = x.new_empty((len(words), b[0].shape[1]))
        gemm((words.view(torch.float8_e4m3fn), scales.T), b, d, row_ids)
        return d

    rows, row_ids, words, scales = _fused(_dispatch, *_cast(x), ids, experts=len(down[0]))
    activations = _fused(_swiglu, multiply(words, scales, gate_up), rows)
    words, scales = _fused(_scatter, *_cast(activations), rows, row_ids)
    y: Tensor = _fused(_combine, multiply(words, scales, down), rows, weights)
    return y


def _cast(x: Tensor) -> Quantized:
    """The data comes as 32-bit words, which copy faster than bytes."""
    data, scales = per_token_cast_to_fp8(x)
    return data.view(torch.int32), scales


def _dispatch(words: Tensor, scales: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    """Each pair's row, each row's expert, and the operand in that order."""
    top_k, ids = ids.shape[1], ids.flatten()
    pairs = torch.arange(ids.shape[0], device=ids.device)
    ranks = (ids == torch.arange(experts, device=ids.device)[:, None]).cumsum(dim=1, dtype=torch.int32)
    sizes = align(ranks[:, -1], BLOCK)
    rows = (sizes.cumsum(dim=0) - sizes)[ids] + ranks[ids, pairs] - 1

    blocks = (ids.shape[0] + min(ids.shape[0], experts) * (BLOCK - 1)) // BLOCK
    row_ids = ids.new_full((blocks * BLOCK,), -1, dtype=torch.int32)
    row_ids[rows] = ids.int()
    return rows, row_ids, *_scatter(words[pairs // top_k], scales[pairs // top_k], rows, row_ids)


def _scatter(words: Tensor, scales: Tensor, rows: Tensor, row_ids: Tensor) -> Quantized:
    """The scales come back transposed."""
    padded_words = words.new_empty((row_ids.shape[0], words.shape[1]))
    padded_scales = scales.new_empty((scales.shape[1], row_ids.shape[0]))
    padded_words[rows], padded_scales[:, rows] = words, scales.T
    return padded_words, padded_scales


def _swiglu(product: Tensor, rows: Tensor) -> Tensor:
    gate, up = product[rows].float().chunk(2, dim=1)
    return (silu(gate) * up).to(product.dtype)


def _combine(outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    slots = rows.view(-1, weights.shape[1])
    first, *rest = (outputs[slots[:, j]] * weights[:, j, None] for j in range(weights.shape[1]))
    return sum(rest, first).to(outputs.dtype)


def _fused(function: Callable[..., Any], *tensors: Tensor, **constants: int) -> Any:
    """Runs a function that is compiled once for any number of rows. The CPU, which is never timed, runs it as it is."""
    if not tensors[0].is_cuda:
        return function(*tensors, **constants)
    for tensor in tensors:
        if len(tensor) > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled(function)(*tensors, **constants)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options={"assert_indirect_indexing": False})
