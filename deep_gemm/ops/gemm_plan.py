"""Turns checked tensors and a tactic into a plan. Every GEMM launches through here."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from deep_gemm import jit
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.dense import Problem
from deep_gemm.kernels.params import BLOCK, WARP_ROWS, Route
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.wide import WideConfig
from deep_gemm.ops import repack
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.plan import Arg, Plan, TensorMap, make_plan

Values = Mapping[str, int | float | Arg | TensorMap]

# What every GEMM's plan takes at launch, in order. Schedulers may add two more.
A, SCALE_A, B, SCALE_B, D, C, BIAS, ALPHA, M, SCALE_A_ROW_STRIDE, SCALE_A_BLOCK_STRIDE, LAYOUT, EXTRA = map(
    Arg, range(13)
)

_DTYPES: dict[torch.dtype, tuple[int, Literal["bfloat16", "float16", "float32"]]] = {
    torch.bfloat16: (0, "bfloat16"),
    torch.float16: (1, "float16"),
    torch.float32: (2, "float32"),
}
_MAX_PLANS = 8192

_seen_configs: set[object] = set()


class Gemm(NamedTuple):
    """`d = alpha * a @ b.mT + bias + c`. Any of the matrices may have a leading batch dimension."""

    a: Tensor
    scale_a: Tensor
    b: Tensor
    scale_b: Tensor
    d: Tensor
    c: Tensor | None = None
    bias: Tensor | None = None

    def for_kernels(self) -> Gemm:
        """The same product with inputs that the kernels can read: `self`, unless some had to be copied."""
        a, scale_a, b, scale_b, d, c, bias = self
        if a.shape[-1] == 0:  # A tensor map cannot be empty, and zeros add nothing.
            a, b = (x.new_zeros(*x.shape[:-1], 16) for x in (a, b))
            scale_a, scale_b = (x.new_zeros(*x.shape[:-1], 1) for x in (scale_a, scale_b))
        a, b = (x if fits_tma(x) else repack.k_major(x) for x in (a, b))
        if c is not None and (c.stride(-1) != 1 or (c.data_ptr() == d.data_ptr() and c.stride() != d.stride())):
            c = c.clone(memory_format=torch.contiguous_format)
        ready = Gemm(a, scale_a, b, scale_b, d, c, None if bias is None else bias.contiguous())
        return self if all(new is old for new, old in zip(ready, self, strict=True)) else ready

    def route(self) -> Route:
        """The fastest way for staged rows to reach `d`."""
        d, c = self.d, self.c
        if not fits_tma(d) or d.shape[-1] * d.element_size() % 16:
            return Route.BY_THREADS
        if c is None:
            return Route.TMA_STORE
        return Route.TMA_ADD if d.dtype == torch.float32 and c.data_ptr() == d.data_ptr() else Route.BY_THREADS

    def problem(self, m: int, column_scales: bool = False) -> Problem:
        index = self.d.get_device()
        sms = device.sm_budget(index)
        packed = self.d.element_size() == 2 and self.route() == Route.TMA_STORE
        n, k = self.b.shape[-2:]
        return Problem(m, n, k, sms, sms == device.sm_count(index), packed, column_scales, settings.batch_invariant())

    def signature(self) -> Hashable:
        """Equal for calls that pass the same checks and can share a plan."""
        in_place = self.c is not None and self.c.data_ptr() == self.d.data_ptr()
        return *map(signature, self), in_place, settings.num_sms

    def launch(self, plan: Plan, alpha: float, layout: int = 0, extra: int = 0) -> None:
        pointers = [0 if x is None else x.data_ptr() for x in self]
        stream = device.current_stream(self.d.get_device())
        plan.launch(stream, *pointers, alpha, self.d.shape[-2], *self.scale_a.stride()[-2:], layout, extra)


def signature(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)


def remember(plans: dict[Any, Any], key: Hashable, plan: object) -> None:
    """Caches a plan. Shapes may change without end, and plans are cheap to make again, so a full cache starts anew."""
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan


def is_unbuilt(tactic: Tactic) -> bool:
    """Whether this is the first use of a kernel that must be compiled: the time to start on its relatives too."""
    first_use = tactic.config not in _seen_configs
    _seen_configs.add(tactic.config)
    return first_use and jit.find(tactic.config.spec) is None


def fits_tma(x: Tensor) -> bool:
    """Whether a tensor map can describe `x` with its last dimension innermost."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in outer)
    return aligned and inner == 1 and outer[-1] >= x.shape[-1]


def plan_gemm(gemm: Gemm, tactic: Tactic, scheduler: Values | None = None) -> Plan:
    """The plan serves any M that the tactic's grid covers, and scales of `a` at any strides."""
    a, scale_a, b, scale_b, d, c, bias = gemm
    config, (n, k) = tactic.config, b.shape[-2:]
    values: dict[str, int | float | Arg | TensorMap] = {
        "operands.a": operand_map(a, A, M, tactic.box_rows),
        "operands.b": operand_map(b, B, n, config.columns // tactic.along_m),
        "operands.scale_a.data": SCALE_A,
        "operands.scale_a.row_stride": SCALE_A_ROW_STRIDE,
        "operands.scale_a.block_stride": SCALE_A_BLOCK_STRIDE,
        "operands.scale_a.batch_stride": _batch_stride(scale_a),
        "operands.scale_b.data": SCALE_B,
        "operands.scale_b.row_stride": scale_b.stride(-2),
        "operands.scale_b.block_stride": scale_b.stride(-1),
        "operands.scale_b.batch_stride": _batch_stride(scale_b),
        "operands.m": M,
        "operands.n": n,
        "operands.k_blocks": ceil_div(k, BLOCK),
        "operands.stages": tactic.stages,
        "operands.prefetch_blocks": tactic.prefetch_blocks,
        "operands.stream_b": tactic.stream_b,
        "operands.late": tactic.late,
        "output.columns": n,
        "output.alpha": ALPHA,
        **_matrix("output.d", d, D),
        **(_matrix("output.bias", bias[None], BIAS) if bias is not None else {}),
        **(_matrix("output.c", c, C) if c is not None else {}),
    }
    if isinstance(config, WideConfig):
        values |= {
            "team.along_m": tactic.along_m,
            "team.along_n": tactic.along_n,
            "team.along_k": tactic.along_k,
            "box_rows": tactic.box_rows,
            "band_tiles": ceil_div(tactic.band_rows, config.rows * tactic.along_m),
            **_staged_output(gemm, config),
        }
    else:
        values["parts"] = tactic.along_k
    values |= scheduler or {}

    if os.environ.get("DG_PRINT_CONFIGS") == "1" or os.environ.get("DG_JIT_DEBUG") == "1":
        print(f"deep_gemm: M={d.shape[-2]} N={n} K={k}: {tactic}")
    grid, shared_bytes = tactic.grid, tactic.shared_bytes
    return make_plan(config.spec, d.get_device(), values, grid=grid, shared_bytes=shared_bytes, cluster=tactic.cluster)


def layout_values(path: str, kind: int, groups: int, limit: int, alignment: int) -> Values:
    """A `GroupLayout` whose values come at launch."""
    fields: Values = {"values": LAYOUT, "kind": kind, "groups": groups, "limit": limit, "alignment": alignment}
    return {f"{path}.{name}": value for name, value in fields.items()}


def operand_map(x: Tensor, address: Arg, rows: int | Arg, box_rows: int) -> TensorMap:
    return TensorMap("uint8", address, *_geometry(x, rows), (BLOCK, box_rows, 1), swizzle=128, l2_promotion=256)


def _staged_output(gemm: Gemm, config: WideConfig) -> Values:
    d, route, box_bytes = gemm.d, gemm.route(), config.store_box_bytes
    if route == Route.BY_THREADS or config.epilogue != ("packed" if d.element_size() == 2 else "general"):
        return {"output.route": Route.BY_THREADS}
    box, swizzle = (box_bytes // d.element_size(), WARP_ROWS, 1), box_bytes if box_bytes in (64, 128) else 0
    return {"output.route": route, "output.map": TensorMap(_DTYPES[d.dtype][1], D, *_geometry(d, M), box, swizzle)}


def _geometry(x: Tensor, rows: int | Arg) -> tuple[tuple[int | Arg, ...], tuple[int | Arg, ...]]:
    """Sizes and strides in three dimensions: a lone matrix is a batch of one."""
    row_bytes = x.stride(-2) * x.element_size()
    if x.dim() == 3:
        return (x.shape[2], rows, x.shape[0]), (row_bytes, x.stride(0) * x.element_size())
    return (x.shape[1], rows, 1), (row_bytes, row_bytes)


def _matrix(path: str, x: Tensor, address: Arg) -> Values:
    return {
        f"{path}.data": address,
        f"{path}.row_bytes": x.stride(-2) * x.element_size(),
        f"{path}.batch_bytes": _batch_stride(x) * x.element_size(),
        f"{path}.dtype": _DTYPES[x.dtype][0],
    }


def _batch_stride(x: Tensor) -> int:
    return x.stride(0) if x.dim() == 3 else 0
