"""The activation between an expert's two GEMMs, and the cast that follows it."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import silu

from deep_gemm.reference.quantize import cast_to_fp8


def quantize_swiglu(product: Tensor) -> tuple[Tensor, Tensor]:
    """`silu(gate) * up` in 1x128 blocks of FP8, for an FP32 `product` `[rows, 2 * inner]` whose gates come first."""
    inner = product.shape[1] // 2
    return cast_to_fp8(silu(product[:, :inner]) * product[:, inner:], 1, 128, use_ue8m0=False)
