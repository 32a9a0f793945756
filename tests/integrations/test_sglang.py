"""Real SGLang layers, which find our plug-in by its installed entry point."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel

import deep_gemm
from tests.integrations import support
from tests.integrations.support import DENSE_ERROR, DEVICE, EXPERTS_ERROR, Checkpoint, block_fp8, error, mxfp4

pytestmark = pytest.mark.gpu


def serve(**arguments):
    """Becomes a worker on one GPU that was started with these arguments."""
    get_context().override_server_args(**{"moe_runner_backend": "deep_gemm", "device": "cuda"} | arguments).install()
    group = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, local_rank=0)
    get_parallel().override_permanently(tp_rank=0, moe_ep_rank=0, moe_tp_rank=0, tp_group=group)
    initialize_moe_config()


@pytest.fixture(autouse=True)
def worker(monkeypatch, log):
    monkeypatch.setattr(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)  # It would try every M.
    load_plugins()
    serve()
    with torch.inference_mode():
        yield


def fp8(**options):
    return Fp8Config(**{"is_checkpoint_fp8_serialized": True, "weight_block_size": [128, 128]} | options)


def build(checkpoint, quantization, **options):
    with support.building():
        return FusedMoE(
            *(checkpoint.count, checkpoint.hidden, checkpoint.inner, next(support.layer_ids)),
            quant_config=quantization,
            prefix="model.layers.0.mlp.experts",
            **{"top_k": 2, "inplace": False, "uses_expert_location": False} | options,
        )


def load(layer, checkpoint):
    """Returns a function that runs the layer."""
    for prefix, (data, scales, _), bias in (
        ("w13", checkpoint.w13, checkpoint.b13),
        ("w2", checkpoint.w2, checkpoint.b2),
    ):
        weight = getattr(layer, f"{prefix}_weight")
        weight.copy_(data.view(weight.dtype))
        if hasattr(layer, f"{prefix}_weight_scale"):
            getattr(layer, f"{prefix}_weight_scale").copy_(scales)
            getattr(layer, f"{prefix}_weight_bias").copy_(bias)
        else:
            values = scales if scales.is_floating_point() else (scales - 127.0).exp2()
            getattr(layer, f"{prefix}_weight_scale_inv").copy_(values)
    layer.quant_method.process_weights_after_loading(layer)
    return lambda x, weights, ids: layer(x.clone(), StandardTopKOutput(weights, ids, None))


def test_dense_layers_call_us_at_every_m():
    with support.building():
        layer = ReplicatedLinear(1024, 576, bias=False, quant_config=fp8(), prefix="model.layers.0.proj")
    data, scales, values = block_fp8(576, 1024)
    layer.weight.copy_(data), layer.weight_scale_inv.copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)
    for m in (1, 7, 300):
        x = torch.randn(m, 1024, device=DEVICE).bfloat16()
        with mock.patch.object(deep_gemm, "fp8_gemm_nt", wraps=deep_gemm.fp8_gemm_nt) as spy:
            assert error(layer(x)[0], x.float() @ values.T) < DENSE_ERROR
        assert spy.call_count == 1


def whole_mxfp4():
    return Mxfp4Config(is_checkpoint_mxfp4_serialized=True)


SITU = {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
MODELS = {
    "plain": (block_fp8, support.plain, fp8, {}),
    "clamped": (block_fp8, support.clamped, fp8, {"swiglu_limit": 1.0}),
    "clamped_after": (block_fp8, support.clamped_after, fp8, {"gemm1_clamp_limit": 1.0}),
    "deepseek_v4": (mxfp4, support.clamped, lambda: fp8(is_fp4_experts=True), {"swiglu_limit": 1.0}),
    "kimi_k3": (mxfp4, support.soft_capped, whole_mxfp4, SITU),
    "gpt_oss": (mxfp4, support.gpt_oss, whole_mxfp4, GPT_OSS),
}


@pytest.mark.parametrize("name", MODELS)
def test_experts_match_fp32(log, name):
    weights, formula, quantization, options = MODELS[name]
    sizes = {"hidden": 320, "inner": 160, "like_gpt_oss": True} if name == "gpt_oss" else {}
    checkpoint = Checkpoint(weights, formula, **sizes)
    run = load(build(checkpoint, quantization(), **options), checkpoint)
    for tokens in (1, 7, 300):
        inputs = checkpoint.inputs(tokens)
        with support.spy_on_fp8_moe() as spy:
            assert error(run(*inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
        assert spy.call_count == 1
    inputs = checkpoint.inputs(7)
    assert error(support.replayed(run, checkpoint.inputs(7), inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
    assert len(log) == 1 and log[0].startswith("deep_gemm runs the")


def test_the_scaling_factor_applies_and_other_ranks_experts_are_skipped(log):
    checkpoint = Checkpoint(block_fp8, support.plain)
    run = load(build(checkpoint, fp8(), routed_scaling_factor=2.5), checkpoint)
    x, weights, ids = checkpoint.inputs(33)
    ids[::2, 1] = -1
    assert error(run(x, weights, ids), 2.5 * checkpoint.expected(x, weights, ids)) < EXPERTS_ERROR
    assert log[0].startswith("deep_gemm runs the")


def test_gpt_oss_gets_room_for_whole_groups():
    shard = SimpleNamespace(count=2, hidden=64, inner=2880 // 8)
    assert build(shard, whole_mxfp4(), **GPT_OSS).w2_weight_scale.shape == (2, 64, 12)


DECLINED = {
    "their activation is silu": ({}, {"swiglu_limit": 1.0, "gemm1_clamp_limit": 2.0}),
    "rows alternate": ({}, {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}),
    "before the sum": ({}, {"no_combine": True}),
    "LoRA": ({"enable_lora": True}, {}),
    "context parallelism": ({"enable_prefill_cp": True}, {}),
    "--moe-runner-backend is triton": ({"moe_runner_backend": "triton"}, {}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_we_cannot_run_stays_with_sglang(log, reason):
    (arguments, options), checkpoint = DECLINED[reason], Checkpoint(block_fp8, support.plain)
    serve(**arguments)
    layer = build(checkpoint, fp8(), **options)
    run = load(layer, checkpoint)
    with mock.patch.object(layer.quant_method.runner, "run", side_effect=StopIteration), pytest.raises(StopIteration):
        run(*checkpoint.inputs(3))
    assert len(log) == 1 and reason in log[0]


def test_a_declined_layer_runs_on_sglangs_path():
    serve(enable_lora=True)
    checkpoint = Checkpoint(block_fp8, support.plain, inner=256)
    run, inputs = load(build(checkpoint, fp8()), checkpoint), checkpoint.inputs(3)
    with support.spy_on_fp8_moe() as spy:
        assert error(run(*inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
    assert not spy.called
