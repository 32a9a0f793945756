"""MQA logits, by which the indexer of DeepSeek's sparse attention ranks keys:

    L[i, j] = scale[j] * sum over heads h of weights[i, h] * max(0, q[i, h] . k[j])

DeepGEMM's versions and forks order the optional arguments differently. Their types tell them apart, so each function
here takes all of those orders.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.logits import PAGE_KEYS
from deep_gemm.errors import InputError
from deep_gemm.ops import logits_launch

Queries = Tensor | tuple[Tensor, None]

_RESULT_TYPES = (torch.float32, torch.bfloat16)
# A bool is an int too, so it comes first.
_DENSE_OPTIONS = {"clean_logits": bool, "max_seqlen_k": int, "logits_dtype": torch.dtype, "schedule_meta": Tensor}
_PAGED_OPTIONS = {"clean_logits": bool, "logits_dtype": torch.dtype, "indices": Tensor}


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

    Row i is valid for `start[i] <= j < end[i]`. The rest is -inf, or with `clean_logits=False` unspecified.
    With a positive `max_seqlen_k` the result has that many columns, key j is in column `j - start[i]`, and nothing is
    cleaned. `schedule_meta` is ignored.
    """
    op = "fp8_mqa_logits"
    clean, window, dtype, _ = _sort(
        op, _DENSE_OPTIONS, options, clean_logits, max_seqlen_k, logits_dtype, schedule_meta
    )
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"{op}: `kv` is a {type(kv).__name__}, but must be a pair (keys, scales)")
    q, (keys, scales), window = _data(op, q), kv, window or 0
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    _require_tensors(op, ("q", "kv[0]", "kv[1]", "weights"), q, keys, scales, weights)
    _require_tensors(op, ("cu_seq_len_k_start", "cu_seq_len_k_end"), starts, ends)
    if window < 0:
        raise InputError(f"{op}: `max_seqlen_k` is {window}, but must not be negative")
    if window and clean:
        raise InputError(f"{op}: `clean_logits` is True, but needs `max_seqlen_k` = 0, not {window}")

    clean = window == 0 if clean is None else clean
    run = logits_launch.dense.traced if torch.compiler.is_compiling() else logits_launch.dense.eager
    padded = run(q, keys, scales, weights, starts, ends, clean, window, _result_type(op, dtype))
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
    are unspecified, or -inf with `clean_logits=True`. `schedule_meta` and `indices` are ignored.
    """
    op = "fp8_paged_mqa_logits"
    clean, dtype, _ = _sort(op, _PAGED_OPTIONS, options, clean_logits, logits_dtype, indices)
    q = _data(op, q)
    names = "q", "kv_cache", "weights", "context_lens", "block_table"
    _require_tensors(op, names, q, kv_cache, weights, context_lens, block_table)
    _require_count(op, "max_context_len", max_context_len)

    run = logits_launch.paged.traced if torch.compiler.is_compiling() else logits_launch.paged.eager
    padded = run(q, kv_cache, weights, context_lens, block_table, max_context_len, bool(clean), _result_type(op, dtype))
    return padded.narrow(1, 0, max_context_len)


fp8_fp4_mqa_logits = fp8_mqa_logits
fp8_fp4_paged_mqa_logits = fp8_paged_mqa_logits


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros, as int32 [num_sms + 1, 2]. Callers rely on that shape, but the kernel divides its work by itself."""
    op = "get_paged_mqa_logits_metadata"
    _require_tensors(op, ("context_lens",), context_lens)
    _require_count(op, "block_kv", block_kv)
    _require_count(op, "num_sms", num_sms)
    if context_lens.dtype != torch.int32 or context_lens.dim() not in (1, 2):
        found = f"{context_lens.dtype} of shape {tuple(context_lens.shape)}"
        raise InputError(f"{op}: `context_lens` is {found}, but must be torch.int32 of shape [B] or [B, next_n]")
    if block_kv not in PAGE_KEYS:
        raise InputError(f"{op}: `block_kv` is {block_kv}, but must be one of {PAGE_KEYS}")
    return context_lens.new_zeros((num_sms + 1, 2))


def _sort(op: str, kinds: dict[str, type], positional: tuple[object, ...], *keywords: object) -> list[Any]:
    """The value of each option in `kinds`, or None. `keywords` holds those that came by name, in the same order."""
    values = dict(zip(kinds, keywords, strict=True))
    for value in positional:
        if value is None:
            continue
        names = [name for name, kind in kinds.items() if isinstance(value, kind)]
        if not names:
            raise TypeError(f"{op}: an argument is a {type(value).__name__}, which fits none of {', '.join(kinds)}")
        if values[names[0]] is not None:
            raise TypeError(f"{op}: `{names[0]}` was given twice, as any {kinds[names[0]].__name__} here stands for it")
        values[names[0]] = value
    for name, value in values.items():
        if value is not None and not isinstance(value, kinds[name]):
            raise TypeError(f"{op}: `{name}` is a {type(value).__name__}, but must be a {kinds[name].__name__}")
    return list(values.values())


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


def _require_tensors(op: str, names: tuple[str, ...], *values: object) -> None:
    for name, value in zip(names, values, strict=True):
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: `{name}` is a {type(value).__name__}, but must be a tensor")


def _require_count(op: str, name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{op}: `{name}` is a {type(value).__name__}, but must be an int")
    if value < 0:
        raise InputError(f"{op}: `{name}` is {value}, but must not be negative")
