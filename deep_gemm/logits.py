"""MQA logits, by which the indexer of DeepSeek's sparse attention ranks keys:

L[i, j] = scale[j] * sum over heads h of weights[i, h] * max(0, q[i, h] . k[j])
"""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.compat.argument_orders import DENSE_OPTIONS, PAGED_OPTIONS, sort_options
from deep_gemm.errors import InputError
from deep_gemm.ops import arguments
from deep_gemm.ops import logits as ops

Queries = Tensor | tuple[Tensor, None]

_RESULT_TYPES = (torch.float32, torch.bfloat16)


def fp8_mqa_logits(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *options: bool | int | torch.dtype | Tensor | None,
    clean_logits: bool | None = None,
    max_seqlen_k: int | None = None,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """The logits [M, N] of `q` [M, H, D] against `kv = (keys [N, D], scales [N])`, with `weights` [M, H].

    Row i is valid for `start[i] <= j < end[i]`. The rest is -inf, or with `clean_logits=False` not written.
    With a positive `max_seqlen_k` the result has that many columns, key j is in column `j - start[i]`, and nothing is
    cleaned. `schedule_meta` is ignored.
    """
    op = "fp8_mqa_logits"
    clean, window, dtype, _ = sort_options(
        op, DENSE_OPTIONS, options, clean_logits, max_seqlen_k, logits_dtype, schedule_meta
    )
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"{op}: `kv` is a {type(kv).__name__}, but must be a pair (keys, scales)")
    (keys, scales), window = kv, arguments.integer(op, "max_seqlen_k", window or 0)
    if window and clean:
        raise InputError(f"{op}: `clean_logits` is True, but needs `max_seqlen_k` = 0, not {window}")

    clean = window == 0 if clean is None else clean
    ranges, dtype = (cu_seq_len_k_start, cu_seq_len_k_end), _result_type(op, dtype)
    padded = ops.dense(_data(op, q), keys, scales, weights, *ranges, clean, window, dtype)
    return padded.narrow(1, 0, window or keys.shape[0])


def fp8_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *options: bool | torch.dtype | Tensor | None,
    clean_logits: bool | None = None,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """The logits [B * next_n, max_context_len] of `q` [B, next_n, H, D] against each request's pages of `kv_cache`.

    `kv_cache` is uint8 [pages, block_kv, 1, D + 4]: each page holds its keys, and then their FP32 scales.
    `context_lens` is [B, next_n], or [B] for the last of a request's consecutive tokens. Entries beyond a row's length
    are not written, or -inf with `clean_logits=True`. `schedule_meta` and `indices` are ignored.
    """
    op = "fp8_paged_mqa_logits"
    clean, dtype, _ = sort_options(op, PAGED_OPTIONS, options, clean_logits, logits_dtype, indices)
    columns, dtype = arguments.integer(op, "max_context_len", max_context_len), _result_type(op, dtype)
    tensors = _data(op, q), kv_cache, weights, context_lens, block_table
    return ops.paged(*tensors, columns, bool(clean), dtype).narrow(1, 0, columns)


def _data(op: str, q: Queries) -> Tensor:
    if not isinstance(q, (tuple, list)):
        return q
    if len(q) != 2 or q[1] is not None:
        raise InputError(f"{op}: `q` must be E4M3 data or `(data, None)`; FP4 queries with scales need Blackwell")
    return q[0]


def _result_type(op: str, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and dtype not in _RESULT_TYPES:
        raise InputError(f"{op}: `logits_dtype` is {dtype}, but must be torch.float32 or torch.bfloat16")
    return torch.float32 if dtype is None else dtype
