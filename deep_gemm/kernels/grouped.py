"""The grouped kernels, and the choice among them. Group sizes are on the GPU, so it rests on averages."""

from __future__ import annotations

from deep_gemm.jit.layout import INT32, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.kernels import params
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.dense import Problem, wide_tactic
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.wide import WideConfig

M_GROUPED = (
    *(
        WideConfig(rows, columns, "packed", "m_grouped")
        for rows, columns in ((64, 64), (64, 128), (128, 128), (256, 128))
    ),
    WideConfig(64, 64, "general", "m_grouped"),
    WideConfig(128, 128, "general", "m_grouped"),
)
K_GROUPED = tuple(WideConfig(192, 128, epilogue, "k_grouped", True) for epilogue in ("packed", "general"))

SLAB_MAPS = KernelSpec(
    name="write_slab_maps",
    headers=("deep_gemm/gemm/slab_maps.cuh",),
    template="SlabMaps",
    config=(),
    params=Struct.of(
        a=TENSOR_MAP,
        b=TENSOR_MAP,
        a_data=POINTER,
        b_data=POINTER,
        maps=POINTER,
        layout=params.GROUP_LAYOUT,
        m=INT32,
        n=INT32,
    ),
    threads=32,
)


def m_grouped_tactic(
    config: WideConfig, sms: int, along_n: int, box_rows: int, stream_b: bool, room: int = params.SHARED_BYTES
) -> Tactic:
    stages = min((room - config.fixed_bytes) // config.stage_bytes, config.max_stages)
    shared_bytes = config.fixed_bytes + stages * config.stage_bytes
    grid = sms // along_n * along_n, 1
    return Tactic(config, grid, stages, shared_bytes, along_n=along_n, box_rows=box_rows, stream_b=stream_b)


def expected_rows(kind: params.LayoutKind, groups: int, rows: int, alignment: int, hint: int) -> int:
    """A guess at a group's live rows, from the rows of `a` (of one group, if masked) and the caller's hint."""
    if kind == params.LayoutKind.COUNTS or hint:
        return max(min(hint, rows), 1)
    return ceil_div(rows, groups)


def choose_m_grouped(problem: Problem, groups: int, columns: int) -> Tactic:
    """`problem.m` is the expected size of a group. Every choice gives the same bits."""
    if not problem.packed:
        config = M_GROUPED[-2 if columns == 64 else -1]
    elif columns == 64:
        config = M_GROUPED[0]
    else:
        config = M_GROUPED[1 if problem.m <= 40 else 2 if problem.m <= 100 else 3]
    along_n = 2 if config.rows > 128 and problem.sms > 1 and ceil_div(problem.n, config.columns) % 2 == 0 else 1
    return m_grouped_tactic(config, problem.sms, along_n, 32 if problem.m <= 24 else 64, problem.m <= 128)


def choose_k_grouped(problem: Problem, groups: int) -> Tactic:
    config = K_GROUPED[not problem.packed]
    paired = problem.sms > 1 and ceil_div(problem.n, config.columns) % 2 == 0
    tactic = wide_tactic(problem, config, (1, 1 + paired, 1), groups=groups)
    assert tactic is not None
    return tactic
