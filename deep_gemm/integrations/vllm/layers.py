"""Our dense kernel and expert methods, as vLLM's classes."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from deep_gemm.configs.arithmetic import align
from deep_gemm.integrations.clients import OFF_VARIABLE, VLLM, Declined, turned_off
from deep_gemm.integrations.experts import Experts
from deep_gemm.integrations.vllm import rules
from deep_gemm.ops.activations import SIZE_MULTIPLE


def install() -> None:
    dense_kernels, choose = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA], RoutedExperts._get_quant_method

    # vLLM's registries would have us replace its platform and four of its configurations. All of them lead here.
    @functools.wraps(choose)
    def choose_or_take(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return _method_for(layer, choose(layer, *args, **kwargs))

    RoutedExperts._get_quant_method = choose_or_take
    # These variables make the key of vLLM's compile cache. A graph from before we came pads for other kernels.
    envs.environment_variables[OFF_VARIABLE] = turned_off
    try:
        rules.check_dense(envs)
    except Declined as reason:
        VLLM.report_declined("the dense layers", reason)
    else:
        dense_kernels.insert(0, DenseKernel)


class DenseKernel(linear.DeepGemmFp8BlockLinearKernel):
    """vLLM's own caller of `fp8_gemm_nt`, ahead of the one that sends fewer than 32 rows to FlashInfer."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        VLLM.report_taken("block-FP8 dense layers")


def _method_for(layer: Any, stock: Any) -> Any:
    name = rules.class_name(stock)
    if name not in rules.METHODS:
        return stock
    config = get_current_vllm_config()
    try:
        experts = rules.experts(layer, stock, config, envs, user_activation_override("moe", config)[1])
    except Declined as reason:
        VLLM.report_declined("experts", reason)
        return stock
    except AttributeError as error:
        VLLM.report_failure(error)
        return stock
    VLLM.report_taken(experts.label)
    return {rules.FP8_METHOD: Fp8Method, rules.GPT_OSS_METHOD: GptOssMethod}.get(name, Mxfp4Method)(stock, experts)


class Method:
    """Computes with `fp8_moe`. The class of vLLM's that follows this one creates and loads the weights."""

    accepts_quantized_input = False
    is_monolithic = False

    def __init__(self, stock: Any, experts: Experts) -> None:
        vars(self).update(vars(stock))
        # Models read these to see whether they can reach into the kernel that vLLM chose.
        self.experts_cls, self.fp8_backend, self.mxfp4_backend = None, Fp8MoeBackend.OOT, Mxfp4MoeBackend.NONE
        self._experts = experts

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return hidden_size, align(intermediate_size_per_partition, SIZE_MULTIPLE)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name, tensor in self._experts.repacked(layer).items():
            replace_parameter(layer, name, tensor)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, for a method that has no `moe_kernel`."""
        on_input = layer.apply_router_weight_on_input
        return self._experts.run(
            layer, x, topk_ids, topk_weights, expert_map=layer.expert_map, weights_on_input=on_input
        )


class Fp8Method(Method, Fp8MoEMethod):
    pass


class Mxfp4Method(Method, Mxfp4MoEMethod):
    supports_pre_processed_weights = False


class GptOssMethod(Method, GptOssMxfp4MoEMethod):
    pass
