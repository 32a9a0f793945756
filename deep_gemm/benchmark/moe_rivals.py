"""The expert layers of vLLM 0.36 and Humming 0.1, with the launches that vLLM makes for each."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm.benchmark.problem import BLOCK
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.ops.quantize import Quantized
from deep_gemm.reference.quantize import FP8_MAX

Forward = Callable[[Tensor], Tensor]  # From the router's ids to the layer's result.

_HUMMING_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}
_heuristics: dict[tuple[str, str], Any] = {}  # Humming takes seconds to work one out.


class Inputs(NamedTuple):
    x: Tensor
    gate_up: Quantized
    down: Quantized
    weights: Tensor
    total_experts: int
    expert_map: Tensor | None  # None if all experts are here.


def installed(inputs: Inputs) -> dict[str, Callable[[], Forward]]:
    """What sets up each rival. Humming multiplies only, and leaves the routing to vLLM."""
    if not inputs.x.is_cuda or not find_spec("vllm"):
        return {}
    rivals = {"vLLM": partial(_triton, inputs, tuned=False), "vLLM tuned": partial(_triton, inputs, tuned=True)}
    if find_spec("humming"):
        gemms = cache(lambda: (_HummingGemm(inputs.gate_up), _HummingGemm(inputs.down)))
        rivals["Humming"] = partial(_humming, inputs, gemms, "indexed")
        if inputs.expert_map is not None:
            rivals["Humming grouped"] = partial(_humming, inputs, gemms, "grouped_contiguous")
    return {**rivals}


def _vllm(module: str) -> Any:
    return import_module(f"vllm.model_executor.layers.fused_moe.{module}")


def _triton(inputs: Inputs, tuned: bool) -> Forward:
    """`tuned` takes the settings that vLLM ships for this GPU and shape, if it has any."""
    vllm, ops, blocks = _vllm("fused_moe"), torch.ops, [BLOCK, BLOCK]
    x, gate_up, down, weights, total, table = inputs
    (tokens, top_k), (experts, hidden, inner) = weights.shape, down[0].shape
    if tuned:
        config = vllm.try_get_optimal_moe_config(gate_up[0].shape, down[0].shape, top_k, "fp8_w8a8", tokens, blocks)
    else:
        config = vllm.get_default_config(tokens, experts, inner, hidden, top_k, "fp8_w8a8", blocks)
    wide, rows = x.new_zeros(tokens, top_k, 2 * inner), x.new_zeros(tokens, top_k, hidden)
    others = dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False)
    options = {"compute_type": vllm.tl.bfloat16, "use_fp8_w8a8": True, "block_shape": blocks, **others}
    gemm = partial(vllm.invoke_fused_moe_triton_kernel, config=config, **options)

    def fp8(m: int, k: int) -> Quantized:
        return x.new_empty(m, k, dtype=torch.float8_e4m3fn), x.new_empty(m, k // BLOCK, dtype=torch.float32)

    def forward(ids: Tensor) -> Tensor:
        a, h, y = fp8(tokens, hidden), fp8(tokens * top_k, inner), torch.empty_like(x)
        ops._C.per_token_group_fp8_quant(x, *a, BLOCK, 1e-10, -FP8_MAX, FP8_MAX, False, False, False)
        order = vllm._prepare_expert_assignment(
            ids, config, tokens, top_k, total, table, block_shape=blocks, ignore_invalid_experts=table is not None
        )
        gemm(a[0], gate_up[0], wide, a[1], gate_up[1], None, *order, False, top_k)
        ops._C.silu_and_mul_per_block_quant(h[0], wide.flatten(0, 1), h[1], BLOCK, None, False)
        gemm(h[0], down[0], rows, h[1], down[1], weights, *order, True, 1)
        ops._moe_C.moe_sum(rows, y, None if table is None else ids, table)
        return y

    return forward


class _HummingGemm:
    """A copy of one weight in Humming's layout."""

    def __init__(self, weight: Quantized) -> None:
        experts, n, k = weight[0].shape
        of_inputs = {"dtype": "float8e4m3", "group_size": BLOCK}
        of_weights = {**of_inputs, "group_size_n": BLOCK, "scale_dtype": "float32"}
        options = {"weight_config": of_weights, "input_config": of_inputs, "torch_dtype": torch.bfloat16}
        with weight[0].device:
            layer = import_module("humming.layer").HummingLayer(shape_n=n, shape_k=k, num_experts=experts, **options)
        for name, tensor in zip(("weight", "weight_scale"), weight, strict=True):
            setattr(layer, name, torch.nn.Parameter(tensor.clone().view(getattr(layer, name).dtype), False))
        layer.transform()
        names = [
            name for name in ("weight", "weight_scale", "weight_scale_2") if getattr(layer, name, None) is not None
        ]
        self._tensors = {"locks": layer.locks, **{name: getattr(layer, name).data for name in names}}
        self._config, self._api = layer.humming_config, import_module("humming.forward")

    def plan(self, kind: str, rows: int) -> tuple[Callable[..., object], int]:
        """The GEMM with the one kernel that Humming picks for so many rows, and the height of its tiles."""
        if (key := (self._config.to_str(), kind)) not in _heuristics:
            _heuristics[key] = import_module("humming.tune").get_heuristics_config(self._config, gemm_type=kind)
        tuning = next(config for low, high, config in _heuristics[key] if low < rows <= high)
        options = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
        gemm = partial(self._api.humming_forward, self._config, valid_shape_m=rows, **self._tensors, **options)
        return lambda a, out, **more: gemm(a[0], input_scale=a[1], outputs=out, **more), tuning["block_shape"][0]

    def cast(self, x: Tensor, **options: Any) -> Quantized:
        data, group_scales, token_scales = self._api.may_process_input(self._config, x, **options)
        return data, token_scales if group_scales is None else group_scales


def _humming(inputs: Inputs, gemms: Callable[[], tuple[_HummingGemm, _HummingGemm]], kind: str) -> Forward:
    align, permute = _vllm("moe_align_block_size").moe_align_block_size, _vllm("moe_permute_unpermute")
    combine = _vllm("moe_fused_mul_sum").moe_fused_mul_sum
    x, _, down, weights, total, table = inputs
    (tokens, top_k), (experts, hidden, inner), pairs = weights.shape, down[0].shape, weights.numel()
    first, second = gemms()
    (gemm_1, height_1), (gemm_2, height_2) = (gemm.plan(kind, ceil_div(pairs * experts, total)) for gemm in gemms())
    wide, rows = x.new_zeros(pairs, 2 * inner), x.new_zeros(pairs, hidden)
    scatters = table is not None and pairs > 2 * torch.cuda.get_device_properties(x.device).multi_processor_count
    names = "sorted_ids", "expert_ids", "num_tokens_padded"

    def indexed(ids: Tensor) -> Tensor:
        order = align(ids, height_1, total, table, False, True, return_scatter_idx=scatters)
        again = order if height_1 == height_2 else align(ids, height_2, total, table, False, True)
        gemm_1(first.cast(x), wide, top_k=top_k, **dict(zip(names, order, strict=False)))
        h = second.cast(wide, **_HUMMING_SWIGLU, **({"layout": "scatter", "scatter_idx": order[3]} if scatters else {}))
        gemm_2(h, rows, top_k=1, **dict(zip(names, again, strict=False)))
        y: Tensor = combine(rows.view(tokens, top_k, hidden), weights, None, ids, table)
        return y

    def grouped(ids: Tensor) -> Tensor:
        ends, places = permute.moe_prepare_scatter(ids, table, scratch)
        a, y = first.cast(x, layout="scatter", scatter_idx=places, num_valid_tokens=ends[-1:]), torch.empty_like(x)
        gemm_1(a, wide, expert_layout=ends)
        gemm_2(second.cast(wide, **_HUMMING_SWIGLU, num_valid_tokens=ends[-1:]), rows, expert_layout=ends)
        permute.moe_unpermute(y, rows.view(tokens, top_k, hidden), weights, places.flatten(), ends)
        return y

    if kind == "indexed":
        return indexed
    scratch = permute.MoEPermuteScratch(total, experts, x.device)
    scratch.reserve(pairs)
    return grouped
