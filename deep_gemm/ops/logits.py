"""The operations behind the MQA logits. Their results have padded rows, which the callers slice."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import logits as kernels
from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.launch import Arg, Launch, View
from deep_gemm.configs.logits import HEAD_DIMS, HEADS, MAX_NEXT_N, PAGE_KEYS
from deep_gemm.ops.call import Call, dtype_name
from deep_gemm.ops.checks import TMA_ALIGNMENT, Checker
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import dense_copy, fits_tma, has_aligned_rows
from deep_gemm.reference import logits as reference

_ROW_ALIGNMENT = 1024  # Bytes. Callers' top-k kernels read whole aligned rows.
_FP8 = (torch.float8_e4m3fn,)
_DENSE_NAMES = {"keys": "kv[0]", "scales": "kv[1]", "starts": "cu_seq_len_k_start", "ends": "cu_seq_len_k_end"}
_PAGED_NAMES = {"cache": "kv_cache", "lengths": "context_lens", "table": "block_table"}


def _empty(q: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return q.new_empty(rows, align(columns, _ROW_ALIGNMENT // dtype.itemsize), dtype=dtype)


@operation(
    "mqa_logits",
    label="fp8_mqa_logits",
    aliases=lambda _: _DENSE_NAMES,
    fake=lambda q, keys, *rest: _empty(q, q.shape[0], rest[-2] or keys.shape[0], rest[-1]),
)
def dense(
    call: Call,
    q: Tensor,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean: bool,
    window: int,
    dtype: torch.dtype,
) -> Tensor:
    check = call.check
    rows, heads, head_dim = _check_queries(check, q, 3, weights)
    check.tensor("kv[0]", keys, _FP8, 2)
    count = keys.shape[0]
    check.shape("kv[0]", keys, (count, head_dim), "the heads of `q` need")
    check.contiguous("kv[0]", keys)
    check.aligned("kv[0]", keys)
    check.exactly("kv[1]", scales, torch.float32, (count,), "a scale for each key needs")
    check.contiguous("kv[1]", scales)
    check.indices("cu_seq_len_k_start", starts, rows, "an entry for each row of `q` needs")
    check.indices("cu_seq_len_k_end", ends, rows, "an entry for each row of `q` needs")

    def steps() -> list[Launch]:
        vectors = View(Arg("keys"), "float8_e4m3fn", (Arg("count"), head_dim), (head_dim, 1))
        source = vectors, Arg("scales"), Arg("starts"), Arg("ends"), Arg("window")
        return [kernels.dense_launch(_queries(heads, head_dim, dtype, clean), *source, call.limits.sms)]

    columns = window or count
    out = _empty(q, rows, columns, dtype)
    if not call.on_gpu:
        reference.dense(q, keys, scales, weights, starts, ends, out[:, :columns], from_start=window > 0)
    elif rows and count:
        scales = scales if has_aligned_rows(scales) else dense_copy(scales)
        weights = weights if fits_tma(weights) else dense_copy(weights)
        call.arguments |= _query_values(weights, out) | {"scales": scales.data_ptr(), "columns": columns}
        call.arguments |= {"count": count, "window": window}
        by_row = {"q": q, "weights": weights, "starts": starts, "ends": ends, "out": out}
        for first in range(0, rows, most := kernels.most_dense_rows(heads, head_dim, count)):
            at = {name: x[first:].data_ptr() for name, x in by_row.items()} if first else {}
            call.run_by_key((heads, head_dim, dtype, clean), steps, **at, rows=min(rows - first, most))
    return out


@operation(
    "paged_mqa_logits",
    label="fp8_paged_mqa_logits",
    aliases=lambda _: _PAGED_NAMES,
    fake=lambda q, *rest: _empty(q, q.shape[0] * q.shape[1], rest[-3], rest[-1]),
)
def paged(
    call: Call,
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    columns: int,
    clean: bool,
    dtype: torch.dtype,
) -> Tensor:
    check = call.check
    requests, next_n, heads, head_dim = _check_queries(check, q, 4, weights)
    pages, page_keys = _check_cache(check, cache, head_dim)
    per_row = lengths.dim() != 1
    check.exactly("context_lens", lengths, torch.int32, (requests, next_n) if per_row else (requests,), "`q` needs")
    check.contiguous("context_lens", lengths)
    check.tensor("block_table", table, (torch.int32,), 2)
    width, (table_pitch, entry_stride) = table.shape[1], table.stride()
    check.shape("block_table", table, (requests, width), "a row for each request of `q` needs")
    if entry_stride != 1 and width > 1 and requests > 0:
        raise check.fail(f"`block_table` has strides {table.stride()}, but its rows must be contiguous")

    def steps() -> list[Launch]:
        keys = View(Arg("cache"), "uint8", (Arg("pages"), page_keys, head_dim), (Arg("page_bytes"), head_dim, 1))
        counts = View(Arg("lengths"), "int32", (Arg("rows", per=next_n), next_n)[: 1 + per_row], ())
        entries = View(Arg("table"), "int32", (Arg("rows", per=next_n), Arg("width")), (Arg("table_pitch"), 1))
        source = keys, Arg("scales"), counts, entries, Arg("max_length")
        return [kernels.paged_launch(_queries(heads, head_dim, dtype, clean), next_n, *source, call.limits.sms)]

    out = _empty(q, requests * next_n, columns, dtype)
    if not call.on_gpu:
        reference.paged(q, cache, weights, lengths, table, out[:, :columns])
    elif requests and columns:
        if pages == 0:  # A tensor map cannot be empty, so it gets one page of NaNs.
            cache, pages = cache.new_full((1, *cache.shape[1:]), 0xFF), 1
        address, weights = cache.data_ptr(), weights if fits_tma(weights) else dense_copy(weights)
        call.arguments |= _query_values(weights, out)
        call.arguments |= {"cache": address, "scales": address + page_keys * head_dim, "page_bytes": cache.stride(0)}
        call.arguments |= {"pages": pages, "table_pitch": table_pitch, "width": width, "columns": columns}
        key = heads, head_dim, dtype, clean, next_n, page_keys, per_row
        call.run_by_key(key, steps, max_length=min(columns, width * page_keys))
    return out


def _queries(heads: int, head_dim: int, dtype: torch.dtype, clean: bool) -> kernels.Queries:
    rows = Arg("rows")
    return kernels.Queries(
        View(Arg("q"), "float8_e4m3fn", (rows, heads, head_dim), (heads * head_dim, head_dim, 1)),
        View(Arg("weights"), "float32", (rows, heads), (Arg("weights_pitch"), 1)),
        View(Arg("out"), dtype_name(dtype), (rows, Arg("columns")), (Arg("pitch"), 1)),
        clean,
    )


def _query_values(weights: Tensor, out: Tensor) -> dict[str, int]:
    (rows, pitch), addresses = out.shape, {"weights": weights.data_ptr(), "out": out.data_ptr()}
    return addresses | {"weights_pitch": weights.stride(0), "rows": rows, "pitch": pitch}


def _check_queries(check: Checker, q: Tensor, dims: int, weights: Tensor) -> torch.Size:
    check.tensor("q", q, _FP8, dims)
    check.contiguous("q", q)
    check.aligned("q", q)
    shape = q.shape
    heads, head_dim, next_n = shape[-2], shape[-1], shape[1] if dims == 4 else 1
    if heads not in HEADS or head_dim not in HEAD_DIMS:
        raise check.fail(f"`q` has {heads} heads of {head_dim}, but needs H in {HEADS} and D in {HEAD_DIMS}")
    if not 1 <= next_n <= MAX_NEXT_N:
        raise check.fail(f"`q` has next_n = {next_n}, but needs 1 to {MAX_NEXT_N}")
    check.exactly("weights", weights, torch.float32, (shape[0] * next_n, heads), "a weight for each head of `q` needs")
    return shape


def _check_cache(check: Checker, cache: Tensor, head_dim: int) -> tuple[int, int]:
    """Returns the number of pages, and of keys in each."""
    check.tensor("kv_cache", cache, (torch.uint8,), 4)
    (pages, page_keys, _, _), (page_stride, key_stride, _, byte_stride) = cache.shape, cache.stride()
    check.shape("kv_cache", cache, (pages, page_keys, 1, head_dim + 4), "keys with their scales need")
    check.aligned("kv_cache", cache)
    if page_keys not in PAGE_KEYS:
        raise check.fail(f"`kv_cache` has pages of {page_keys} keys, but needs one of {PAGE_KEYS}")
    if (key_stride, byte_stride) != (head_dim + 4, 1) or page_stride % TMA_ALIGNMENT:
        needed = f"contiguous pages that lie a multiple of {TMA_ALIGNMENT} bytes apart"
        raise check.fail(f"`kv_cache` has strides {cache.stride()}, but needs {needed}")
    return pages, page_keys
