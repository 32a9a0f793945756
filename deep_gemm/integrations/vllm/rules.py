"""Which of vLLM's layers we take over. This reads vLLM's objects but imports nothing of it."""

from __future__ import annotations

import os
from typing import Any

from deep_gemm.activation import Activation, GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.configs.arithmetic import align
from deep_gemm.integrations.clients import Declined, require
from deep_gemm.integrations.experts import Experts
from deep_gemm.ops.activations import SIZE_MULTIPLE

FP8_METHOD, GPT_OSS_METHOD = "Fp8MoEMethod", "GptOssMxfp4MoEMethod"
METHODS = (FP8_METHOD, GPT_OSS_METHOD, "Mxfp4MoEMethod", "MarlinMxfp4MoEMethod")

_PLAIN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts")  # Other subclasses compute in ways of their own.
_HOOKING_MODELS = ("ergo",)  # They act on each expert's result before the sum, which no setting shows.


def class_name(value: object) -> str | None:
    """None for a class that is not vLLM's own, whatever its name."""
    return type(value).__name__ if type(value).__module__.startswith("vllm.") else None


def check_dense(envs: Any) -> None:
    """Raises `Declined` if the user chose another kernel. vLLM itself applies `--linear-backend`."""
    flashinfer = "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"
    require(not (flashinfer in os.environ and getattr(envs, flashinfer)), f"{flashinfer} is set")
    require("DeepGemmFp8BlockLinearKernel" not in envs.VLLM_DISABLED_KERNELS, "VLLM_DISABLED_KERNELS names DeepGEMM")


def experts(layer: Any, method: Any, config: Any, envs: Any, chose_input_format: bool) -> Experts:
    """How to run `layer`, for which vLLM chose `method`, one of `METHODS`. Raises `Declined`."""
    moe, mxfp4 = layer.moe_config, class_name(method) != FP8_METHOD
    _check_choices(moe, config, envs)
    _check_parallelism(moe.moe_parallel_config, config)
    require(not moe.is_lora_enabled, "LoRA is enabled")
    plain = class_name(layer) in _PLAIN_LAYERS and config.model_config.hf_text_config.model_type not in _HOOKING_MODELS
    require(plain, "the model changes how they compute")
    chose_input_format |= moe.qat_activation_key is not None or (mxfp4 and envs.VLLM_STRICT_QUANT_SCHEME)
    require(not (chose_input_format or _has_input_targets(config)), "a format was chosen for their inputs")
    require("create_weights" not in vars(method), "vLLM quantises their weights as it loads them")

    result = Experts(
        mxfp4,
        _activation(moe),
        interleaved=moe.activation.value == "swigluoai",
        scale_name="weight_scale" if mxfp4 else "weight_scale_inv",
        bias_name="bias" if moe.has_bias else None,
    )
    inner = moe.intermediate_size_per_partition
    if class_name(method) == GPT_OSS_METHOD:  # Its loader gives each GPU whole groups, and leaves zeros after them.
        inner = align(inner, SIZE_MULTIPLE)
    result.check(moe.in_dtype, moe.num_local_experts, moe.hidden_dim, inner, None if mxfp4 else method.moe_block_shape)
    return result


def _check_choices(moe: Any, config: Any, envs: Any) -> None:
    require(moe.moe_backend in ("auto", "deep_gemm"), f"--moe-backend is {moe.moe_backend}")
    for name in "VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM":
        require(getattr(envs, name), f"{name} is 0")
    require(not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set")
    require(not config.kernel_config.monokernel, "--monokernel is set")


def _has_input_targets(config: Any) -> bool:
    """Whether `targets` gives some layer only a format for its inputs. vLLM does not show us which layer."""
    targets = getattr(config.model_config.quantization_config, "targets", None) or {}
    return any(not isinstance(spec, str) and spec.weight is None for spec in targets.values())


def _check_parallelism(parallel: Any, config: Any) -> None:
    """Tensor and expert parallelism are ours while every GPU has every token."""
    shared_tokens = parallel.dp_size == parallel.pcp_size == parallel.sp_size == 1
    exchange = parallel.use_passthrough_all2all or config.parallel_config.enable_elastic_ep
    require(shared_tokens and not exchange, "the GPUs exchange tokens")


def _activation(moe: Any) -> Activation:
    """vLLM's back ends differ on a constant that an activation does not normally take, so that is declined too."""
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha, moe.swiglu_beta or 0.0
    caps = moe.activation_situ_beta, moe.activation_situ_linear_beta
    usual = (alpha, beta) == (1.0, 0.0)
    if limit is None or limit > 0:
        if name == "silu" and usual:
            return SwiGLU(limit)
        if name == "swiglustep" and usual:
            return SwiGLU(limit or 7.0, limit_after=True)
        if name == "swigluoai_uninterleave" and limit:
            return SwiGLU(limit, alpha, beta)
        if name == "swigluoai" and limit in (None, 7.0) and (usual or (alpha, beta) == (1.702, 1.0)):
            return SwiGLU(7.0, 1.702, 1.0)
    if limit is None and usual:
        if name == "situ" and all(cap and cap > 0 for cap in caps):
            return SoftCappedGLU(*caps)
        if name == "gelu_tanh":
            return GeGLU()
        if name == "relu2_no_mul":
            return ReLU2()
    raise Declined(f"their activation is {name}, with limit {limit}, alpha {alpha} and beta {beta}")
