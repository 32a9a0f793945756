"""The ways to run an expert layer, and the choice among them."""

from __future__ import annotations

from deep_gemm.configs.experts import few_tokens, sorted_pairs
from deep_gemm.configs.experts.layer import Layer
from deep_gemm.configs.launch import Limits, Step
from deep_gemm.configs.tactic import Tactic
from deep_gemm.jit.spec import KernelSpec


def plan(layer: Layer, limits: Limits) -> tuple[tuple[Tactic, Tactic], list[Step]]:
    """The tactics of the two GEMMs, and all the layer's steps."""
    if few_tokens.suits(layer, limits):
        tactics = few_tokens.choose(layer, limits)
        return tactics, few_tokens.steps(layer, *tactics)
    tactics = sorted_pairs.choose(layer, limits)
    return tactics, sorted_pairs.steps(layer, limits, *tactics)


def all_specs() -> list[KernelSpec]:
    return [*(config.spec for config in few_tokens.CONFIGS), sorted_pairs.DISPATCH, *sorted_pairs.COMBINE.values()]
