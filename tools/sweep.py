"""Times every candidate tactic of the dense GEMM on many shapes: the data that `fit.py` fits the cost model to.

python tools/sweep.py tools/sweeps/h200.jsonl.xz [--shapes 1000] [--seed 0] [--dtype fp8]
"""

from __future__ import annotations

import argparse
import json
import lzma
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from deep_gemm.configs import cost, dense
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.formats import BF16, FP8, FP8_32X32, FP8_PER_ROW, Format, Formats
from deep_gemm.configs.gemm import Gemm, LinearOutput, Operand
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.configs.tactic import Tactic
from deep_gemm.ops.call import view_of
from deep_gemm.ops.gemm.planning import store_for
from deep_gemm.runtime.plan import make_plan

Tensors = dict[str, torch.Tensor]  # Those of one call, by the names of their launch arguments.

FORMATS = {"fp8": FP8, "bf16": BF16, "fp8_per_row": FP8_PER_ROW, "fp8_32x32": FP8_32X32}
POOL_BYTES = 1 << 30
COLD_BYTES = 160 << 20  # Three times the L2: a replay finds none of its weights there.
STREAM_LAUNCHES = 36  # Where the CTAs of overlapping launches come to lie takes some launches to settle.


class Timer:
    """Times launches in a CUDA graph, each on other weights.

    The first third start cold, as after another kind of kernel. The rest may start before the last has ended.
    """

    def __init__(self) -> None:
        noise = (torch.randn(POOL_BYTES // 16, device="cuda") * 128).clamp(-448, 448)
        self.pools = {"fp8": noise.to(torch.float8_e4m3fn).repeat(16), "bf16": noise.bfloat16().repeat(8)}
        self.stream = torch.cuda.Stream()

    def copies(self, m: int, n: int, k: int, formats: Formats) -> list[Tensors]:
        """The same call on as many weights as it takes to keep them cold."""
        pool = self.pools[formats.a.name]
        a, d = pool[: m * k].view(m, k), torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
        scales = {"scale_a": _scales(formats.a, m, k), "scale_b": _scales(formats.b, n, k)} if formats.scaled else {}
        count = max(min(COLD_BYTES // (n * k * pool.element_size()), 80, int(3e11 // (m * n * k))), 3)
        weights = pool[-count * n * k :].view(count, n, k)
        torch.cuda.synchronize()
        return [{"a": a, "b": b, "d": d, **scales} for b in weights]

    def microseconds(self, copies: Sequence[Tensors], formats: Formats, tactics: Sequence[Tactic]) -> list[float]:
        """The GPU replays one graph while the host captures the next."""
        copies, timed = _lengthened(copies), {}
        with torch.cuda.stream(self.stream):
            for tactic in random.sample(tactics, len(tactics)):  # So that the drift of the clocks favours no kind.
                launches, graph = tactic.launches(_described(copies[0], formats)), torch.cuda.CUDAGraph()
                plans = [make_plan(launches, self.stream.device_index, pdl) for pdl in (False, True)]
                graph.capture_begin(capture_error_mode="relaxed")
                for index, tensors in enumerate(copies):
                    addresses = {name: x.data_ptr() for name, x in tensors.items()}
                    plans[3 * index >= len(copies)].launch(self.stream.cuda_stream, **addresses)
                graph.capture_end()
                events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
                for event in events:
                    graph.replay()
                    event.record()
                timed[tactic] = graph, events
        torch.cuda.synchronize()
        return [
            min(x.elapsed_time(y), y.elapsed_time(z)) * 1e3 / len(copies)
            for _, (x, y, z) in map(timed.__getitem__, tactics)
        ]


def _scales(format: Format, rows: int, k: int) -> torch.Tensor:
    """In the layout that the kernels read fastest."""
    height, width = ceil_div(rows, format.block_rows), ceil_div(k, format.block_k)
    if format.block_rows > 1:
        return torch.empty(height, width, device="cuda").uniform_(1e-3, 4e-3)
    return torch.empty(width, align(height, 4), device="cuda").uniform_(1e-3, 4e-3)[:, :height].T


def _lengthened(copies: Sequence[Tensors]) -> list[Tensors]:
    """The calls over again, up to `STREAM_LAUNCHES` if they are short."""
    (m, k), n = copies[0]["a"].shape, len(copies[0]["b"])
    launches = min(STREAM_LAUNCHES, 3 * int(1e11 // (max(m, 64) * n * k)))
    return [*copies] * max(launches // len(copies), 1)


def _described(tensors: Tensors, formats: Formats) -> Gemm:
    views = {name: view_of(name, x) for name, x in tensors.items()}
    a, b = Operand(formats.a, views["a"], views.get("scale_a")), Operand(formats.b, views["b"], views.get("scale_b"))
    return Gemm(a, b, LinearOutput(views["d"], store_for(tensors["d"], None)))


def random_shapes(count: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """Sizes spread evenly on a log scale over what layers of language models have."""
    rng = random.Random(seed)

    def size(low: int, high: int, multiples: Sequence[int]) -> int:
        return align(round(math.exp(rng.uniform(math.log(low), math.log(high)))), rng.choice(multiples))

    while count:
        m, n, k = size(4, 6000, [1]), size(200, 36000, [64, 128, 256, 1024]), size(100, 20000, [128, 256, 512])
        if 2e5 < n * k < 1.5e8 and m * n * k < 1.2e11:
            count -= 1
            yield m, n, k


def problem_of(m: int, n: int, k: int, dtype: str) -> Problem:
    return Problem(bucket(m), n, k, formats=FORMATS[dtype])


def contenders(problem: Problem, margin: float) -> list[Tactic]:
    """The tactics that the present model puts within a factor `margin` of the best."""
    estimates = {tactic: cost.microseconds(cost.work_of(problem, tactic)) for tactic in dense.candidates(problem, None)}
    limit = margin * min(estimates.values())
    return [tactic for tactic, estimate in estimates.items() if estimate <= limit]


def label(tactic: Tactic) -> str:
    return f"{tactic.config.spec.name} {'x'.join(map(str, tactic.cluster))} {tactic.stages}"


def measure(timer: Timer, shape: tuple[int, int, int], dtype: str, margin: float) -> str:
    """A line of a sweep."""
    tactics, formats = contenders(problem_of(*shape, dtype), margin), FORMATS[dtype]
    times = timer.microseconds(timer.copies(*shape, formats), formats, tactics)
    by_label = {label(tactic): round(time, 2) for tactic, time in zip(tactics, times, strict=True)}
    return json.dumps({"shape": shape, "dtype": dtype, "microseconds": by_label})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="xz file to append one JSON line for each shape to")
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=FORMATS, default="fp8")
    parser.add_argument(
        "--margin", type=float, default=1.4, help="leave out tactics that the model finds this much slower"
    )
    args = parser.parse_args()

    timer = Timer()
    shapes = sorted(random_shapes(args.shapes, args.seed), key=math.prod)  # So that the clocks change slowly.
    with lzma.open(args.output, "at") as output:
        for shape in tqdm(shapes, disable=None):
            print(measure(timer, shape, args.dtype, args.margin), file=output)


if __name__ == "__main__":
    main()
