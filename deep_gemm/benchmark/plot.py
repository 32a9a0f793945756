"""A report as a picture: a panel for each suite, with a bar for us and a mark for each rival. Needs matplotlib."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from deep_gemm.benchmark.results import OURS, Report, Result, natural_unit, summarize

SUFFIXES = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]

_BAR, _INK, _FAINT, _AHEAD, _BEHIND = "#7db3f5", "#111827", "#6b7280", "#047857", "#b91c1c"
_RIVAL_COLORS = {"DeepGEMM": "#ea580c", "cuBLASLt": "#15803d", "torch.matmul": "#7c3aed"}
_RIVAL_COLORS |= {"vLLM": "#f59e0b", "vLLM tuned": "#92400e", "Humming": "#db2777", "Humming grouped": "#0e7490"}
_BASELINE_COLOR = _INK  # For the rivals that a suite brings itself.

# In inches.
_ROW, _PANEL_TITLE, _PANEL_AXIS, _HEADER = 0.21, 0.40, 0.42, 0.95
_COLUMN, _LABELS, _RATIOS = 5.6, 1.6, 0.75
_COLUMN_HEIGHT = 8.0  # About what a column should hold.


def save_plot(report: Report, path: Path) -> None:
    columns = _into_columns(report.suites())
    width = max(2, len(columns)) * _COLUMN
    height = _HEADER + max(sum(map(_panel_height, column.values())) for column in columns)
    column_width = width / len(columns)
    figure = Figure(figsize=(width, height), dpi=130, facecolor="white")

    for index, column in enumerate(columns):
        top = height - _HEADER
        for suite, results in column.items():
            top -= _panel_height(results)
            left, bottom = index * column_width + _LABELS, top + _PANEL_AXIS
            size = (column_width - _LABELS - _RATIOS) / width, len(results) * _ROW / height
            _draw_suite(figure.add_axes((left / width, bottom / height, *size)), suite, results)

    _draw_header(figure, report)
    figure.savefig(path)


def _panel_height(results: list[Result]) -> float:
    return _PANEL_TITLE + len(results) * _ROW + _PANEL_AXIS


def _into_columns(suites: dict[str, list[Result]]) -> list[dict[str, list[Result]]]:
    """Keeps the order, and puts each panel in the column where its middle falls."""
    total = sum(map(_panel_height, suites.values()))
    count = max(round(total / _COLUMN_HEIGHT), min(2, len(suites)))
    columns: list[dict[str, list[Result]]] = [{} for _ in range(count)]
    used = 0.0
    for suite, results in suites.items():
        columns[int((used + _panel_height(results) / 2) / total * count)][suite] = results
        used += _panel_height(results)
    return [column for column in columns if column]


def _draw_suite(axes: Axes, suite: str, results: list[Result]) -> None:
    unit = natural_unit(results)
    for row, result in enumerate(results):
        for name in result.stream:
            if name == OURS:
                axes.barh(row, result.rate(name, unit), height=0.66, color=_BAR, zorder=2)
            else:
                color = _RIVAL_COLORS.get(name, _BASELINE_COLOR)
                axes.vlines(result.rate(name, unit), row - 0.42, row + 0.42, color=color, linewidth=2, zorder=3)
        text, color = _verdict(result)
        axes.text(
            1.02, row, text, color=color, size=8.5, weight="bold", va="center", transform=axes.get_yaxis_transform()
        )

    axes.set_yticks(range(len(results)), [result.case.replace("x", "\N{MULTIPLICATION SIGN}") for result in results])
    axes.set(xlim=(0, None), ylim=(len(results) - 0.5, -0.5))
    axes.tick_params(length=0, labelsize=8, colors=_FAINT)
    axes.grid(axis="x", color="#e5e7eb", zorder=0)
    axes.spines[:].set_visible(False)
    axes.set_title(f"{suite}, {unit}", loc="left", size=10.5, weight="bold", color=_INK)
    if summary := summarize(results):
        baselines = dict.fromkeys(name for r in results for name in r.stream if name not in (OURS, *_RIVAL_COLORS))
        versus = f" against {next(iter(baselines))}" if baselines else " on average"
        axes.set_title(_times(summary.stream) + versus, loc="right", size=9, color=_FAINT)


def _verdict(result: Result) -> tuple[str, str]:
    if OURS in result.faults:
        return "failed", _BEHIND
    ratio = result.ratio(result.stream)
    if ratio is None:
        return "", _FAINT
    if result.flops == 0:  # A copy is a ceiling, not a rival to beat.
        return f"{ratio:.0%}", _INK
    return _times(ratio), _AHEAD if round(ratio, 2) >= 1 else _BEHIND


def _times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def _draw_header(figure: Figure, report: Report) -> None:
    width, height = figure.get_size_inches()
    figure.text(0.25 / width, 1 - 0.42 / height, f"deep_gemm on an {report.gpu}", size=16, weight="bold", color=_INK)
    note = f"Back-to-back calls, cold weights; longer is faster. Ratios are over the fastest rival. {report.software}."
    figure.text(0.25 / width, 1 - 0.70 / height, note, size=9, color=_FAINT)

    names = dict.fromkeys(name for result in report.results for name in result.stream if name != OURS)
    colors = {name: color for name, color in _RIVAL_COLORS.items() if name in names}
    if names.keys() - colors.keys():
        colors["the suite's baseline"] = _BASELINE_COLOR
    marks = [
        Line2D([], [], color=color, label=name, linestyle="", marker="|", markersize=11, markeredgewidth=2)
        for name, color in colors.items()
    ]
    corner = 1 - 0.2 / width, 1 - 0.14 / height
    handles = [Patch(color=_BAR, label="this library"), *marks]
    figure.legend(handles=handles, bbox_to_anchor=corner, ncols=5, frameon=False, fontsize=9.5, handletextpad=0.4)
