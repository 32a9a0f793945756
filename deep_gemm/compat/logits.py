"""The schedules that DeepGEMM's logits take, and the form of the logits that SGLang calls for BF16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.logits import PAGE_KEYS
from deep_gemm.logits import Queries, fp8_mqa_logits
from deep_gemm.ops import arguments
from deep_gemm.ops.checks import Checker


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros, as int32 [num_sms + 1, 2]. Callers rely on that shape, but the kernel divides its work by itself."""
    check = Checker("get_paged_mqa_logits_metadata")
    check.strided("context_lens", context_lens)
    check.tensor("context_lens", context_lens, (torch.int32,), 1 if context_lens.dim() < 2 else 2)
    if arguments.integer(check.op, "block_kv", block_kv) not in PAGE_KEYS:
        raise check.fail(f"`block_kv` is {block_kv}, but must be one of {PAGE_KEYS}")
    return context_lens.new_zeros((arguments.integer(check.op, "num_sms", num_sms) + 1, 2))


def get_mqa_logits_metadata_legacy(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty int32 tensor to pass as `schedule_meta`. The kernel divides its work by itself."""
    check = Checker("get_mqa_logits_metadata_legacy")
    check.strided("cu_seq_len_k_start", cu_seq_len_k_start)
    return cu_seq_len_k_start.new_empty(0, dtype=torch.int32)


def fp8_fp4_mqa_logits_legacy(
    q: Queries, kv: tuple[Tensor, Tensor], weights: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`fp8_mqa_logits`, which here takes BF16 `weights` too."""
    if isinstance(weights, Tensor) and weights.dtype == torch.bfloat16:
        weights = weights.float()
    return fp8_mqa_logits(q, kv, weights, *args, **kwargs)
