"""Two ways to time a problem. In both, weights are cold, and contenders take turns so that drift favours none."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from deep_gemm.benchmark.problem import Call, Problem
from deep_gemm.testing.bench import Span, flush_l2, mean_seconds, profile_spans

_BURST_SECONDS = 1e-3  # The work in one graph: enough that the cost of launching it vanishes.
_PAUSE_KERNEL = "spin_kernel"  # What `torch.cuda._sleep` launches.


class Effort(NamedTuple):
    """How long to spend on each case."""

    turn_seconds: float
    heating_turns: int
    rounds: int  # In each, every contender has two turns.
    lone_calls: int
    cooling_seconds: float


FULL = Effort(turn_seconds=0.02, heating_turns=10, rounds=2, lone_calls=9, cooling_seconds=0.05)
QUICK = Effort(turn_seconds=0.01, heating_turns=6, rounds=1, lone_calls=3, cooling_seconds=0.02)


def time_in_stream(calls: Mapping[str, Call], problem: Problem, effort: Effort = FULL) -> dict[str, float]:
    """Seconds a call when calls run back to back, so that launch gaps and the power limit count."""
    guess = max(4e-6, problem.flops / 1.2e15, problem.bytes / 2.5e12)
    length = problem.copies * max(1, round(_BURST_SECONDS / guess / problem.copies))
    bursts: dict[str, Callable[[], None]] = {
        name: partial(_burst, call, length, problem.copies) for name, call in calls.items()
    }
    if problem.in_graph:
        bursts = {name: _captured(burst) for name, burst in bursts.items()}
    repeats = {name: max(1, round(effort.turn_seconds / mean_seconds(burst, 2))) for name, burst in bursts.items()}

    if problem.flops > 100 * problem.bytes:  # It will meet the power limit, which a cool GPU overshoots for a while.
        for name in itertools.islice(itertools.cycle(calls), effort.heating_turns):
            mean_seconds(bursts[name], repeats[name])

    samples: dict[str, list[float]] = {name: [] for name in calls}
    there_and_back = [*calls, *reversed(list(calls))]
    for name in effort.rounds * there_and_back:
        flush_l2()  # What a rival left there would outlive loads that are marked evict-first.
        mean_seconds(bursts[name], max(1, repeats[name] // 2))  # The clocks settle on this contender's power draw.
        samples[name].append(mean_seconds(bursts[name], repeats[name]) / length)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def time_alone(calls: Mapping[str, Call], problem: Problem, effort: Effort = FULL) -> dict[str, float]:
    """Seconds on the GPU of one call after a pause, from its first kernel's start to its last one's end."""
    turns = effort.lone_calls * list(calls.values())
    pause_cycles = max(problem.pause_cycles, problem.flops // 200_000)  # Longer work needs a longer rest.

    def take_turns() -> None:
        for turn, call in enumerate(turns):
            torch.cuda._sleep(pause_cycles)
            call(turn % problem.copies)

    for _ in range(3):  # Now and then the profiler loses events.
        flush_l2()
        torch.cuda.synchronize()
        time.sleep(effort.cooling_seconds)
        seconds = between_pauses(profile_spans(take_turns))
        if len(seconds) == len(turns):
            return {name: statistics.median(seconds[i :: len(calls)]) for i, name in enumerate(calls)}
    raise RuntimeError(f"the profiler saw {len(seconds)} of {len(turns)} calls; is another profiler running?")


def between_pauses(spans: Iterable[Span]) -> list[float]:
    """How long the work after each pause took. A dependent launch starts during the pause, which does not count."""
    durations, rested = [], 0.0
    for is_pause, group in itertools.groupby(spans, key=lambda span: _PAUSE_KERNEL in span.name):
        run = list(group)
        if is_pause:
            rested = run[-1].end
        else:
            durations.append(max(span.end for span in run) - max(rested, run[0].start))
    return durations


def _burst(call: Call, length: int, copies: int) -> None:
    for i in range(length):
        call(i % copies)


def _captured(burst: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        burst()
    return graph.replay
