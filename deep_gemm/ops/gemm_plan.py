"""Turns checked tensors and a tactic into a plan. Every GEMM launches through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm import jit
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import SLAB_ROWS, WARP_ROWS, Route
from deep_gemm.configs.tactic import Tactic
from deep_gemm.configs.wide import WideConfig
from deep_gemm.ops.gemm import Gemm
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, TensorMap, make_plan

Values = Mapping[str, int | float | Arg | TensorMap]

# What every GEMM's plan takes at launch, in order. The last two mean what a scheduler or an epilogue wants them to.
A, SCALE_A, B, SCALE_B, D, C, BIAS, ALPHA, M, SCALE_ROW_STRIDE, SCALE_BLOCK_STRIDE, LAYOUT, EXTRA = map(Arg, range(13))

_DTYPES: dict[torch.dtype, tuple[int, Literal["uint8", "bfloat16", "float16", "float32"]]] = {
    torch.bfloat16: (0, "bfloat16"),
    torch.float16: (1, "float16"),
    torch.float32: (2, "float32"),
    torch.float8_e4m3fn: (0, "uint8"),  # An epilogue that writes FP8 knows so.
}
_MAX_PLANS = 8192

_plans = settings.plan_cache()
_seen_configs: set[object] = set()


def run(
    op: str,
    gemm: Gemm,
    options: Hashable,
    *,
    check: Callable[[], None],
    reference: Callable[[], None],
    plan: Callable[[Gemm], Plan],
    alpha: float = 1.0,
    layout: Tensor | None = None,
    extra: Tensor | None = None,
    transposable: str = "ab",
) -> None:
    """Checks and plans a call the first time that its signature and `options` are seen, and launches it."""
    key = op, gemm.signature(), options
    found = _plans.get(key)
    if found is None:
        check()
        on_gpu = device.runs_kernels(op, gemm.d.device)
        if gemm.d.numel() == 0:
            return
        if not on_gpu:
            return reference()
        given, gemm = gemm, gemm.for_kernels(transposable)
        copies_key = op, gemm.signature(), options, "checked before copying"
        found = _plans.get(copies_key) or plan(gemm)
        remember(_plans, key if gemm is given else copies_key, found)
    launch(found, gemm, alpha, layout, extra)


def launch(plan: Plan, gemm: Gemm, alpha: float, layout: Tensor | None = None, extra: Tensor | None = None) -> None:
    *operands, at_layout, at_extra = [0 if x is None else x.data_ptr() for x in (*gemm, layout, extra)]
    d, strides = gemm.d, (0, 0) if gemm.scale_a is None else gemm.scale_a.stride()[-2:]
    plan.launch(device.current_stream(d.get_device()), *operands, alpha, d.shape[-2], *strides, at_layout, at_extra)
    increment_version(d)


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


def plan_gemm(gemm: Gemm, tactic: Tactic, more: Values | None = None) -> Plan:
    """The plan serves any M that the tactic's grid covers, and scales of `a` at any strides."""
    _, scale_a, b, scale_b, d, c, bias = gemm
    config, (n, k) = tactic.config, b.shape[-2:]
    values: dict[str, int | float | Arg | TensorMap] = {
        **operand_maps("operands.", gemm, tactic),
        **scale_values("operands.scale_a", scale_a, SCALE_A),
        **scale_values("operands.scale_b", scale_b, SCALE_B),
        "operands.scale_a.row_stride": SCALE_ROW_STRIDE,
        "operands.scale_a.block_stride": SCALE_BLOCK_STRIDE,
        "operands.m": M,
        "operands.n": n,
        "operands.k_blocks": ceil_div(k, config.format.block_k),
        "operands.stages": tactic.stages,
        "operands.head_start.b": B,
        "operands.head_start.row_stride": b.stride(-2) * b.element_size(),
        "operands.head_start.batch_stride": _batch_stride(b) * b.element_size(),
        "operands.head_start.row_bytes": k * b.element_size(),
        "operands.head_start.bytes": tactic.head_start_blocks * config.format.row_bytes,
        "operands.stream_b": tactic.stream_b,
        "output.columns": n,
        "output.alpha": ALPHA,
        "output.route": gemm.route(),
        **_matrix("output.d", d, D),
        **_matrix("output.c", c, C),
        **_matrix("output.bias", None if bias is None else bias[None], BIAS),
        **(_wide_values(gemm, tactic, config) if isinstance(config, WideConfig) else {"parts": tactic.along_k}),
        **(more or {}),
    }
    if os.environ.get("DG_PRINT_CONFIGS") == "1" or os.environ.get("DG_JIT_DEBUG") == "1":
        print(f"deep_gemm: M={d.shape[-2]} N={n} K={k}: {tactic}")
    grid, shared_bytes = tactic.grid, tactic.shared_bytes
    return make_plan(config.spec, d.get_device(), values, grid=grid, shared_bytes=shared_bytes, cluster=tactic.cluster)


def operand_maps(prefix: str, gemm: Gemm, tactic: Tactic) -> Values:
    """The maps count bytes along their first dimension, whatever the dtype."""
    operands = tactic.config.format

    def tensor_map(x: Tensor, address: Arg, rows: Arg | int, box_rows: int, transposed: bool, fetch: int) -> TensorMap:
        row_bytes, k = operands.row_bytes, x.shape[-1]
        sizes: tuple[Arg | int, Arg | int] = k * x.element_size(), rows
        if transposed:
            x, sizes, box_rows = x.mT, (rows._replace(times=2) if isinstance(rows, Arg) else 2 * rows, k), SLAB_ROWS
        return TensorMap("uint8", address, *_geometry(x, *sizes), (row_bytes, box_rows, 1), row_bytes, fetch)

    return {
        f"{prefix}a": tensor_map(gemm.a, A, M, tactic.box_rows, operands.transposed_a, 256),
        f"{prefix}b": tensor_map(
            gemm.b, B, gemm.b.shape[-2], tactic.box_columns, operands.transposed_b, operands.fetch_bytes_of_b
        ),
    }


def layout_values(path: str, kind: int, groups: int, limit: int, alignment: int) -> Values:
    """A `GroupLayout` whose values come at launch."""
    fields: Values = {"values": LAYOUT, "kind": kind, "groups": groups, "limit": limit, "alignment": alignment}
    return {f"{path}.{name}": value for name, value in fields.items()}


def scale_values(path: str, x: Tensor | None, address: Arg) -> Values:
    if x is None:
        return {}
    return {
        f"{path}.data": address,
        f"{path}.row_stride": x.stride(-2),
        f"{path}.block_stride": x.stride(-1),
        f"{path}.batch_stride": _batch_stride(x),
    }


def _wide_values(gemm: Gemm, tactic: Tactic, config: WideConfig) -> Values:
    values: dict[str, int | float | Arg | TensorMap] = {
        "team.along_m": tactic.along_m,
        "team.along_n": tactic.along_n,
        "team.along_k": tactic.along_k,
        "box_rows": tactic.box_rows,
        "box_columns": tactic.box_columns,
        "tail_box_rows": tactic.tail_box_rows,
        "band_tiles": ceil_div(tactic.band_rows, config.rows * tactic.along_m),
    }
    d, route, box_bytes = gemm.d, gemm.route(), config.store_box_bytes
    if tactic.tail_box_rows:
        values["tail"] = operand_maps("", gemm, tactic._replace(box_rows=tactic.tail_box_rows))["a"]
    if config.scheduler == "dense":
        values["scheduler.batches"] = d.shape[:-2].numel()
    if route != Route.BY_THREADS and (config.epilogue, d.element_size()) in (("packed", 2), ("general", 4)):
        box, swizzle = (box_bytes // d.element_size(), WARP_ROWS, 1), box_bytes if box_bytes in (64, 128) else 0
        values["output.map"] = TensorMap(_DTYPES[d.dtype][1], D, *_geometry(d, d.shape[-1], M), box, swizzle)
        values["output.has_map"] = True
    return values


def _geometry(x: Tensor, inner: int | Arg, rows: int | Arg) -> tuple[tuple[int | Arg, ...], tuple[int, ...]]:
    """Sizes and strides in three dimensions: a lone matrix is a batch of one."""
    row_bytes = x.stride(-2) * x.element_size()
    return (inner, rows, x.shape[:-2].numel()), (row_bytes, _batch_stride(x) * x.element_size() or row_bytes)


def _matrix(path: str, x: Tensor | None, address: Arg) -> Values:
    if x is None:
        return {}
    return {
        f"{path}.data": address,
        f"{path}.row_bytes": x.stride(-2) * x.element_size(),
        f"{path}.batch_bytes": _batch_stride(x) * x.element_size(),
        f"{path}.dtype": _DTYPES[x.dtype][0],
    }


def _batch_stride(x: Tensor) -> int:
    return x.stride(0) if x.dim() == 3 else 0
