"""A suite's results as text."""

from __future__ import annotations

from deep_gemm.benchmark.results import OURS, Result, natural_unit, rivals_in, summarize

LEGEND = (
    "Times are microseconds a call: back to back in a stream / alone after a pause.\n"
    "A ratio is our speed over the fastest rival's; for the casts, in bytes a second.\n"
    "Where a suite has several rivals, its last two rows also give the ratio against each, in that rival's column."
)


def format_suite(suite: str, results: list[Result]) -> str:
    names = [OURS, *rivals_in(results)]
    unit = natural_unit(results)
    rows = [[suite, *names, unit, "ratio"]]
    for result in results:
        times = [_pair(result.stream.get(name), result.alone.get(name), 1e6, ".1f") for name in names]
        rate = f"{result.rate(OURS, unit):.0f}" if OURS in result.stream else "-"
        rows.append([result.case, *times, rate, _pair(result.ratio(result.stream), result.ratio(result.alone))])
    if (summary := summarize(results)) and len(results) > 1:
        summaries = [None, *(summarize(results, name) if len(names) > 2 else None for name in names[1:]), None, summary]
        rows.append(["geometric mean", *(_pair(each.stream, each.alone) if each else "" for each in summaries)])
        rows.append(["worst in a stream", *(f"{each.worst:.2f}" if each else "" for each in summaries)])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([*lines, *_notes(results)])


def _pair(stream: float | None, alone: float | None, scale: float = 1, style: str = ".2f") -> str:
    return "-" if stream is None or alone is None else f"{stream * scale:{style}} / {alone * scale:{style}}"


def _notes(results: list[Result]) -> list[str]:
    notes, faults = [], dict[str, list[str]]()
    for result in results:
        if result.saved_bytes:
            sizes = ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in result.saved_bytes.items())
            notes.append(f"Saved for backward: {sizes}")
        if result.errors:
            errors = ", ".join(f"{name} {error:.3%}" for name, error in result.errors.items())
            notes.append(f"Error against FP32, {result.case}: {errors}")
        for name, fault in result.faults.items():
            faults.setdefault(name, []).append(f"{result.case}: {fault[:160]}")
    for name, cases in faults.items():
        if name == OURS:
            notes += [f"FAILED {case}" for case in cases]
        else:
            notes.append(f"{name} was not timed in {len(cases)} of {len(results)} cases, such as {cases[0]}")
    return notes
