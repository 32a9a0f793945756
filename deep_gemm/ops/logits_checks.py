"""What the tensors of the MQA logits must look like."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.logits import HEAD_DIMS, HEADS, MAX_NEXT_N, PAGE_KEYS
from deep_gemm.errors import InputError

TMA_ALIGNMENT = 16  # Bytes.

_FP8 = torch.float8_e4m3fn
_Shape = tuple[int | str, ...]  # A name stands for any size.


def check_dense(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> None:
    check = _Checker("fp8_mqa_logits", q)
    rows, heads, head_dim = check.queries(q, ("M", "H", "D"))
    check.contiguous("kv[0]", keys, _FP8, ("N", head_dim))
    check.aligned("kv[0]", keys)
    check.contiguous("kv[1]", scales, torch.float32, (keys.shape[0],))
    check.tensor("weights", weights, torch.float32, (rows, heads))
    check.contiguous("cu_seq_len_k_start", starts, torch.int32, (rows,))
    check.contiguous("cu_seq_len_k_end", ends, torch.int32, (rows,))


def check_paged(q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor) -> None:
    check = _Checker("fp8_paged_mqa_logits", q)
    requests, next_n, heads, head_dim = check.queries(q, ("B", "next_n", "H", "D"))
    if not 1 <= next_n <= MAX_NEXT_N:
        raise check.fault("q", f"has next_n = {next_n}, but needs 1 to {MAX_NEXT_N}")

    check.tensor("kv_cache", cache, torch.uint8, ("pages", "block_kv", 1, head_dim + 4))
    check.aligned("kv_cache", cache)
    page_keys, (page_stride, key_stride, _, byte_stride) = cache.shape[1], cache.stride()
    if page_keys not in PAGE_KEYS:
        raise check.fault("kv_cache", f"has pages of {page_keys} keys, but needs one of {PAGE_KEYS}")
    if (key_stride, byte_stride) != (head_dim + 4, 1) or page_stride % TMA_ALIGNMENT:
        needed = f"contiguous pages that lie a multiple of {TMA_ALIGNMENT} bytes apart"
        raise check.fault("kv_cache", f"has strides {cache.stride()}, but needs {needed}")

    check.tensor("weights", weights, torch.float32, (requests * next_n, heads))
    check.contiguous("context_lens", lengths, torch.int32, (requests,) if lengths.dim() == 1 else (requests, next_n))
    check.tensor("block_table", table, torch.int32, (requests, "max_pages"))
    if table.stride(1) != 1 and table.shape[1] > 1 and requests > 0:
        raise check.fault("block_table", f"has strides {table.stride()}, but its rows must be contiguous")


class _Checker:
    def __init__(self, op: str, q: Tensor) -> None:
        self._op, self._device = op, q.device

    def fault(self, name: str, what: str) -> InputError:
        return InputError(f"{self._op}: `{name}` {what}")

    def queries(self, q: Tensor, shape: _Shape) -> torch.Size:
        self.contiguous("q", q, _FP8, shape)
        self.aligned("q", q)
        sizes = q.shape
        if sizes[-2] not in HEADS or sizes[-1] not in HEAD_DIMS:
            raise self.fault("q", f"has {sizes[-2]} heads of {sizes[-1]}, but needs H in {HEADS} and D in {HEAD_DIMS}")
        return sizes

    def tensor(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: _Shape) -> None:
        if tensor.dtype != dtype:
            raise self.fault(name, f"is {tensor.dtype}, but must be {dtype}")
        if tensor.device != self._device:
            raise self.fault(name, f"is on {tensor.device}, but `q` is on {self._device}")
        if not _matches(tensor.shape, shape):
            raise self.fault(name, f"has shape {tuple(tensor.shape)}, but needs [{', '.join(map(str, shape))}]")

    def contiguous(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: _Shape) -> None:
        self.tensor(name, tensor, dtype, shape)
        if not tensor.is_contiguous():
            raise self.fault(name, f"has strides {tensor.stride()}, but must be contiguous")

    def aligned(self, name: str, tensor: Tensor) -> None:
        if tensor.data_ptr() % TMA_ALIGNMENT:
            raise self.fault(name, f"starts at {tensor.data_ptr():#x}, but needs a multiple of {TMA_ALIGNMENT} bytes")


def _matches(sizes: torch.Size, shape: _Shape) -> bool:
    if sizes == shape:
        return True
    return len(sizes) == len(shape) and all(isinstance(b, str) or a == b for a, b in zip(sizes, shape, strict=True))
