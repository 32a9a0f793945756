"""Measurements, the figures that follow from them, and their file. None of it needs a GPU."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from deep_gemm.errors import InputError

OURS = "ours"


@dataclass(frozen=True)
class Result:
    suite: str
    case: str
    flops: int
    bytes: int
    stream: dict[str, float]  # Seconds a call, for each contender that was right.
    alone: dict[str, float]
    faults: dict[str, str] = field(default_factory=dict)  # Why each of the others was not timed.
    rival_share: float = 1.0  # How much of our work the rivals do.
    saved_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # Relative to FP32.

    def ratio(self, times: dict[str, float], rival: str | None = None) -> float | None:
        """Our speed over that of `rival`, or else of the fastest rival, in `stream` or `alone`."""
        rivals = [seconds for name, seconds in times.items() if name != OURS and rival in (None, name)]
        return min(rivals) / self.rival_share / times[OURS] if rivals and OURS in times else None

    def rate(self, name: str, unit: str) -> float:
        """A contender's throughput in a stream, in "TFLOPS" or "GB/s"."""
        work = self.flops / 1e12 if unit == "TFLOPS" else self.bytes / 1e9
        return work * (1 if name == OURS else self.rival_share) / self.stream[name]


class Summary(NamedTuple):
    """Geometric means of the ratios, and the lowest in a stream."""

    stream: float
    alone: float
    worst: float


def summarize(results: list[Result], rival: str | None = None) -> Summary | None:
    """None if nothing could be compared, or if we failed a case: a mean of the rest would flatter us."""
    stream = [ratio for result in results if (ratio := result.ratio(result.stream, rival))]
    alone = [ratio for result in results if (ratio := result.ratio(result.alone, rival))]
    if not stream or any(OURS in result.faults for result in results):
        return None
    return Summary(statistics.geometric_mean(stream), statistics.geometric_mean(alone), min(stream))


def rivals_in(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.stream if name != OURS))


def natural_unit(results: list[Result]) -> str:
    """GB/s where memory bounds every case, else TFLOPS."""
    return "GB/s" if all(result.flops < 150 * result.bytes for result in results) else "TFLOPS"


@dataclass(frozen=True)
class Report:
    gpu: str
    software: str
    results: list[Result]

    def suites(self) -> dict[str, list[Result]]:
        suites: dict[str, list[Result]] = {}
        for result in self.results:
            suites.setdefault(result.suite, []).append(result)
        return suites

    def save(self, path: Path) -> None:
        figures = {}
        for suite, results in self.suites().items():
            if summary := summarize(results):
                against = {name: own._asdict() for name in rivals_in(results) if (own := summarize(results, name))}
                figures[suite] = {**summary._asdict(), "against": against}
        path.write_text(json.dumps({"summary": figures, **asdict(self)}, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> Report:
        try:
            saved = _checked("the file", json.loads(path.read_bytes()), _OBJECT)
            gpu, software = (_member(saved, name, _TEXT) for name in ("gpu", "software"))
            results = _member(saved, "results", _LIST)
            return Report(gpu, software, [_result(f"results[{index}]", each) for index, each in enumerate(results)])
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a readable file from `bench --json`: {error}") from None


class _Kind(NamedTuple):
    """What a value in the file must be."""

    description: str
    accepts: Callable[[Any], bool]
    items: _Kind | None = None  # Of an object.


_TEXT = _Kind("text", lambda value: isinstance(value, str))
_LIST = _Kind("a list", lambda value: isinstance(value, list))
_OBJECT = _Kind("an object", lambda value: isinstance(value, dict))
_NUMBER = _Kind("a number", lambda value: type(value) in (int, float))
_COUNT = _Kind("a number, 0 or more", lambda value: _NUMBER.accepts(value) and 0 <= value < math.inf)
_POSITIVE = _Kind("a positive number", lambda value: _COUNT.accepts(value) and value > 0)
_RESULT_FIELDS = {
    "suite": _TEXT,
    "case": _TEXT,
    "flops": _COUNT,
    "bytes": _COUNT,
    "stream": _OBJECT._replace(items=_POSITIVE),
    "alone": _OBJECT._replace(items=_POSITIVE),
    "faults": _OBJECT._replace(items=_TEXT),
    "rival_share": _POSITIVE,
    "saved_bytes": _OBJECT._replace(items=_COUNT),
    "errors": _OBJECT._replace(items=_NUMBER),
}


def _result(place: str, value: object) -> Result:
    saved = _checked(f"`{place}`", value, _OBJECT)
    if unknown := saved.keys() - _RESULT_FIELDS.keys():
        raise ValueError(f"`{place}.{min(unknown)}` is no field of a result, which has {', '.join(_RESULT_FIELDS)}")
    required = [each.name for each in fields(Result) if each.default is MISSING and each.default_factory is MISSING]
    result = Result(**{name: _member(saved, name, _RESULT_FIELDS[name], f"{place}.") for name in (*required, *saved)})
    if unpaired := result.stream.keys() ^ result.alone.keys():
        raise ValueError(f"`{place}` has a time for {min(unpaired)} in only one of `stream` and `alone`")
    return result


def _member(saved: dict[str, Any], name: str, kind: _Kind, prefix: str = "") -> Any:
    if name not in saved:
        raise ValueError(f"`{prefix}{name}` is missing")
    value = _checked(f"`{prefix}{name}`", saved[name], kind)
    if kind.items is not None:
        for key in value:
            _member(value, key, kind.items, f"{prefix}{name}.")
    return value


def _checked(label: str, value: Any, kind: _Kind) -> Any:
    if not kind.accepts(value):
        raise ValueError(f"{label} is {json.dumps(value)[:60]}, but must be {kind.description}")
    return value
