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


@dataclass(frozen=True)
class Mxfp4:
    """Prepared 4-bit weights, with a scale for each row: see `mxfp4.cuh`.

    Their view has the shape `[batch?, N, K]`. Its strides are those of a matrix, of a unit of 8 rows, and 1.
    """

    name: ClassVar = "mxfp4"
    cpp: ClassVar = "Mxfp4"
    transposed: ClassVar = False
    block_rows: ClassVar = 256  # Every block's scale is 1, so any tile may count as one.
    block_k: ClassVar = 128
    row_bytes: ClassVar = 68
    unit_rows: ClassVar = 8


Format = E4M3 | Bf16 | Mxfp4


class Formats(NamedTuple):
    """Those of a product's two operands."""

    a: Format
    b: Format

    @property
    def scaled(self) -> bool:
        return self.a.block_rows > 0

    @property
    def packed(self) -> bool:
        return isinstance(self.b, Mxfp4)

    @property
    def scale_for_each_column(self) -> bool:
        return self.b.block_rows == 1

    @property
    def suffix(self) -> str:
        """What tells these formats from the usual ones of their dtype, in a kernel's name."""
        if self.a.transposed or self.b.transposed:
            return f"_{'nt'[self.a.transposed]}{'tn'[self.b.transposed]}"
        if self.packed:
            return f"_{self.b.name}"
        return "" if self.b.block_rows in (0, 128) else f"_{self.b.block_rows}x{self.b.block_k}"


FP8 = Formats(E4M3(1), E4M3(128))
FP8_PER_ROW = Formats(E4M3(1), E4M3(1))  # The recipe of weight gradients.
FP8_32X32 = Formats(E4M3(1, 32), E4M3(32, 32))
MXFP4 = Formats(E4M3(1), Mxfp4())
BF16 = Formats(Bf16(), Bf16())
BF16_NN = Formats(Bf16(), Bf16(transposed=True))
BF16_TT = Formats(Bf16(transposed=True), Bf16())
BF16_TN = Formats(Bf16(transposed=True), Bf16(transposed=True))
