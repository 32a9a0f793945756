"""`convert` on modules of experts, their routers and adapters."""

import copy
import logging
import pickle

import pytest
import torch
from torch import nn

from deep_gemm.activation import SwiGLU
from deep_gemm.nn import Fp8Linear, convert, fp8_experts
from deep_gemm.nn.converted_experts import Fp8Experts
from deep_gemm.nn.expert_modules import layout_of
from deep_gemm.testing import assert_bitwise_equal
from tests.support.training import error
from tests.test_expert_modules import StackedExperts

pytestmark = pytest.mark.filterwarnings("error:deep_gemm.nn.convert")

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 64}
CONFIGS = {
    "qwen3_moe": {"moe_intermediate_size": 96, "num_experts": 4},
    "gpt_oss": {"intermediate_size": 160, "num_local_experts": 4},
}


def block():
    adapted = nn.ModuleDict({"base_layer": nn.Linear(64, 64), "lora_A": nn.ModuleDict({"default": nn.Linear(64, 8)})})
    return nn.ModuleDict({"gate": nn.Linear(64, 2), "experts": StackedExperts(), "proj": adapted})


def converted_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, (Fp8Linear, Fp8Experts))]


def test_it_keeps_the_parameters_spares_routers_and_adapters_and_reports_the_share(caplog):
    model = block()
    parameters, state = list(model.parameters()), model.state_dict()
    with caplog.at_level(logging.INFO, "deep_gemm"):
        convert(model)
    assert converted_names(model) == ["experts", "proj.base_layer"] and isinstance(model["experts"], StackedExperts)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.state_dict().keys() == state.keys()
    assert "converted 2 layers: 96.3% of the parameters" in caplog.text  # 16,704 of 17,354.
    with pytest.warns(UserWarning, match="nothing: it left 2 layers of routers and adapters; it found 2 layers in FP8"):
        convert(model)
    assert type(convert(model["gate"])) is Fp8Linear


def test_a_filter_sees_experts_as_a_linear_layer():
    assert converted_names(convert(block(), lambda _, layer: (layer.in_features, layer.out_features) == (32, 64))) == [
        "experts"
    ]
    assert converted_names(convert(block(), lambda name, _: name != "experts")) == ["proj.base_layer"]


def test_experts_that_cannot_be_converted_are_named():
    model = block()
    model["experts"], model["other"] = StackedExperts(inner=40), StackedExperts()
    model["other"].forward = lambda *inputs: None
    with pytest.warns(UserWarning, match=r"multiples of 32 \(experts\); `forward` was replaced.*\(other\)\. \d+\.\d%"):
        convert(model)


def test_the_module_and_its_copies_compute_the_layer():
    module = convert(StackedExperts())
    inputs = torch.randn(9, 64), torch.randint(2, (9, 1)), torch.rand(9, 1)
    biases = dict(zip(("bias_gate_up", "bias_down"), module.fp8_layout.biases(module), strict=True))
    weights = module.fp8_layout.weights(module)
    expected = fp8_experts(inputs[0], *weights, *inputs[1:], activation=SwiGLU(7, 1.702, 1), **biases)
    for each in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert type(each) is type(module) and layout_of(each) == module.fp8_layout
        assert_bitwise_equal(each(*inputs), expected)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_block_of_transformers_trains_as_in_bf16(device, kind):
    transformers = pytest.importorskip("transformers", "5.0")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, num_experts_per_tok=2, **SIZES, **CONFIGS[kind]
    )
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    ours = convert(copy.deepcopy(plain.to(device)), lambda name, _: name != "lm_head")
    assert [name for name in converted_names(ours) if "mlp" in name] == ["model.layers.0.mlp.experts"]
    x, grad = torch.randn(2, 1, 200, 128, dtype=torch.bfloat16, device=device)

    def step(model):
        layer = model.model.layers[0].mlp
        y = layer(x.requires_grad_())
        y = y[0] if isinstance(y, tuple) else y
        return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)

    x = x.clone()
    assert all(error(got, wanted) < 0.12 for got, wanted in zip(step(ours), step(plain), strict=True))
