"""The registered operations behind the MQA logits. Their results have padded rows, which the callers slice."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.logits import CLEANERS, TILE_KEYS, LogitsConfig, dense_config, paged_config
from deep_gemm.ops.library import operator
from deep_gemm.ops.logits_checks import TMA_ALIGNMENT, check_dense, check_paged
from deep_gemm.reference import logits as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, TensorMap, make_plan

_ROW_ALIGNMENT = 1024  # Bytes. Callers' top-k kernels read whole aligned rows.

_plans: dict[tuple[object, ...], Plan] = settings.plan_cache()

# Every launch starts with these arguments. Those of its source of keys follow.
_Q, _WEIGHTS, _WEIGHTS_PITCH, _OUT, _OUT_PITCH, _ROWS, _COLUMNS, _SOURCE = range(8)


def _empty(q: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return q.new_empty((rows, align(columns, _ROW_ALIGNMENT // dtype.itemsize)), dtype=dtype)


def _empty_dense(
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
    return _empty(q, q.shape[0], window or keys.shape[0], dtype)


def _empty_paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    columns: int,
    clean: bool,
    dtype: torch.dtype,
) -> Tensor:
    return _empty(q, q.shape[0] * q.shape[1], columns, dtype)


@operator("mqa_logits", fake=_empty_dense)
def dense(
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
    check_dense(q, keys, scales, weights, starts, ends)
    (rows, heads, head_dim), count = q.shape, keys.shape[0]
    columns = window or count
    out = _empty(q, rows, columns, dtype)
    if not device.runs_kernels("fp8_mqa_logits", q.device):
        reference.dense(q, keys, scales, weights, starts, ends, out[:, :columns], from_start=window > 0)
        return out
    if rows == 0 or count == 0:
        return out

    key = q.get_device(), heads, head_dim, dtype, clean
    plan = _plans.get(key) or _plans.setdefault(key, _dense_plan(*key))
    scales = scales.clone() if scales.data_ptr() % TMA_ALIGNMENT else scales
    source = keys.data_ptr(), scales.data_ptr(), starts.data_ptr(), ends.data_ptr(), count, window
    _launch(plan, q, weights, out, columns, source)
    return out


@operator("paged_mqa_logits", fake=_empty_paged)
def paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    columns: int,
    clean: bool,
    dtype: torch.dtype,
) -> Tensor:
    check_paged(q, cache, weights, lengths, table)
    (requests, next_n, heads, head_dim), (pages, page_keys, _, _) = q.shape, cache.shape
    out = _empty(q, requests * next_n, columns, dtype)
    if not device.runs_kernels("fp8_paged_mqa_logits", q.device):
        reference.paged(q, cache, weights, lengths, table, out[:, :columns])
        return out
    if requests == 0 or columns == 0:
        return out
    if pages == 0:  # A tensor map cannot be empty, and a missing page reads as zeros.
        cache, pages = cache.new_zeros((1, *cache.shape[1:])), 1

    key = q.get_device(), heads, head_dim, dtype, clean, next_n, page_keys, lengths.dim() == 2
    plan = _plans.get(key) or _plans.setdefault(key, _paged_plan(*key))
    keys, width = cache.data_ptr(), table.shape[1]
    source = keys, keys + page_keys * head_dim, pages, cache.stride(0), lengths.data_ptr(), table.data_ptr()
    _launch(plan, q, weights, out, columns, (*source, table.stride(0), width, min(columns, width * page_keys)))
    return out


def _launch(plan: Plan, q: Tensor, weights: Tensor, out: Tensor, columns: int, source: tuple[int, ...]) -> None:
    (rows, pitch), (weights_pitch, head_stride) = out.shape, weights.stride()
    if head_stride != 1 or (weights.data_ptr() | 4 * weights_pitch) % TMA_ALIGNMENT or weights_pitch < weights.shape[1]:
        weights, weights_pitch = weights.clone(memory_format=torch.contiguous_format), weights.shape[1]
    stream = device.current_stream(q.get_device())
    plan.launch(stream, q.data_ptr(), weights.data_ptr(), weights_pitch, out.data_ptr(), pitch, rows, columns, *source)


def _dense_plan(index: int, heads: int, head_dim: int, dtype: torch.dtype, clean: bool) -> Plan:
    keys, scales, starts, ends, count, window = map(Arg, range(_SOURCE, _SOURCE + 6))
    key_bytes, scale_bytes = count._replace(times=head_dim), count._replace(per=4, times=16)
    source: dict[str, int | Arg | TensorMap] = {
        "keys": _vectors(keys, (head_dim, count, 1), key_bytes, TILE_KEYS),
        "scales": TensorMap("float32", scales, (count, 1, 1), (scale_bytes, scale_bytes), (TILE_KEYS, 1, 1)),
        "source.starts": starts,
        "source.ends": ends,
        "source.count": count,
        "source.window": window,
    }
    config = dense_config(heads, head_dim)
    return _plan(config, index, config.block_rows, dtype, clean, source)


def _paged_plan(
    index: int, heads: int, head_dim: int, dtype: torch.dtype, clean: bool, next_n: int, page_keys: int, per_row: bool
) -> Plan:
    keys, scales, pages, page_bytes, lengths, table, pitch, width, max_length = map(Arg, range(_SOURCE, _SOURCE + 9))
    source: dict[str, int | Arg | TensorMap] = {
        "keys": _vectors(keys, (head_dim, page_keys, pages), page_bytes, page_keys),
        "scales": TensorMap("float32", scales, (page_keys, 1, pages), (4 * page_keys, page_bytes), (page_keys, 1, 1)),
        "source.lengths": lengths,
        "source.table": table,
        "source.table_pitch": pitch,
        "source.table_width": width,
        "source.pages": pages,
        "source.page_keys": page_keys,
        "source.max_length": max_length,
        "source.length_per_row": per_row,
    }
    return _plan(paged_config(heads, head_dim, next_n), index, next_n, dtype, clean, source)


def _plan(
    config: LogitsConfig,
    index: int,
    block_rows: int,
    dtype: torch.dtype,
    clean: bool,
    source: dict[str, int | Arg | TensorMap],
) -> Plan:
    heads, head_dim, rows, pitch = config.heads, config.head_dim, Arg(_ROWS), Arg(_WEIGHTS_PITCH, times=4)
    query_sizes, query_bytes = (head_dim, Arg(_ROWS, times=heads), 1), Arg(_ROWS, times=heads * head_dim)
    values: dict[str, int | Arg | TensorMap] = {
        **source,
        "queries": _vectors(Arg(_Q), query_sizes, query_bytes, config.rows * heads),
        "weights": TensorMap("float32", Arg(_WEIGHTS), (heads, rows, 1), (pitch, pitch), (heads, config.block_rows, 1)),
        "output.address": Arg(_OUT),
        "output.pitch": Arg(_OUT_PITCH, times=dtype.itemsize),
        "output.rows": rows,
        "output.columns": Arg(_COLUMNS),
        "output.element_bytes": dtype.itemsize,
        "blocks": Arg(_ROWS, per=block_rows),
        "block_rows": block_rows,
        "cleaners": CLEANERS if clean else 0,
    }
    return make_plan(config.spec, index, values, grid=(device.sm_budget(index),))


def _vectors(address: Arg, sizes: tuple[int, int | Arg, int | Arg], page_bytes: Arg, box_rows: int) -> TensorMap:
    """Pages of FP8 vectors, each as wide as the swizzle under which the MMA reads them."""
    width = sizes[0]
    return TensorMap("uint8", address, sizes, (width, page_bytes), (width, box_rows, 1), width, l2_promotion=256)
