"""MQA logits, by which the indexer of DeepSeek's sparse attention ranks keys:

    L[i, j] = scale[j] * sum over heads h of weights[i, h] * max(0, q[i, h] . k[j])

DeepGEMM's versions and forks order the optional arguments differently. Their types tell them apart, so each function
here takes all of those orders.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_gemm.errors import InputError
from deep_gemm.ops import arguments, logits_operations
from deep_gemm.ops.arguments import INTEGERS

Queries = Tensor | tuple[Tensor, None]

_RESULT_TYPES = (torch.float32, torch.bfloat16)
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
    (keys, scales), window = kv, arguments.integer(op, "max_seqlen_k", window or 0)
    if window and clean:
        raise InputError(f"{op}: `clean_logits` is True, but needs `max_seqlen_k` = 0, not {window}")

    clean = window == 0 if clean is None else clean
    ranges, dtype = (cu_seq_len_k_start, cu_seq_len_k_end), _result_type(op, dtype)
    padded = logits_operations.dense(_data(op, q), keys, scales, weights, *ranges, clean, window, dtype)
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
    columns, dtype = arguments.integer(op, "max_context_len", max_context_len), _result_type(op, dtype)
    tensors = _data(op, q), kv_cache, weights, context_lens, block_table
    return logits_operations.paged(*tensors, columns, bool(clean), dtype).narrow(1, 0, columns)


def _sort(op: str, kinds: dict[str, type], positional: tuple[Any, ...], *keywords: Any) -> list[Any]:
    """The value of each option in `kinds`, or None. `keywords` holds those that came by name, in the same order."""
    if not positional and all(value is None for value in keywords):
        return list(keywords)
    values = dict(zip(kinds, keywords, strict=True))
    for position, value in enumerate(positional):
        if value is None:
            continue
        kind = _kind(value)
        if kind is int and position == 0 and _stands_for_a_flag(op, positional, values):
            kind = bool
        names = [name for name in kinds if kinds[name] is kind]
        if not names:
            raise TypeError(f"{op}: an argument is a {type(value).__name__}, which fits none of {', '.join(kinds)}")
        if values[names[0]] is not None:
            raise TypeError(f"{op}: `{names[0]}` was given twice, as any {kind.__name__} here stands for it")
        values[names[0]] = value
    for name, value in values.items():
        if value is None or type(value) is kinds[name]:
            continue
        if kinds[name] is bool and _kind(value) in (bool, int) and value in (0, 1):
            values[name] = bool(value)
        elif _kind(value) is not kinds[name]:
            raise TypeError(f"{op}: `{name}` is a {type(value).__name__}, but must be a {kinds[name].__name__}")
    return list(values.values())


def _kind(value: object) -> type:
    if isinstance(value, (Tensor, torch.dtype)):
        return Tensor if isinstance(value, Tensor) else torch.dtype
    if isinstance(value, INTEGERS):
        return bool if isinstance(value, bool) else int
    return bool if type(value).__name__ in ("bool", "bool_") else type(value)  # NumPy's.


def _stands_for_a_flag(op: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether an integer in the first place is `clean_logits`, as in one order, or `max_seqlen_k`, as in the other."""
    first, *rest = positional
    if keywords["clean_logits"] is not None or (first != 0 and first != 1):
        return False
    if keywords.get("max_seqlen_k", 0) is not None or (rest and _kind(rest[0]) is int):
        return True
    if first == 1 and not rest:  # 0 is right either way: cleaning changes only what is unspecified.
        raise TypeError(f"{op}: a lone 1 may mean `clean_logits=True` or `max_seqlen_k=1`, so give it by name")
    return False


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
