"""What the plug-ins take over and what they decline, on plain stand-ins for the clients' objects."""

from functools import reduce
from types import SimpleNamespace as Fields

import pytest
import torch

from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.integrations.clients import Declined
from deep_gemm.integrations.sglang import rules as sglang_rules
from deep_gemm.integrations.vllm import rules as vllm_rules


def instance(name, module="vllm.layers", **fields):
    return type(name, (Fields,), {"__module__": module})(**fields)


def change(root, changes):
    for path, value in changes.items():
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, root)
        assert hasattr(owner, name), path
        setattr(owner, name, value)


def in_vllm(changes, method="Fp8MoEMethod", layer="RoutedExperts", module="vllm.layers"):
    parallel = Fields(dp_size=1, pcp_size=1, sp_size=1, use_passthrough_all2all=False)
    moe = Fields(activation=Fields(value="silu"), swiglu_limit=None, swiglu_alpha=None, swiglu_beta=None)
    vars(moe).update(activation_situ_beta=None, activation_situ_linear_beta=None, qat_activation_key=None)
    vars(moe).update(moe_backend="auto", is_lora_enabled=False, has_bias=False, moe_parallel_config=parallel)
    vars(moe).update(in_dtype=torch.bfloat16, num_local_experts=8, hidden_dim=256, intermediate_size_per_partition=128)
    config = Fields(kernel_config=Fields(monokernel=False), parallel_config=Fields(enable_elastic_ep=False))
    config.model_config = Fields(hf_text_config=Fields(model_type="qwen3_moe"), quantization_config=None)
    envs = Fields(VLLM_USE_DEEP_GEMM=1, VLLM_MOE_USE_DEEP_GEMM=1, VLLM_BATCH_INVARIANT=0, VLLM_STRICT_QUANT_SCHEME=0)
    case = Fields(moe=moe, config=config, envs=envs, method=instance(method, moe_block_shape=[128, 128]), chose=False)
    change(case, changes)
    return vllm_rules.experts(instance(layer, module, moe_config=moe), case.method, config, envs, case.chose)


def vllm_targets(targets):
    return {"config.model_config.quantization_config": Fields(targets=targets)}


def vllm_activation(name, **constants):
    return {"moe.activation.value": name} | {f"moe.{key}": value for key, value in constants.items()}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, SwiGLU()),
        ({"moe.moe_backend": "deep_gemm", "envs.VLLM_STRICT_QUANT_SCHEME": 1}, SwiGLU()),
        (vllm_targets({"lm_head": "fp8_per_block", "*.o_proj": Fields(weight="mxfp8")}), SwiGLU()),
        (vllm_activation("silu", swiglu_limit=10.0), SwiGLU(10.0)),
        (vllm_activation("swiglustep"), SwiGLU(7.0, limit_after=True)),
        (
            vllm_activation("swigluoai_uninterleave", swiglu_limit=7.0, swiglu_alpha=1.702, swiglu_beta=1.0),
            SwiGLU(7.0, 1.702, 1.0),
        ),
        (vllm_activation("situ", activation_situ_beta=4.0, activation_situ_linear_beta=25.0), SoftCappedGLU(4, 25)),
        (vllm_activation("gelu_tanh"), GeGLU()),
        (vllm_activation("relu2_no_mul"), ReLU2()),
    ],
)
def test_vllm_activations(changes, expected):
    experts = in_vllm(changes)
    assert (experts.activation, experts.mxfp4, experts.interleaved) == (expected, False, False)


def test_vllm_gpt_oss_is_interleaved_and_alone_may_be_padded():
    changes = vllm_activation("swigluoai", has_bias=True, intermediate_size_per_partition=360)
    experts = in_vllm(changes, "GptOssMxfp4MoEMethod", "GptOssRoutedExperts")
    assert experts.activation == SwiGLU(7.0, 1.702, 1.0) and experts.mxfp4 and experts.interleaved and experts.bias_name
    with pytest.raises(Declined, match="360, is no multiple of 32"):
        in_vllm(changes, "Mxfp4MoEMethod")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (vllm_activation("gelu"), "activation is gelu"),
        (vllm_activation("relu2"), "activation is relu2"),
        (vllm_activation("silu", swiglu_alpha=1.702), "alpha 1.702"),
        (vllm_activation("silu", swiglu_limit=0.0), "limit 0.0"),
        (vllm_activation("gelu_tanh", swiglu_limit=7.0), "limit 7.0"),
        (vllm_activation("situ", activation_situ_beta=4.0), "activation is situ"),
        (vllm_activation("swigluoai", swiglu_limit=5.0), "limit 5.0"),
        (vllm_activation("swigluoai"), "rows alternate"),
        ({"method.moe_block_shape": None}, "blocks of 128x128"),
        ({"method.moe_block_shape": [64, 64]}, "blocks of 128x128"),
        ({"moe.intermediate_size_per_partition": 192}, "no multiple of 128"),
        ({"moe.hidden_dim": 200}, "no multiple of 32"),
        ({"moe.num_local_experts": 1025}, "limit is 1024"),
        ({"moe.in_dtype": torch.float32}, "inputs are torch.float32"),
        ({"moe.is_lora_enabled": True}, "LoRA"),
        ({"moe.moe_parallel_config.dp_size": 2}, "exchange tokens"),
        ({"moe.moe_parallel_config.pcp_size": 2}, "exchange tokens"),
        ({"moe.moe_parallel_config.sp_size": 2}, "exchange tokens"),
        ({"moe.moe_parallel_config.use_passthrough_all2all": True}, "exchange tokens"),
        ({"config.parallel_config.enable_elastic_ep": True}, "exchange tokens"),
        ({"moe.moe_backend": "marlin"}, "--moe-backend is marlin"),
        ({"envs.VLLM_MOE_USE_DEEP_GEMM": 0}, "VLLM_MOE_USE_DEEP_GEMM is 0"),
        ({"envs.VLLM_BATCH_INVARIANT": 1}, "VLLM_BATCH_INVARIANT"),
        ({"config.kernel_config.monokernel": True}, "--monokernel"),
        ({"chose": True}, "format was chosen"),
        (vllm_targets({"*.experts": Fields(weight=None, activation=None)}), "format was chosen"),
        ({"method": instance("Fp8MoEMethod", moe_block_shape=[128, 128], create_weights=print)}, "as it loads them"),
        ({"moe.qat_activation_key": object()}, "format was chosen"),
        ({"config.model_config.hf_text_config.model_type": "ergo"}, "changes how they compute"),
    ],
)
def test_vllm_declines(changes, reason):
    with pytest.raises(Declined, match=reason):
        in_vllm(changes)


@pytest.mark.parametrize("classes", [{"layer": "SubstitutedRoutedExperts"}, {"module": "another_plugin"}])
def test_vllm_declines_other_layers(classes):
    with pytest.raises(Declined, match="changes how they compute"):
        in_vllm({}, **classes)


def test_vllm_keeps_a_chosen_dense_kernel(monkeypatch):
    name = "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"
    envs = Fields(VLLM_DISABLED_KERNELS=[], **{name: True})  # True is vLLM's default.
    monkeypatch.delenv(name, raising=False)
    vllm_rules.check_dense(envs)
    monkeypatch.setenv(name, "1")
    with pytest.raises(Declined, match=name):
        vllm_rules.check_dense(envs)
    with pytest.raises(Declined, match="VLLM_DISABLED_KERNELS"):
        vllm_rules.check_dense(Fields(VLLM_DISABLED_KERNELS=["DeepGemmFp8BlockLinearKernel"], **{name: False}))


def in_sglang(changes, method="Fp8MoEMethod"):
    config = Fields(activation="silu", is_gated=True, gate_up_interleaved=True, params_dtype=torch.bfloat16)
    vars(config).update(dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"]))
    vars(config).update(no_combine=False, no_combine_rows=False, hidden_size=256)
    vars(config).update(routed_scaling_factor=None, apply_router_weight_on_input=False)
    method = instance(method, quant_config=Fields(is_checkpoint_fp8_serialized=True), with_bias=False, use_mxfp8=False)
    vars(method).update(weight_block_size=[128, 128], w2_weight_block_size=None)
    vars(method).update(is_fp4_expert=False, dequant_fp4_to_fp8=False)
    layer = Fields(moe_runner_config=config, quant_method=method, w13_weight=Fields(shape=(8, 256, 256)))
    change(Fields(layer=layer, method=method, config=config), changes)
    return sglang_rules.experts(layer, method)


def sglang_config(**fields):
    return {f"config.{name}": value for name, value in fields.items()}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, SwiGLU()),
        ({"swiglu_limit": 10.0}, SwiGLU(10.0)),
        ({"gemm1_clamp_limit": 7.0}, SwiGLU(7.0, limit_after=True)),
        ({"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False}, SwiGLU(7.0, 1.702, 1.0)),
        ({"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}, SoftCappedGLU(4, 25)),
        ({"activation": "relu2", "is_gated": False}, ReLU2()),
    ],
)
def test_sglang_activations(fields, expected):
    experts = in_sglang(sglang_config(**fields))
    assert (experts.activation, experts.mxfp4, experts.interleaved) == (expected, False, False)


def test_sglang_mxfp4():
    assert in_sglang({"method.is_fp4_expert": True}).mxfp4
    gpt_oss = sglang_config(gemm1_alpha=1.702, gemm1_clamp_limit=7.0) | {"method.with_bias": True}
    experts = in_sglang(gpt_oss, "Mxfp4MoEMethod")
    assert experts.mxfp4 and experts.interleaved and experts.bias_name == "weight_bias"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (sglang_config(activation="gelu"), "activation is gelu"),
        (sglang_config(gemm1_alpha=1.702), "activation is silu"),
        (sglang_config(gemm1_alpha=1.702, gemm1_clamp_limit=7.0, gemm1_beta=0.5), "activation is silu"),
        (sglang_config(swiglu_limit=0), "activation is silu"),
        (sglang_config(no_combine=True), "before the sum"),
        (sglang_config(routed_scaling_factor=2.5, apply_router_weight_on_input=True), "weighted"),
        ({"method.weight_block_size": None}, "blocks of 128x128"),
        ({"method.w2_weight_block_size": [128, 64]}, "blocks of 128x128"),
        ({"method.use_mxfp8": True}, "converts"),
        ({"method.dequant_fp4_to_fp8": True}, "converts"),
        ({"layer.quant_method": object()}, "another method"),
    ],
)
def test_sglang_declines(changes, reason):
    with pytest.raises(Declined, match=reason):
        in_sglang(changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"runner": "auto"},
        {"all_to_all": "deepep"},
        {"context_parallel": True},
        {"lora": True},
        {"deterministic": True},
        {"hopper": False},
    ],
)
def test_sglang_declines_a_server(changes):
    server = {"runner": "deep_gemm", "all_to_all": "none", "hopper": True}
    server |= dict.fromkeys(["context_parallel", "lora", "deterministic"], False)
    sglang_rules.check_server(**server)
    with pytest.raises(Declined):
        sglang_rules.check_server(**server | changes)
