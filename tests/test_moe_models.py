"""The expert layers of released models, and the activations that they use."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from deep_gemm import InputError, fp8_moe
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from tests.support import moe

BF16, E8M0 = torch.bfloat16, getattr(torch, "float8_e8m0fnu", torch.float32)  # From torch 2.7 on.
# With gates that pass the limits.
LIMIT_10 = {"activation": SwiGLU(10), "gain": 15}
GPT_OSS = {"activation": SwiGLU(7, 1.702, 1), "gain": 8}

# Experts, top-k, hidden, inner, and the rest.
MODELS = {
    "deepseek_v3": (256, 8, 7168, 2048, {}),
    "deepseek_v3.2": (256, 8, 7168, 2048, {"scales": E8M0}),
    "kimi_k2": (384, 8, 7168, 2048, {}),
    "deepseek_v4_flash": (256, 6, 4096, 2048, LIMIT_10 | {"scales": E8M0}),
    "deepseek_v4_pro": (384, 6, 7168, 3072, LIMIT_10 | {"scales": E8M0}),
    "deepseek_v4.1_on_4_gpus": (384, 6, 5120, 576, LIMIT_10),
    "deepseek_v4.1_on_8_gpus": (384, 6, 5120, 288, LIMIT_10),
    "qwen3": (128, 8, 2048, 768, {"scales": BF16}),
    "qwen3_next": (512, 10, 2048, 512, {}),
    "glm_5": (256, 8, 6144, 2048, {}),
    "glm_5.3_flash": (288, 8, 4096, 2048, LIMIT_10),
    "glm_4.5_air": (128, 8, 4096, 1408, {"row_scales": True}),
    "kimi_k3": (896, 16, 3584, 3072, {"activation": SoftCappedGLU(4, 25), "gain": 25}),
    "minimax_m2.5": (256, 8, 3072, 1536, {}),
    "minimax_m3": (128, 4, 6144, 3072, GPT_OSS),
    "gpt_oss": (32, 4, 2880, 2880, GPT_OSS | {"biases": BF16}),
    "llama_4": (16, 1, 5120, 8192, {"row_scales": True, "scales": BF16, "weights_on_input": True}),
    "nemotron_3_nano": (128, 6, 2688, 1856, {"activation": ReLU2()}),
    "nemotron_3_super": (512, 22, 1024, 2688, {"activation": ReLU2()}),
    "gemma_4": (128, 8, 2816, 704, {"activation": GeGLU()}),
    "step_3.7_flash": (288, 8, 4096, 1280, {"activation": SwiGLU(7, limit_after=True), "gain": 10}),
}
ACTIVATIONS = [
    SwiGLU(),
    SwiGLU(1),
    SwiGLU(1, limit_after=True),
    SwiGLU(2, 1.702, 1),
    SoftCappedGLU(1, 3),
    GeGLU(),
    ReLU2(),
]


def shrunk(size):
    """Keeps what is left over after pairs of blocks."""
    return 256 + size % 256


def model_layer(name, tokens):
    _, top_k, hidden, inner, options = MODELS[name]
    return moe.layer("cpu", tokens, top_k, top_k + 1, shrunk(hidden), shrunk(inner), **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_cpu(name):
    moe.run(model_layer(name, 13))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_every_path(name):
    experts, top_k, hidden, inner, options = MODELS[name]
    hidden, inner, few = shrunk(hidden), shrunk(inner), top_k + 3
    for count, batches in (
        (experts, [1, 3, 8, 13, 6 * experts // top_k]),
        (few, [rows * few // top_k for rows in (16, 30, 60, 130, 300)]),
    ):
        weights = moe.weights("cuda", count, hidden, inner, **options)
        for tokens in batches:
            moe.run(weights | moe.inputs("cuda", tokens, top_k, count, hidden))


@pytest.mark.parametrize(
    ("name", "omit"),
    [
        ("deepseek_v4_flash", lambda call: {"activation": SwiGLU()}),
        ("step_3.7_flash", lambda call: {"activation": SwiGLU()}),
        ("kimi_k3", lambda call: {"activation": SoftCappedGLU(4, 1e9)}),
        ("kimi_k3", lambda call: {"activation": SoftCappedGLU(1e9, 25)}),
        ("gemma_4", lambda call: {"activation": SwiGLU()}),
        ("minimax_m3", lambda call: {"activation": SwiGLU(7, 1.702)}),
        ("minimax_m3", lambda call: {"activation": SwiGLU(7, beta=1)}),
        ("gpt_oss", lambda call: {"bias_gate_up": None}),
        ("gpt_oss", lambda call: {"bias_down": None}),
        ("gpt_oss", lambda call: {"w_gate_up": (call["w_gate_up"][0], call["w_gate_up"][1].roll(1, 1))}),
        ("llama_4", lambda call: {"w_down": (call["w_down"][0], call["w_down"][1].roll(1, 1))}),
        ("llama_4", lambda call: {"weights_on_input": False}),
    ],
)
def test_the_check_sees_what_a_layer_leaves_out(name, omit):
    call = model_layer(name, 3)
    with pytest.raises(AssertionError, match="off by"):
        moe.check(fp8_moe(**call | omit(call)), call)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("tokens", [2, 40, 300])
def test_each_activation_with_biases_and_row_scales(device, activation, tokens):
    """Limits are small here, where it matters whether they come before the sigmoid or after it."""
    options = {"biases": torch.float32, "row_scales": True, "dtype": torch.float16}
    moe.run(moe.layer(device, tokens, hidden=160, inner=224, activation=activation, **options))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_an_activation_is_a_frozen_value_that_computes_its_formula(activation):
    product = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)) * 4
    torch.testing.assert_close(activation(*product.chunk(1 + activation.gated, 1)), moe.formula(activation, product))
    assert {pickle.loads(pickle.dumps(activation)), dataclasses.replace(activation)} == {activation}
    assert ACTIVATIONS.count(activation) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        activation.limit = 3


def test_constants_may_come_from_numpy():
    call = moe.layer("cpu", 3)
    assert torch.equal(*(fp8_moe(**call, activation=SwiGLU(limit)) for limit in (np.float32(2), 2)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SwiGLU(0), InputError, "SwiGLU: `limit` is 0"),
        (lambda: SwiGLU(-7), InputError, "`limit` is -7"),
        (lambda: SwiGLU(torch.nan), InputError, "`limit` is nan"),
        (lambda: SwiGLU("7"), TypeError, "`limit` is str"),
        (lambda: SwiGLU(alpha=torch.inf), InputError, "`alpha` is inf"),
        (lambda: SwiGLU(beta=None), TypeError, "`beta` is NoneType"),
        (lambda: SwiGLU(7, limit_after="no"), TypeError, "`limit_after` is str"),
        (lambda: SoftCappedGLU(0, 25), InputError, "SoftCappedGLU: `gate_cap` is 0"),
        (lambda: SoftCappedGLU(4, torch.inf), InputError, "`up_cap` is inf"),
    ],
)
def test_a_bad_constant_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
