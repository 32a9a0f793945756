"""The ways to run an expert layer, and the choice among them."""

from __future__ import annotations

from deep_gemm.configs.experts import few_tokens, sorted_pairs
from deep_gemm.configs.experts.layer import Layer
from deep_gemm.configs.launch import Limits, Step
from deep_gemm.jit import environment
from deep_gemm.jit.spec import KernelSpec


def steps(layer: Layer, limits: Limits) -> list[Step]:
    is_few = few_tokens.suits(layer, limits)
    tactics = (few_tokens if is_few else sorted_pairs).choose(layer, limits)
    for name, tactic in zip(("gate_up", "down"), tactics, strict=True):
        environment.report("DG_PRINT_CONFIGS", f"{name} for up to {layer.max_tokens} tokens: {tactic}")
    return few_tokens.steps(layer, *tactics) if is_few else sorted_pairs.steps(layer, limits, *tactics)


def all_specs() -> list[KernelSpec]:
    return [*(config.spec for config in few_tokens.CONFIGS), sorted_pairs.DISPATCH, *sorted_pairs.COMBINE.values()]
