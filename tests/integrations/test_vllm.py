"""Real vLLM layers, which find our plug-in by its installed entry point."""

import dataclasses
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

import vllm.plugins
from vllm import envs
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.entrypoints.launchers import frontend_selection
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils import deep_gemm as wrapper
from vllm.v1.worker.workspace import init_workspace_manager

import deep_gemm
from deep_gemm.integrations import clients
from tests.integrations import support
from tests.integrations.support import DENSE_ERROR, DEVICE, EXPERTS_ERROR, Checkpoint, block_fp8, error, mxfp4

pytestmark = pytest.mark.gpu

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPT_OSS = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}


@pytest.fixture(autouse=True)
def config(monkeypatch, log):
    """A worker on one GPU, with no model. Whatever the plug-in changes is put back afterwards."""
    group = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, device_communicator=None)
    for name in ("_WORLD", "_TP", "_DP", "_EP", "_PP", "_PCP", "_DCP"):
        monkeypatch.setattr(parallel_state, name, group)
    kernels = linear._POSSIBLE_FP8_BLOCK_KERNELS
    monkeypatch.setitem(kernels, PlatformEnum.CUDA, list(kernels[PlatformEnum.CUDA]))
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method)
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    wrapper.is_deep_gemm_supported.cache_clear()

    config, model = VllmConfig(), SimpleNamespace(model_type="deepseek_v3")
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16, hf_config=model, hf_text_config=model, quantization_config=None, is_moe=True
    )
    vars(config.model_config).update(quantization="fp8", enforce_eager=True, enable_return_routed_experts=False)
    config.compilation_config.custom_ops = ["all"]
    init_workspace_manager(torch.device(DEVICE))
    with set_current_vllm_config(config), torch.inference_mode():
        yield config


def as_rank(monkeypatch, **fields):
    """Makes the next layers those of one rank among several, which then skip their all-reduce."""
    make = FusedMoEParallelConfig.make
    monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda *a, **k: dataclasses.replace(make(*a, **k), **fields))
    runner = sys.modules["vllm.model_executor.layers.fused_moe.runner.moe_runner"]
    monkeypatch.setattr(runner, "tensor_model_parallel_all_reduce", lambda x: x)


class Layer:
    def __init__(self, config, checkpoint, quantization="fp8", settings=BLOCK_FP8, top_k=2, **options):
        vllm.plugins.load_general_plugins()
        self.config, self.checkpoint = config, checkpoint
        with support.building():
            self.runner = FusedMoEFactory(
                *(checkpoint.count, top_k, checkpoint.hidden, checkpoint.inner),
                quant_config=get_quantization_config(quantization).from_config(settings),
                prefix=f"model.layers.{next(support.layer_ids)}.mlp.experts",
                custom_routing_function=lambda **_: self.routing,
                **options,
            )
        self.experts = self.runner.routed_experts

    def load(self):
        """Through vLLM's own weight loaders."""
        layer, checkpoint = self.experts, self.checkpoint
        scale = "weight_scale_inv" if hasattr(layer, "w13_weight_scale_inv") else "weight_scale"
        for prefix, (data, scales, _), bias in (
            ("w13", checkpoint.w13, checkpoint.b13),
            ("w2", checkpoint.w2, checkpoint.b2),
        ):
            tensors = {"weight": data, scale: scales} | ({"bias": bias} if checkpoint.like_gpt_oss else {})
            shards = [f"gpt_oss_{prefix}"] if checkpoint.like_gpt_oss else ["w1", "w3"] if prefix == "w13" else ["w2"]
            for suffix, tensor in tensors.items():
                parameter = getattr(layer, name := f"{prefix}_{suffix}")
                for expert in range(checkpoint.count):
                    for shard, part in zip(shards, tensor[expert].chunk(len(shards)), strict=True):
                        parameter.weight_loader(parameter, part, name, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)
        return self

    def __call__(self, x, *routing):
        self.routing = routing
        with set_forward_context(None, self.config, num_tokens=len(x)):
            return self.runner(x.clone(), torch.zeros(len(x), self.checkpoint.count, device=DEVICE))

    @property
    def is_ours(self):
        return type(self.experts.quant_method).__module__.startswith("deep_gemm.")


def dense_layer(n, k):
    vllm.plugins.load_general_plugins()
    quantization, prefix = get_quantization_config("fp8").from_config(BLOCK_FP8), f"proj{next(support.layer_ids)}"
    with support.building():
        return ReplicatedLinear(k, n, bias=False, quant_config=quantization, prefix=prefix, return_bias=False)


def test_dense_layers_call_us_at_every_m(log):
    layer, (data, scales, values) = dense_layer(576, 1024), block_fp8(576, 1024)
    layer.weight.copy_(data), layer.weight_scale_inv.copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)
    assert wrapper._fp8_gemm_nt_impl is deep_gemm.fp8_gemm_nt
    with mock.patch.object(wrapper, "_fp8_gemm_nt_impl", wraps=deep_gemm.fp8_gemm_nt) as spy:
        for calls, m in enumerate((1, 7, 31, 300), 1):
            x = torch.randn(m, 1024, device=DEVICE).bfloat16()
            assert error(layer(x), x.float() @ values.T) < DENSE_ERROR
            assert spy.call_count == calls
    captured, x = torch.randn(2, 8, 1024, device=DEVICE).bfloat16()
    assert error(support.replayed(layer, [captured], [x]), x.float() @ values.T) < DENSE_ERROR
    assert log == ["deep_gemm runs the block-FP8 dense layers. DG_DISABLE_PLUGINS=1 turns that off"]


SITU = {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0}
MODELS = {
    "plain": (block_fp8, support.plain, {}),
    "clamped": (block_fp8, support.clamped, {"swiglu_limit": 1.0}),
    "clamped_after": (block_fp8, support.clamped_after, {"activation": "swiglustep", "swiglu_limit": 1.0}),
    "deepseek_v4": (mxfp4, support.clamped, {"quantization": "deepseek_v4_fp8", "swiglu_limit": 1.0}),
    "kimi_k3": (mxfp4, support.soft_capped, {"quantization": "mxfp4", **SITU}),
    "gpt_oss": (mxfp4, support.gpt_oss, {"quantization": "gpt_oss_mxfp4", **GPT_OSS}),
}


def model(name, **sizes):
    weights, formula, options = MODELS[name]
    sizes = {"hidden": 320, "inner": 160} | sizes if weights is mxfp4 else sizes
    return Checkpoint(weights, formula, like_gpt_oss=name == "gpt_oss", **sizes), options


@pytest.mark.parametrize("name", MODELS)
def test_experts_match_fp32(config, log, name):
    checkpoint, options = model(name)
    layer = Layer(config, checkpoint, **options).load()
    for tokens in (1, 7, 300):
        inputs = checkpoint.inputs(tokens)
        with support.spy_on_fp8_moe() as spy:
            assert error(layer(*inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
        assert spy.call_count == 1
    inputs = checkpoint.inputs(7)
    assert error(support.replayed(layer, checkpoint.inputs(7), inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
    assert len(log) == 1 and log[0].startswith("deep_gemm runs the")


@pytest.mark.parametrize("name", ["plain", "gpt_oss"])
def test_an_expert_map_leaves_out_the_experts_of_other_ranks(config, monkeypatch, name):
    as_rank(monkeypatch, use_ep=True, ep_size=4, ep_rank=1)
    checkpoint, options = model(name)
    layer, inputs = Layer(config, checkpoint, **options).load(), checkpoint.inputs(33)
    assert layer.is_ours and layer.experts.expert_map.tolist() == [-1, -1, 0, 1, -1, -1, -1, -1]
    assert error(layer(*inputs), checkpoint.expected(*inputs, experts=(2, 3))) < EXPERTS_ERROR


@pytest.mark.parametrize(("name", "inner"), [("plain", 256), ("deepseek_v4", 192), ("gpt_oss", 160)])
def test_two_tensor_parallel_ranks_add_up(config, monkeypatch, name, inner):
    checkpoint, options = model(name, inner=inner)
    inputs, total = checkpoint.inputs(7), 0
    for rank in (0, 1):
        as_rank(monkeypatch, tp_size=2, tp_rank=rank)
        layer = Layer(config, checkpoint, **options).load()
        assert layer.is_ours
        total += layer(*inputs).float()
    assert error(total, checkpoint.expected(*inputs)) < EXPERTS_ERROR


def test_routing_weights_on_the_input(config):
    checkpoint, _ = model("plain")
    layer, inputs = Layer(config, checkpoint, top_k=1, apply_router_weight_on_input=True), checkpoint.inputs(7, top_k=1)
    assert layer.is_ours
    assert error(layer.load()(*inputs), checkpoint.expected(*inputs, weights_on_input=True)) < EXPERTS_ERROR


def test_shared_experts_are_added(config):
    checkpoint, _ = model("plain")
    shared = torch.nn.Linear(256, 256, device=DEVICE, dtype=torch.bfloat16)
    layer, inputs = Layer(config, checkpoint, shared_experts=shared).load(), checkpoint.inputs(7)
    assert layer.is_ours
    assert error(layer(*inputs), checkpoint.expected(*inputs) + shared(inputs[0])) < EXPERTS_ERROR


def pretend_ampere(config, monkeypatch):
    is_ampere = staticmethod(lambda capability, device_id=0: capability in (80, (8, 0)))
    monkeypatch.setattr(type(current_platform), "is_device_capability", is_ampere)


def pretend_other_platform(config, monkeypatch):
    monkeypatch.setattr(vllm.platforms, "current_platform", type("Other", (type(current_platform),), {})())


DECLINED = {
    "activation is gelu": {"activation": "gelu"},
    "scales are not for blocks": {"settings": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
    "LoRA": lambda config, patch: patch.setattr(config, "lora_config", LoRAConfig()),
    "exchange tokens": lambda config, patch: as_rank(patch, dp_size=2),
    "--moe-backend is triton": lambda config, patch: patch.setattr(config.kernel_config, "moe_backend", "triton"),
    "VLLM_USE_DEEP_GEMM is 0": lambda config, patch: patch.setenv("VLLM_USE_DEEP_GEMM", "0"),
    "this is 0.37.0": lambda config, patch: patch.setattr(clients, "installed_version", lambda _: "0.37.0"),
    "DG_DISABLE_PLUGINS is set": lambda config, patch: patch.setenv("DG_DISABLE_PLUGINS", "1"),
    "no Hopper": pretend_ampere,
    "provides the platform": pretend_other_platform,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_we_cannot_run_stays_with_vllm(config, monkeypatch, log, reason):
    options = DECLINED[reason]
    if callable(options):
        options = options(config, monkeypatch) or {}
    layer = Layer(config, model("plain")[0], **options)
    assert not layer.is_ours and layer.experts.quant_method.experts_cls is not None
    assert len(log) == 1 and reason in log[0]


def test_a_declined_layer_runs_on_vllms_kernels(config):
    config.kernel_config.moe_backend = "triton"
    checkpoint, _ = model("plain")
    layer, inputs = Layer(config, checkpoint).load(), checkpoint.inputs(3)
    with support.spy_on_fp8_moe() as spy:
        assert error(layer(*inputs), checkpoint.expected(*inputs)) < EXPERTS_ERROR
    assert not spy.called


def test_a_chosen_linear_backend_wins(config, log):
    config.kernel_config.linear_backend = "triton"
    assert type(dense_layer(128, 128).quant_method.fp8_linear) is linear.TritonFp8BlockLinearKernel
    assert log == []


@pytest.fixture
def bundled(monkeypatch):
    """In place of vLLM's copy of DeepGEMM."""
    module = module_from_spec(ModuleSpec("vllm.third_party.deep_gemm", None))
    module.fp8_gemm_nt, module.fp8_mega_moe, module.set_pdl = mock.Mock(), mock.Mock(), mock.Mock()
    module.relayout_fp4_weights_for_sm90_mega_moe = mock.Mock()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_the_mega_kernels_stay_reachable(bundled):
    vllm.plugins.load_general_plugins()
    wrapper.relayout_fp4_weights_for_sm90_mega_moe(None)
    assert bundled.relayout_fp4_weights_for_sm90_mega_moe.called
    assert wrapper._import_deep_gemm().fp8_mega_moe is bundled.fp8_mega_moe
    assert wrapper._fp8_gemm_nt_impl is deep_gemm.fp8_gemm_nt


def test_other_gpus_keep_the_bundled_library(config, monkeypatch, bundled):
    pretend_ampere(config, monkeypatch)
    vllm.plugins.load_general_plugins()
    assert wrapper._import_deep_gemm() is bundled and sys.modules["deep_gemm"] is deep_gemm


def test_the_front_end_and_the_compile_cache_allow_for_us():
    vllm.plugins.load_general_plugins()
    (ours,) = [plugin for plugin in vllm.plugins.plugins_to_load(clients.VLLM.group) if plugin.name == "deep_gemm"]
    assert frontend_selection._frontend_neutral(ours)
    assert clients.OFF_VARIABLE in envs.compile_factors()
