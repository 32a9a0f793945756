"""Fits the cost model's rates to sweeps, and reports how good its picks are on shapes that it was not fitted to.

    python tools/fit.py tools/sweeps/*.xz

Copy the printed rates into `deep_gemm/configs/cost.py`.
"""

from __future__ import annotations

import argparse
import json
import lzma
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sweep import label, problem_of

from deep_gemm.configs import cost, dense

FOLDS = 4
STEPS = 400
INERTIA = 2e-4  # Holds a rate near its present value where the sweeps say little about it.
RANGES = {"M <= 64": (1, 64), "M <= 1024": (65, 1024), "M > 1024": (1025, 2**31)}


class Shape(NamedTuple):
    m: int
    work: torch.Tensor  # [tactics, fields of `cost.Work`]
    microseconds: torch.Tensor
    best: float  # Of all the tactics timed, shortlisted or not.


def read(path: Path) -> Iterator[Shape]:
    for line in lzma.decompress(path.read_bytes()).splitlines():
        record = json.loads(line)
        problem, times = problem_of(*record["shape"], record["dtype"]), record["microseconds"]
        timed = [tactic for tactic in dense.candidates(problem) if label(tactic) in times]
        work = torch.tensor([cost.work_of(problem, tactic) for tactic in timed], dtype=torch.float64)
        yield Shape(
            record["shape"][0], work, torch.tensor([times[label(tactic)] for tactic in timed]), min(times.values())
        )


def predict(work: torch.Tensor, rates: torch.Tensor) -> Any:
    return cost.microseconds(cost.Work(*work.unbind(-1)), cost.Work(*rates))


def fit(shapes: Sequence[Shape]) -> torch.Tensor:
    """Minimises the error in the ratios between a shape's tactics, and the expected loss from a soft pick."""
    work = torch.nn.utils.rnn.pad_sequence([shape.work for shape in shapes], batch_first=True, padding_value=1)
    times = torch.nn.utils.rnn.pad_sequence([shape.microseconds for shape in shapes], batch_first=True)
    timed, measured = times > 0, times.clamp(min=1e-3).log()
    regret = (measured - measured.masked_fill(~timed, torch.inf).amin(1, keepdim=True)) * timed
    weights = timed * torch.exp(-4 * regret)  # Tactics far from the best need only look bad.
    present = torch.tensor(cost.RATES, dtype=torch.float64).log()
    log_rates = present.clone().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.06)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.03, STEPS)
    for step in range(STEPS):
        predicted = predict(work, log_rates.exp()).log()
        error = predicted - measured
        common = (weights * error).sum(1, keepdim=True) / weights.sum(1, keepdim=True)  # It changes no pick.
        loss = (weights * ((error - common) ** 2 + 0.1 * error**2)).sum() / weights.sum()
        picks = (-predicted / 0.015).masked_fill(~timed, -torch.inf).softmax(1)
        loss += 0.2 * (3 * step > STEPS) * (picks * (regret + 4 * regret**2)).sum(1).mean()
        loss += INERTIA * (log_rates - present).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return log_rates.detach().exp()


def slowdown(shape: Shape, rates: torch.Tensor) -> float:
    """The time of the model's pick over that of the best tactic."""
    return float(shape.microseconds[predict(shape.work, rates).argmin()] / shape.best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    shapes = [shape for path in parser.parse_args().sweeps for shape in read(path)]

    held_out: list[tuple[int, float]] = []
    for fold in range(FOLDS):
        rates = fit([shape for index, shape in enumerate(shapes) if index % FOLDS != fold])
        held_out += [(shape.m, slowdown(shape, rates)) for shape in shapes[fold::FOLDS]]
    print("The pick's time over the best tactic's, on shapes held out of the fit:")
    for name, (low, high) in RANGES.items():
        if ratios := [ratio for m, ratio in held_out if low <= m <= high]:
            print(
                f"  {name}: mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}, {len(ratios)} shapes"
            )
    fields = (f"    {name}={rate:.3g},\n" for name, rate in zip(cost.Work._fields, fit(shapes).tolist(), strict=True))
    print(f"RATES = Work(\n{''.join(fields)})")


if __name__ == "__main__":
    main()
