"""The kinds of operand that the GEMM kernels multiply."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    dtype: str
    scale_columns: int = 0  # Rows of `b` that share a scale; 0 if there are no scales.
    block_k: int = 128  # Values of K in a stage and, for FP8, under one scale.
    transposed_a: bool = False  # M has the unit stride, not K. Hopper reads only 16-bit operands that way.
    transposed_b: bool = False

    @property
    def row_bytes(self) -> int:
        return self.block_k * (1 if self.dtype == "fp8" else 2)

    @property
    def fetch_bytes_of_b(self) -> int:
        """What L2 fetches at a time. 128 is faster on cold weights, but gains the finer recipes nothing."""
        return 128 if self.scale_columns in (0, 128) else 256

    @property
    def suffix(self) -> str:
        """What tells this format from the usual one of its dtype, in a kernel's name."""
        if self.transposed_a or self.transposed_b:
            return f"_{'nt'[self.transposed_a]}{'tn'[self.transposed_b]}"
        return "" if self.scale_columns in (0, 128) else f"_{self.scale_columns}x{self.block_k}"


FP8 = Format("fp8", 128)
FP8_PER_COLUMN = Format("fp8", 1)  # The recipe of weight gradients.
FP8_FINE = Format("fp8", 32, 32)
BF16 = Format("bf16", 0, 64)
BF16_NN = BF16._replace(transposed_b=True)
BF16_TT = BF16._replace(transposed_a=True)
BF16_TN = BF16._replace(transposed_a=True, transposed_b=True)
