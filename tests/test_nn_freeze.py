"""`freeze` on models of plain PyTorch, and the layer of experts that it makes."""

import copy
import io

import pytest
import torch
from torch import nn

import deep_gemm
from deep_gemm.activation import SwiGLU
from deep_gemm.nn import Fp8Linear, FrozenFp8Experts, FrozenFp8Linear, freeze, frozen_share
from tests.test_expert_modules import StackedExperts


def frozen(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, (FrozenFp8Linear, FrozenFp8Experts))}


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(64, 64, bias=False) for name in names})


def routed(device="cpu"):
    torch.manual_seed(1)
    x, weights = torch.randn(5, 64, device=device).bfloat16(), torch.rand(5, 2, device=device)
    return x, torch.tensor([[0, 1], [1, 0], [0, 1], [1, 2], [0, 2]], device=device), weights


def mxfp4_experts(seed):
    torch.manual_seed(seed)
    weights = [
        deep_gemm.prepare_mxfp4(torch.randint(256, (2, 64, k // 2)).byte(), torch.full((2, 64, k // 32), 124).byte())
        for k in (64, 32)
    ]
    return FrozenFp8Experts(*weights)


def fp8_experts(seed):
    torch.manual_seed(seed)
    return freeze(StackedExperts())


def test_a_layer_stays_the_same_object_and_keeps_its_hooks(device):
    layer, x, calls = nn.Linear(200, 72, device=device), torch.randn(3, 200, device=device), []
    expected = deep_gemm.nn.fp8_linear(x, layer.weight, layer.bias)
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert freeze(layer) is layer and isinstance(layer, nn.Linear) and not list(layer.parameters())
    torch.testing.assert_close(y := layer(x), expected, rtol=0, atol=1e-2)
    assert calls == [1]
    assert set(layer.state_dict()) == {"weight", "weight_scale_inv", "bias"}
    assert torch.equal(copy.deepcopy(freeze(layer))(x), y)


def test_heads_routers_and_adapters_are_skipped_and_the_share_is_reported(caplog):
    model = linears("lm_head", "lora_A", "proj", "unwanted")
    model["mlp"], model["moe"] = linears("gate", "up"), linears("gate", "router", "shared_expert", "shared_expert_gate")
    model["trained"] = Fp8Linear(64, 64, bias=False)
    freeze(model, lambda name, layer: name != "unwanted")
    assert frozen(model) == {"proj", "mlp.gate", "mlp.up", "moe.shared_expert", "trained"}
    assert frozen_share(model) == 5 / 11 and "runs 45.5% of the parameters of ModuleDict" in caplog.text


def test_layers_that_freezing_would_break_are_left_and_named():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read, self.tied, self.patched = linears(*"abcd").values()
            self.attention, self.table = nn.MultiheadAttention(64, 2), nn.Embedding(64, 64)
            self.absent = nn.Linear(64, 64, device="meta")
            self.tied.weight, self.patched.forward = self.table.weight, lambda x: x

        def forward(self, x):
            return self.project(self.called(x.to(self.called.weight.device)))

        def project(self, x):
            return x @ self.read.weight.float()

    with pytest.warns(UserWarning) as caught:
        assert frozen(freeze(Model())) == {"called"}
    causes = "itself (read)", "another layer's (tied)", "(patched)", "(attention.out_proj)", "not loaded yet (absent)"
    assert all(cause in str(caught[-1].message) for cause in causes)


def test_frozen_experts_compute_what_the_module_did(device):
    module, (x, ids, weights) = StackedExperts().to(device), routed(device)
    module.gate_up_proj.data /= 8
    expected = torch.zeros(5, 64, device=device)
    for expert in range(2):  # The id 2 is nobody's.
        inner = module._apply_gate(x.float() @ module.gate_up_proj[expert] + module.gate_up_proj_bias[expert])
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        expected += share * (inner @ module.down_proj[expert] + module.down_proj_bias[expert])
    assert freeze(module).activation == SwiGLU(7, 1.702, 1)
    for dtype in torch.bfloat16, torch.float32:
        y = module(x.to(dtype), ids, weights)
        assert y.dtype == dtype and (y - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("make", [fp8_experts, mxfp4_experts])
def test_frozen_experts_survive_casts_copies_and_reloading(make):
    layer, other, expected = make(0), make(1), make(0)(*routed())
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for same in other, copy.deepcopy(layer), layer.double().float():
        assert torch.equal(same(*routed()), expected)

    state = layer.state_dict()
    with pytest.raises(RuntimeError, match="bfloat16"):
        other.load_state_dict(state | {"down_proj": state["down_proj"].bfloat16()})
    with pytest.raises(RuntimeError, match="must be loaded together"):
        other.load_state_dict({"down_proj": state["down_proj"]}, strict=False)


def test_mxfp4_experts_are_saved_as_a_checkpoint_holds_them():
    state = mxfp4_experts(0).state_dict()
    assert (state["down_proj"].shape, state["down_proj_scale_inv"].shape) == ((2, 64, 16), (2, 64, 1))
    assert (state["down_proj_scale_inv"] == 124).all()


@pytest.mark.parametrize("wanted", [0, 2])
@pytest.mark.parametrize("make", [fp8_experts, mxfp4_experts])
def test_gradients_pass_through_frozen_experts(make, wanted, device):
    layer, inputs = make(0).to(device), routed(device)
    gate_up, down = (layer.quantized(name) for name in layer.names)
    options = {
        "activation": layer.activation,
        "bias_gate_up": layer.gate_up_proj_bias,
        "bias_down": layer.down_proj_bias,
    }
    source = inputs[wanted].requires_grad_()
    y = deep_gemm.nn.fp8_experts(inputs[0], gate_up, down, *inputs[1:], **options)
    (got,), (expected,) = (torch.autograd.grad(each.sum(), source) for each in (layer(*inputs), y))
    assert got.any() and torch.equal(got, expected)


def test_a_model_that_was_trained_in_fp8_can_be_frozen():
    model = nn.ModuleDict({"experts": StackedExperts(), "proj": nn.Linear(64, 64)})
    expected = freeze(copy.deepcopy(model))["experts"](*routed())
    assert frozen(freeze(deep_gemm.nn.convert(model))) == {"experts", "proj"}
    assert torch.equal(model["experts"](*routed()), expected)
