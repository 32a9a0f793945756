"""Hooks around SGLang's two methods for experts. Each calls the original for a layer that we decline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from sglang.srt.utils import is_cuda

from deep_gemm.configs.arithmetic import align
from deep_gemm.integrations.clients import SGLANG, Declined
from deep_gemm.integrations.sglang import rules
from deep_gemm.ops.activations import SIZE_MULTIPLE

_FP8 = f"sglang.srt.layers.quantization.fp8.{rules.FP8_METHOD}"
_MXFP4 = f"sglang.srt.layers.quantization.mxfp4.{rules.MXFP4_METHOD}"


def install() -> None:
    for method in _FP8, _MXFP4:
        HookRegistry.register(f"{method}.process_weights_after_loading", _after_loading, HookType.AROUND)
        HookRegistry.register(f"{method}.apply", _apply, HookType.AROUND)
    HookRegistry.register(f"{_MXFP4}.create_weights", _create_weights, HookType.AROUND)


def _check_server() -> None:
    rules.check_server(
        get_moe_runner_backend().value,
        get_moe_a2a_backend().value,
        context_parallel=get_parallel().enable_prefill_cp,
        lora=get_lora().enable_lora,
        deterministic=get_exec().deterministic.enable_deterministic_inference,
        hopper=is_cuda() and torch.cuda.get_device_capability() == (9, 0),
    )


def _create_weights(original: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    """gpt-oss's loader gives each GPU whole groups of 32, for which only SGLang's other back ends make room."""
    size = "intermediate_size_per_partition"
    if method.use_deep_gemm and size in kwargs:
        kwargs[size] = align(kwargs[size], SIZE_MULTIPLE)
    original(method, *args, **kwargs)


def _after_loading(original: Callable[..., None], method: Any, layer: Any) -> None:
    """Decides no sooner than this, because some models set a layer's activation after they have made it."""
    experts = None
    try:
        _check_server()
        experts = rules.experts(layer, method)
        SGLANG.report_taken(experts.label)
    except Declined as reason:
        SGLANG.report_declined("experts", reason)
    except AttributeError as error:
        SGLANG.report_failure(error)
    method.deep_gemm_experts = experts

    if experts is None or not experts.mxfp4:
        original(method, layer)
        return
    for name, tensor in experts.repacked(layer).items():
        getattr(layer, name).data = tensor
    # SGLang refuses an update, with this message, before it writes anything.
    layer._derived_weight_cache_error = "deep_gemm has repacked the MXFP4 experts, so they cannot be updated in place"


def _apply(original: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    experts = getattr(method, "deep_gemm_experts", None)
    if experts is None:
        return original(method, layer, dispatch_output)

    x, routing, config = dispatch_output.hidden_states, dispatch_output.topk_output, layer.moe_runner_config
    weights = routing.topk_weights
    if config.routed_scaling_factor not in (None, 1):
        weights = weights.float() * config.routed_scaling_factor
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)  # Where the all-reduce that follows is fastest.
    options = {"total_experts": config.num_experts, "weights_on_input": config.apply_router_weight_on_input}
    return StandardCombineInput(experts.run(layer, x, routing.topk_ids, weights, out=out, **options))
