"""How an operand's values are stored: a mirror of `formats.cuh`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple


@dataclass(frozen=True)
class E4M3:
    """FP8, with a scale for each block of `block_rows` by `block_k` values."""

    block_rows: int
    block_k: int = 128

    name: ClassVar = "fp8"
    transposed: ClassVar = False

    @property
    def row_bytes(self) -> int:
        """Of one block of K, which is what a stage holds."""
        return self.block_k

    @property
    def cpp(self) -> str:
        return f"E4M3<{self.block_rows}, {self.block_k}>"


@dataclass(frozen=True)
class Bf16:
    transposed: bool = False  # M or N has the unit stride, not K. Hopper reads only 16-bit operands that way.

    name: ClassVar = "bf16"
    block_rows: ClassVar = 0  # There are no scales.
    block_k: ClassVar = 64
    row_bytes: ClassVar = 128

    @property
    def cpp(self) -> str:
        return f"Bf16<{str(self.transposed).lower()}>"


Format = E4M3 | Bf16


class Formats(NamedTuple):
    """Those of a product's two operands."""

    a: Format
    b: Format

    @property
    def scaled(self) -> bool:
        return self.a.block_rows > 0

    @property
    def scale_for_each_column(self) -> bool:
        return self.b.block_rows == 1

    @property
    def suffix(self) -> str:
        """What tells these formats from the usual ones of their dtype, in a kernel's name."""
        if self.a.transposed or self.b.transposed:
            return f"_{'nt'[self.a.transposed]}{'tn'[self.b.transposed]}"
        return "" if self.b.block_rows in (0, 128) else f"_{self.b.block_rows}x{self.b.block_k}"


FP8 = Formats(E4M3(1), E4M3(128))
FP8_PER_ROW = Formats(E4M3(1), E4M3(1))  # The recipe of weight gradients.
FP8_32X32 = Formats(E4M3(1, 32), E4M3(32, 32))
BF16 = Formats(Bf16(), Bf16())
BF16_NN = Formats(Bf16(), Bf16(transposed=True))
BF16_TT = Formats(Bf16(transposed=True), Bf16())
BF16_TN = Formats(Bf16(transposed=True), Bf16(transposed=True))
