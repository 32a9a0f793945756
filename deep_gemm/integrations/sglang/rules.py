"""Which of SGLang's layers of experts we take over. This reads SGLang's objects but imports nothing of it."""

from __future__ import annotations

from typing import Any

from deep_gemm.activation import Activation, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.integrations.clients import Declined, require
from deep_gemm.integrations.experts import Experts

FP8_METHOD, MXFP4_METHOD = "Fp8MoEMethod", "Mxfp4MoEMethod"


def check_server(
    runner: str, all_to_all: str, context_parallel: bool, lora: bool, deterministic: bool, hopper: bool
) -> None:
    """Raises `Declined` for the settings that concern every layer."""
    require(hopper, "the GPU is no Hopper")
    require(runner == "deep_gemm", f"--moe-runner-backend is {runner}, not deep_gemm")
    require(all_to_all == "none", f"--moe-a2a-backend is {all_to_all}")
    require(not context_parallel, "context parallelism may hand them FP8 inputs only")
    require(not lora, "LoRA is enabled")
    require(not deterministic, "deterministic inference is enabled")


def experts(layer: Any, method: Any) -> Experts:
    """How to run `layer`, which holds a checkpoint's weights for `method`. Raises `Declined`."""
    config, name = layer.moe_runner_config, type(method).__name__
    require(
        name in (FP8_METHOD, MXFP4_METHOD) and layer.quant_method is method, "another method wraps or extends theirs"
    )
    require(not (config.no_combine or config.no_combine_rows), "the model wants each expert's result before the sum")
    scaled = config.routed_scaling_factor not in (None, 1)
    require(not (scaled and config.apply_router_weight_on_input), "both their inputs and their results are weighted")

    blocks = None
    if name == FP8_METHOD:
        as_stored = method.quant_config.is_checkpoint_fp8_serialized and not method.dequant_fp4_to_fp8
        require(as_stored and not method.use_mxfp8, "SGLang converts their weights")
        blocks = method.weight_block_size if method.w2_weight_block_size is None else None
    result = Experts(
        mxfp4=name == MXFP4_METHOD or method.is_fp4_expert,
        activation=_activation(config),
        # SGLang sets this flag by default, but heeds it only for gpt-oss's formula.
        interleaved=config.activation == "silu" and config.gemm1_alpha is not None and config.gate_up_interleaved,
        scale_name="weight_scale" if name == MXFP4_METHOD else "weight_scale_inv",
        bias_name="weight_bias" if method.with_bias else None,
    )
    count, rows, _ = layer.w13_weight.shape
    result.check(config.params_dtype, count, config.hidden_size, rows // (2 if config.is_gated else 1), blocks)
    return result


def _activation(config: Any) -> Activation:
    name, alpha, beta = config.activation, config.gemm1_alpha, config.gemm1_beta
    clamp, limit = config.gemm1_clamp_limit, config.swiglu_limit
    constants = {"alpha": alpha, "beta": beta, "clamp": clamp, "limit": limit}
    given = {key for key, value in constants.items() if value is not None}
    if all(constants[key] > 0 for key in given):
        if config.is_gated and name == "silu":
            if given <= {"limit"}:
                return SwiGLU(limit)
            if given == {"clamp"}:
                return SwiGLU(clamp, limit_after=True)
            if given - {"beta"} == {"alpha", "clamp"} and beta in (None, 1):
                return SwiGLU(clamp, alpha, 1.0)
        if config.is_gated and name == "situ" and given == {"alpha", "clamp"}:
            return SoftCappedGLU(alpha, clamp)
        if not config.is_gated and name == "relu2" and not given:
            return ReLU2()
    raise Declined(f"their activation is {name}, with {constants}")
