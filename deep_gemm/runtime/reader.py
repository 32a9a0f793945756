"""Tells the launcher how to read an operation's arguments: `csrc/reader.hpp`."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import Any, NamedTuple


class Kind(IntEnum):
    OPTION = 0  # Part of the signature: a new value needs a new plan.
    NUMBER = 1  # A launch argument, as a tensor's address is.
    TENSOR = 2
    OPTIONAL_TENSOR = 3


class Role(NamedTuple):
    name: str
    kind: Kind
    written: bool
    may_be: int  # The position of an output that this input may be identical to, or -1.
    row_axis: int  # The axis that has M rows, counted from the end; 0 if none has.
    any_strides: list[tuple[int, str]]  # Axes whose strides are launch arguments, and those arguments' names.


_KINDS = {"Tensor": Kind.TENSOR, "Optional[Tensor]": Kind.OPTIONAL_TENSOR, "float": Kind.NUMBER}


def roles_of(
    schema: Any,
    rows: Mapping[str, int],
    any_strides: Mapping[str, Collection[int]],
    numbers: Collection[str],
    in_place: Mapping[str, str],
) -> list[Role]:
    """A role for each parameter of an operator."""
    names = [parameter.name for parameter in schema.arguments]
    return [
        Role(
            sys.intern(name),
            Kind.NUMBER if name in numbers else _KINDS.get(str(parameter.type), Kind.OPTION),
            parameter.alias_info is not None and parameter.alias_info.is_write,
            names.index(in_place[name]) if name in in_place else -1,
            rows.get(name, 0),
            [(axis, sys.intern(f"{name}.stride({axis})")) for axis in any_strides.get(name, ())],
        )
        for name, parameter in zip(names, schema.arguments, strict=True)
    ]
