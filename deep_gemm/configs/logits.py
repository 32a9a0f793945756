"""The kernel for MQA logits, dense and paged: `logits/kernel.cuh`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.gemm import fixed
from deep_gemm.configs.launch import Arg, Launch, Size, TensorMap, Values, View, count_blocks, times, under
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
_SETUP_COST = 2  # See `Schedule::kSetupCost`.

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


@lru_cache
def most_dense_rows(heads: int, head_dim: int, keys: int) -> int:
    """Of one launch. Its schedule counts in 32 bits, and with a window each block of rows may span all the keys."""
    return (2**31 - 1) // (ceil_div(keys, TILE_KEYS) + _SETUP_COST) * dense_config(heads, head_dim).block_rows


def paged_config(heads: int, head_dim: int, next_n: int) -> LogitsConfig:
    """Memory sets the pace, so a block holds a whole request, whose pages are then read once."""
    if next_n > _MAX_ROWS:
        return LogitsConfig(True, heads, head_dim, rows=_MAX_ROWS, team_size=2, teams=1)
    # Below 64 columns a narrower MMA would save nothing, and be one more kernel.
    rows = max(1 << (next_n - 1).bit_length(), 64 // heads)
    return LogitsConfig(True, heads, head_dim, rows=rows, team_size=1, teams=2)


class Queries(NamedTuple):
    """The part of a launch that does not depend on where the keys are. Any size that is not compiled in may vary."""

    q: View  # Contiguous [rows, heads, head_dim].
    weights: View  # [rows, heads].
    logits: View  # [rows, columns].
    clean: bool  # Whether invalid entries become -inf.


def dense_launch(queries: Queries, keys: View, scales: Arg, starts: Arg, ends: Arg, window: Size, sms: int) -> Launch:
    """`keys` is contiguous [count, head_dim]."""
    config, count = dense_config(*map(fixed, queries.q.shape[1:])), keys.shape[0]
    scale_bytes = times(count_blocks(count, 4), 16)
    source: Values = {
        "keys": _vectors(keys.address, (config.head_dim, count, 1), times(count, config.head_dim), TILE_KEYS),
        "scales": TensorMap("float32", scales, (count, 1, 1), (scale_bytes, scale_bytes), (TILE_KEYS, 1, 1)),
        **under("source", {"starts": starts, "ends": ends, "count": count, "window": window}),
    }
    return _launch(config, queries, config.block_rows, source, sms)


def paged_launch(
    queries: Queries, next_n: int, keys: View, scales: Arg, lengths: View, table: View, max_length: Size, sms: int
) -> Launch:
    """`keys` is [pages, page_keys, head_dim], and `scales` the address of the first page's."""
    config = paged_config(fixed(queries.q.shape[1]), fixed(queries.q.shape[2]), next_n)
    pages, page_keys, page_bytes = keys.shape[0], fixed(keys.shape[1]), keys.strides[0]
    source: Values = {
        "keys": _vectors(keys.address, (config.head_dim, page_keys, pages), page_bytes, page_keys),
        "scales": TensorMap("float32", scales, (page_keys, 1, pages), (4 * page_keys, page_bytes), (page_keys, 1, 1)),
        "source.lengths": lengths.address,
        "source.table": table.address,
        "source.table_pitch": table.strides[0],
        "source.table_width": table.shape[1],
        "source.pages": pages,
        "source.page_keys": page_keys,
        "source.max_length": max_length,
        "source.length_per_row": len(lengths.shape) == 2,
    }
    return _launch(config, queries, next_n, source, sms)


def _launch(config: LogitsConfig, queries: Queries, block_rows: int, source: Values, sms: int) -> Launch:
    q, weights, logits, clean = queries
    heads, head_dim, rows, pitch = config.heads, config.head_dim, q.shape[0], times(weights.strides[0], 4)
    query_sizes, query_bytes = (head_dim, times(rows, heads), 1), times(rows, heads * head_dim)
    values: Values = {
        **source,
        "queries": _vectors(q.address, query_sizes, query_bytes, config.rows * heads),
        "weights": TensorMap(
            "float32", weights.address, (heads, rows, 1), (pitch, pitch), (heads, config.block_rows, 1)
        ),
        "output.address": logits.address,
        "output.pitch": times(logits.strides[0], logits.itemsize),
        "output.rows": rows,
        "output.columns": logits.shape[1],
        "output.element_bytes": logits.itemsize,
        "blocks": count_blocks(rows, block_rows),
        "block_rows": block_rows,
        "cleaners": CLEANERS if clean else 0,
    }
    return Launch(config.spec, values, (sms,))


def _vectors(address: Arg, sizes: tuple[int, Size, Size], page_bytes: Size, box_rows: int) -> TensorMap:
    """Pages of FP8 vectors, each as wide as the swizzle under which the MMA reads them."""
    width = sizes[0]
    return TensorMap("uint8", address, sizes, (width, page_bytes), (width, box_rows, 1), width, l2_promotion=256)


def all_specs() -> list[KernelSpec]:
    shapes = list(product(HEADS, HEAD_DIMS))
    configs = [dense_config(*shape) for shape in shapes]
    configs += [paged_config(*shape, next_n) for shape in shapes for next_n in range(1, MAX_NEXT_N + 1)]
    return [config.spec for config in dict.fromkeys(configs)]
