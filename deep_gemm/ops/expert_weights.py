"""The formats of an expert layer's weights: how each is checked, and how the kernels and the reference read it."""

from __future__ import annotations

from deep_gemm.configs.formats import FP8
from deep_gemm.configs.gemm import Operand
from deep_gemm.configs.launch import Step
from deep_gemm.configs.params import BLOCK
from deep_gemm.ops.call import Call
from deep_gemm.ops.gemm import operands, planning
from deep_gemm.reference.moe import Weight


def check(call: Call, name: str, gated: bool = False) -> tuple[int, int, int]:
    """Checks a weight on its own, and returns its experts, N and K."""
    operands.check_operand(call, name, 3)
    experts, n, k = operands.shape_of(call, name)
    if not _has_row_scales(call, name):
        operands.check_scales(call, name, BLOCK, BLOCK, gated, also=(experts, n, 1))
    return experts, n, k


def for_kernels(call: Call, name: str) -> tuple[Operand, list[Step]]:
    """With the steps that must come before a GEMM reads it."""
    operand, copy = planning.operand(call, name, FP8.b)
    if operand.scales is not None and _has_row_scales(call, name):
        operand = operand._replace(scales=None, row_scales=operand.scales)
    return operand, copy


def for_reference(call: Call, name: str) -> Weight:
    return Weight(*operands.for_reference(call, name), 1 if _has_row_scales(call, name) else BLOCK)


def _has_row_scales(call: Call, name: str) -> bool:
    return bool(call[f"scale_{name}"].shape == (*operands.shape_of(call, name)[:2], 1))
