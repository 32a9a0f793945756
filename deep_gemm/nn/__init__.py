"""PyTorch layers whose products run in FP8."""

from deep_gemm.nn.conversion import convert
from deep_gemm.nn.experts import fp8_experts, fp8_grouped_linear
from deep_gemm.nn.freezing import freeze, frozen_share
from deep_gemm.nn.frozen_experts import FrozenFp8Experts
from deep_gemm.nn.functional import fp8_linear
from deep_gemm.nn.linear import Fp8Linear, FrozenFp8Linear

__all__ = [
    "Fp8Linear",
    "FrozenFp8Experts",
    "FrozenFp8Linear",
    "convert",
    "fp8_experts",
    "fp8_grouped_linear",
    "fp8_linear",
    "freeze",
    "frozen_share",
]
