"""The kernel for MQA logits, dense and paged: `logits/kernel.cuh`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from deep_gemm.configs.arithmetic import align
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec

HEADS = (16, 32, 64)
HEAD_DIMS = (32, 64, 128)
PAGE_KEYS = (32, 64)
MAX_NEXT_N = 8
TILE_KEYS = 64
CLEANERS = 3  # The warps of a CTA that are free to write -inf.

_MAX_ROWS = 4  # Of a warpgroup: one for each lane of a quad.
_STAGES = 8  # Tiles of keys. More in flight only let some SMs run ahead of the others.
_QUERY_STAGES = 2

_DENSE = Struct.of(starts=POINTER, ends=POINTER, count=INT32, window=INT32)
_PAGED = Struct.of(
    lengths=POINTER,
    table=POINTER,
    table_pitch=INT64,
    table_width=INT32,
    pages=INT32,
    page_keys=INT32,
    max_length=INT32,
    length_per_row=INT32,
)
_OUTPUT = Struct.of(address=POINTER, pitch=INT64, rows=INT32, columns=INT32, element_bytes=INT32)


@dataclass(frozen=True)
class LogitsConfig:
    """What is compiled in. Sizes, the page size, the output's type and cleaning come at launch."""

    paged: bool
    heads: int
    head_dim: int
    rows: int  # Queries of one warpgroup: 1, 2 or 4.
    team_size: int  # Warpgroups that multiply the same keys by different queries.
    teams: int  # They take tiles of keys in turn.

    @property
    def block_rows(self) -> int:
        return self.rows * self.team_size

    @property
    def _warps(self) -> int:
        return 4 * (self.team_size * self.teams + 1)

    @property
    def _shared_bytes(self) -> int:
        vector, barriers, job = self.head_dim + 4, 16, 12 * (1 + self.block_rows)
        queries = self.block_rows * self.heads * vector + barriers + job
        return align(_STAGES * (TILE_KEYS * vector + barriers) + _QUERY_STAGES * queries + 4 * self._warps, 1024)

    @cached_property
    def spec(self) -> KernelSpec:
        # Programs that profile DeepGEMM look for both `mqa_logits` and `clean_logits`, and this kernel is both.
        name = f"fp8_{'paged_' * self.paged}mqa_logits_clean_logits_{self.block_rows}x{self.heads}x{self.head_dim}"
        return KernelSpec(
            name=name,
            headers=("deep_gemm/logits/kernel.cuh",),
            template="logits::MqaLogits",
            config=(
                ("Keys", "logits::PagedKeys" if self.paged else "logits::DenseKeys"),
                ("kHeads", self.heads),
                ("kHeadDim", self.head_dim),
                ("kRows", self.rows),
                ("kTeamSize", self.team_size),
                ("kTeams", self.teams),
                ("kStages", _STAGES),
            ),
            params=Struct.of(
                **dict.fromkeys(("queries", "weights", "keys", "scales"), TENSOR_MAP),
                source=_PAGED if self.paged else _DENSE,
                output=_OUTPUT,
                blocks=INT32,
                block_rows=INT32,
                cleaners=INT32,
            ),
            threads=32 * self._warps,
            shared_bytes=self._shared_bytes,
        )


def dense_config(heads: int, head_dim: int) -> LogitsConfig:
    """The tensor cores set the pace, so every warpgroup uses each tile of keys that is fetched."""
    return LogitsConfig(False, heads, head_dim, rows=min(128 // heads, _MAX_ROWS), team_size=3, teams=1)


def paged_config(heads: int, head_dim: int, next_n: int) -> LogitsConfig:
    """Memory sets the pace, so a block holds a whole request, whose pages are then read once."""
    if next_n > _MAX_ROWS:
        return LogitsConfig(True, heads, head_dim, rows=_MAX_ROWS, team_size=2, teams=1)
    # Below 64 columns a narrower MMA would save nothing, and be one more kernel.
    rows = max(1 << (next_n - 1).bit_length(), 64 // heads)
    return LogitsConfig(True, heads, head_dim, rows=rows, team_size=1, teams=2)


def all_specs() -> list[KernelSpec]:
    shapes = list(product(HEADS, HEAD_DIMS))
    configs = [dense_config(*shape) for shape in shapes]
    configs += [paged_config(*shape, next_n) for shape in shapes for next_n in range(1, MAX_NEXT_N + 1)]
    return [config.spec for config in dict.fromkeys(configs)]
