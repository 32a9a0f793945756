"""Turns checked tensors and a tactic into a plan. Every GEMM launches through here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm import jit
from deep_gemm.configs import dense
from deep_gemm.configs import gemm as configs
from deep_gemm.configs.launch import Arg, View
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.tactic import Tactic
from deep_gemm.ops.gemm import Gemm
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.plan import make_plan
from deep_gemm.runtime.positional import Plan

# What every GEMM's plan takes at launch, in order. The last two mean what a scheduler or an epilogue wants them to.
A, SCALE_A, B, SCALE_B, D, C, BIAS, ALPHA, M, SCALE_ROW_STRIDE, SCALE_BLOCK_STRIDE, LAYOUT, EXTRA = (
    Arg(str(i)) for i in range(13)
)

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


def view(x: Tensor, address: Arg) -> View:
    return View(address, str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride())


def describe(gemm: Gemm, blocks: Sequence[int], groups: Any = None, **extras: Any) -> configs.Gemm:
    """M and the strides of the scales of `a` come at launch."""
    a, scale_a, b, scale_b, d, c, bias = (x if x is None else view(x, Arg(str(i))) for i, x in enumerate(gemm))
    assert a and b and d
    a, d = (x._replace(shape=(*x.shape[:-2], M, x.shape[-1])) for x in (a, d))
    scale_a = scale_a and scale_a._replace(strides=(*scale_a.strides[:-2], SCALE_ROW_STRIDE, SCALE_BLOCK_STRIDE))
    formats = gemm.formats(blocks)
    output: Any = configs.LinearOutput(d, gemm.route(), c, bias, ALPHA, **extras) if d.itemsize > 1 else None
    operands = configs.Operand(formats.a, a, scale_a), configs.Operand(formats.b, b, scale_b)
    return configs.Gemm(*operands, output or configs.ActivatedOutput(d, **extras), groups)


def plan_gemm(gemm: Gemm, described: configs.Gemm, tactic: Tactic) -> Plan:
    return Plan(make_plan(tactic.launches(described), gemm.d.get_device(), settings.get_pdl()), True)


def plan_dense(gemm: Gemm, blocks: Sequence[int], **extras: Any) -> Plan:
    described = describe(gemm, blocks, **extras)
    return plan_gemm(gemm, described, dense.choose(Problem.of(described, gemm.d.shape[-2], gemm.limits())))
