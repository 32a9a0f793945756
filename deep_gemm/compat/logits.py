"""The schedule that DeepGEMM's paged logits take."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs.logits import PAGE_KEYS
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
