"""The byte layout of a kernel's parameter block, as C++ lays it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Scalar:
    """A field that the launcher fills as a whole."""

    kind: str
    size: int
    alignment: int


INT32 = Scalar("int32", 4, 4)
INT64 = Scalar("int64", 8, 8)
FLOAT32 = Scalar("float32", 4, 4)
POINTER = Scalar("pointer", 8, 8)
TENSOR_MAP = Scalar("tensor_map", 128, 64)


@dataclass(frozen=True)
class Struct:
    """Mirrors a C++ struct. Generated source asserts every offset, so the two cannot drift apart."""

    fields: tuple[tuple[str, Scalar | Struct], ...]

    @classmethod
    def of(cls, **fields: Scalar | Struct) -> Struct:
        return cls(tuple(fields.items()))

    @cached_property
    def alignment(self) -> int:
        return max(field.alignment for _, field in self.fields)

    @cached_property
    def size(self) -> int:
        *_, (_, offset, last) = self._placed()
        return _round_up(offset + last.size, self.alignment)

    @cached_property
    def leaves(self) -> dict[str, tuple[int, Scalar]]:
        """Offset and type of every scalar, by its dotted path."""
        leaves: dict[str, tuple[int, Scalar]] = {}
        for name, offset, field in self._placed():
            if isinstance(field, Scalar):
                leaves[name] = offset, field
            else:
                leaves |= {f"{name}.{path}": (offset + inner, leaf) for path, (inner, leaf) in field.leaves.items()}
        return leaves

    def _placed(self) -> Iterator[tuple[str, int, Scalar | Struct]]:
        offset = 0
        for name, field in self.fields:
            offset = _round_up(offset, field.alignment)
            yield name, offset, field
            offset += field.size


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
