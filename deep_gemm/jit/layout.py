"""The byte layout of a kernel's parameter block, as C++ lays it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property


@dataclass(frozen=True)
class Scalar:
    """A field that the launcher fills as a whole."""

    kind: str
    size: int
    alignment: int

    def facts(self, cpp_type: str) -> list[str]:
        """What must hold, in C++, of the type of the field that this one mirrors."""
        return [f"fields::is_{self.kind}<{cpp_type}>"]


@dataclass(frozen=True, init=False)
class Enum(Scalar):
    """An int32 whose C++ type is an enum with the same members: `ROW_IDS` here is `kRowIds` there."""

    members: type[IntEnum]

    def __init__(self, members: type[IntEnum]) -> None:
        super().__init__("int32", 4, 4)
        object.__setattr__(self, "members", members)

    def facts(self, cpp_type: str) -> list[str]:
        values = {"".join(map(str.capitalize, member.name.split("_"))): member.value for member in self.members}
        return [*super().facts(cpp_type), *(f"int({cpp_type}::k{name}) == {value}" for name, value in values.items())]


INT32 = Scalar("int32", 4, 4)
INT64 = Scalar("int64", 8, 8)
FLOAT32 = Scalar("float32", 4, 4)
POINTER = Scalar("pointer", 8, 8)
TENSOR_MAP = Scalar("tensor_map", 128, 64)


@dataclass(frozen=True)
class Struct:
    """Mirrors a C++ struct. Generated source asserts its size, each field's offset and type, and each enum's values.

    What a field means, such as the unit of a stride, is beyond the compiler's reach.
    """

    fields: tuple[tuple[str, Scalar | Struct], ...]

    @classmethod
    def of(cls, **fields: Scalar | Struct) -> Struct:
        return cls(tuple(fields.items()))

    @cached_property
    def alignment(self) -> int:
        return max((field.alignment for _, field in self.fields), default=1)

    @cached_property
    def size(self) -> int:
        # In C++, a struct with no fields takes one byte.
        end = max((offset + field.size for _, offset, field in self._placed()), default=1)
        return _round_up(end, self.alignment)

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

    def facts(self, cpp_type: str) -> list[str]:
        """What must hold, in C++, of the struct that this one mirrors."""
        facts = [f"sizeof({cpp_type}) == {self.size}"]
        for path, (offset, leaf) in self.leaves.items():
            facts += [f"offsetof({cpp_type}, {path}) == {offset}", *leaf.facts(f"decltype({cpp_type}::{path})")]
        return facts

    def _placed(self) -> Iterator[tuple[str, int, Scalar | Struct]]:
        offset = 0
        for name, field in self.fields:
            offset = _round_up(offset, field.alignment)
            yield name, offset, field
            offset += field.size


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
