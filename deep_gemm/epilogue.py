"""Values for the `epilogue` argument of the GEMMs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    """`d = c + product`, as with no epilogue."""


@dataclass(frozen=True)
class Alpha:
    """`d = c + alpha * product`."""

    alpha: float
