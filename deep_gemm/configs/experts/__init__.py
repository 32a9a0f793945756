"""The ways to run an expert layer, and the choice among them."""

from __future__ import annotations

from deep_gemm.configs.experts import few_tokens, sorted_pairs
from deep_gemm.configs.experts.layer import Layer
from deep_gemm.configs.launch import Limits, Step
from deep_gemm.jit.spec import KernelSpec


def steps(layer: Layer, limits: Limits) -> list[Step]:
    if few_tokens.suits(layer, limits):
        return few_tokens.steps(layer, *few_tokens.choose(layer, limits))
    return sorted_pairs.steps(layer, limits, *sorted_pairs.choose(layer, limits))


def all_specs() -> list[KernelSpec]:
    return [*(config.spec for config in few_tokens.CONFIGS), sorted_pairs.DISPATCH, *sorted_pairs.COMBINE.values()]
