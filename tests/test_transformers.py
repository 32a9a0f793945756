"""Checkpoints go from disk to tokens on our kernels, and back to a disk that plain transformers reads."""

import math
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402

from deep_gemm.errors import InputError  # noqa: E402
from deep_gemm.integrations.transformers import from_pretrained  # noqa: E402
from deep_gemm.nn import FrozenFp8Experts, FrozenFp8Linear, freeze, frozen_share  # noqa: E402
from tests.stub_driver import fake_hopper  # noqa: E402
from tests.support import tiny_models  # noqa: E402
from tests.support.tiny_models import FP8_NOISE, TOKENS, distance, kinds, load_plainly, logits  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deep_gemm left .*GroupedLinear")

QUANTIZED = [
    ("qwen3_moe", "bfloat16"),
    ("deepseek_v3", "float32"),
    ("deepseek_v4", "float8_e8m0fnu"),
    ("deepseek_v4", "mxfp4"),
    ("gpt_oss", "mxfp4"),
]


@pytest.fixture(autouse=True)
def norms_in_bf16(monkeypatch):
    """5.17 loads DeepSeek V4's norms in FP32, and then its own BF16 layers refuse their results."""
    if transformers.__version__.startswith("5.17."):
        model = transformers.DeepseekV4PreTrainedModel
        kept = [name for name in model._keep_in_fp32_modules_strict if "norm" not in name]
        monkeypatch.setattr(model, "_keep_in_fp32_modules_strict", kept)


def generate(model, **keywords):
    tokens = TOKENS.to(model.device)
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, do_sample=False, **keywords)


def tensors_in(path):
    """Without DeepSeek V4's grouped projection, which becomes BF16. 5.17 writes its scales' long names."""
    tensors = load_file(path / "model.safetensors").items()
    if transformers.__version__.startswith("5.17."):
        tensors = [(key.replace(".weight_scale_inv", ".scale"), tensor) for key, tensor in tensors]
    return {key: tensor for key, tensor in tensors if ".wo_a." not in key}


def assert_same_weights(model, reference):
    got, expected = model.state_dict(), reference.state_dict()
    assert got.keys() == expected.keys()
    for key in expected:
        torch.testing.assert_close(got[key].float(), expected[key].float(), rtol=2**-7, atol=0, msg=key)


@pytest.mark.parametrize(("kind", "format"), QUANTIZED)
def test_a_quantized_checkpoint_runs_and_is_saved_as_it_came(kind, format, device, tmp_path):
    path, values = tiny_models.write(tmp_path, kind, format)
    model, reference = from_pretrained(path, device_map=device), load_plainly(values)
    assert len(kinds(model, FrozenFp8Experts)) == (1 if kind == "deepseek_v3" else 2)
    assert bool(kinds(model, FrozenFp8Linear)) == (kind != "gpt_oss") and frozen_share(model) > 0.6
    assert distance(model, reference) < FP8_NOISE
    assert generate(model).shape == (2, 12)

    model.save_pretrained(saved := tmp_path / "saved")
    before, after = tensors_in(path), tensors_in(saved)
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert tensor.element_size() > 1 or after[key].dtype == tensor.dtype, key
        assert torch.equal(after[key].float(), tensor.float()), key
    assert_same_weights(load_plainly(saved), reference)
    assert torch.equal(logits(from_pretrained(saved, device_map=device)), logits(model))


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "deepseek_v4", "gpt_oss"])
def test_a_bf16_checkpoint_is_frozen_and_saved_in_block_fp8(kind, device, tmp_path, caplog):
    path, _ = tiny_models.write(tmp_path, kind, "bf16")
    model, reference = from_pretrained(path, device_map=device), load_plainly(path)
    assert kinds(model, FrozenFp8Experts) and type(model.lm_head) is torch.nn.Linear
    assert frozen_share(model) > 0.75 and f"runs {frozen_share(model):.1%} of the parameters" in caplog.text
    assert distance(model, reference) < FP8_NOISE
    assert generate(model).shape == (2, 12)

    model.save_pretrained(saved := tmp_path / "saved")
    assert tiny_models.read_config(saved)["quantization_config"]["quant_method"] == "fp8"
    assert distance(load_plainly(saved), reference) < FP8_NOISE
    reloaded = from_pretrained(saved, device_map=device)
    if kind == "gpt_oss":  # Block FP8 has no place for its experts' biases, so those experts were saved in BF16.
        assert not kinds(reloaded, FrozenFp8Experts) and distance(reloaded, reference) < FP8_NOISE
    else:
        assert torch.equal(logits(reloaded), logits(model))


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8"}])
def test_an_expanded_checkpoint_is_frozen_whatever_is_left_over(config, tmp_path):
    path, values = tiny_models.write(tmp_path, "qwen3_moe", "float32")
    reference = load_plainly(values)
    tensors = load_file(path / "model.safetensors") | load_file(values / "model.safetensors")
    tiny_models.replace_tensors(path, tensors)
    tiny_models.edit_config(path, quantization_config=config)
    model = from_pretrained(path)
    assert frozen_share(model) > 0.9 and distance(model, reference) < FP8_NOISE


@pytest.mark.parametrize("lacks", ["config", "dtype"])
def test_codes_are_not_taken_for_weights(lacks, tmp_path):
    path, _ = tiny_models.write(tmp_path, "qwen3_moe", "float32")
    if lacks == "config":
        tiny_models.edit_config(path, quantization_config=None)
    else:
        tiny_models.replace_tensors(path, {key: x.float() for key, x in load_file(path / "model.safetensors").items()})
    with pytest.raises(InputError, match="scale_inv` would be ignored"):
        from_pretrained(path)


@pytest.mark.parametrize(
    ("name", "cause"), [("_scale_inv", r"has shape \(\), but blocks of 128x128"), ("_scale", "for each of its blocks")]
)
def test_a_scale_for_each_tensor_is_refused(name, cause, tmp_path):
    path, _ = tiny_models.write(tmp_path, "qwen3_moe", "float32")
    tensors = load_file(path / "model.safetensors").items()
    tiny_models.replace_tensors(
        path, {k.replace("_scale_inv", name): x.max() if "_inv" in k else x for k, x in tensors}
    )
    tiny_models.edit_config(path, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    with pytest.raises(InputError, match=cause):
        from_pretrained(path)


def test_gate_and_up_rows_each_start_a_block(tmp_path):
    path, values = tiny_models.write(tmp_path, "qwen3_moe", "float32", moe_intermediate_size=160)
    assert distance(from_pretrained(path), load_plainly(values)) < FP8_NOISE


@pytest.mark.parametrize("format", ["bf16", "float32"])
def test_experts_with_an_unknown_activation_keep_their_own_code(format, tmp_path):
    path, values = tiny_models.write(tmp_path, "qwen3_moe", format, hidden_act="gelu", moe_intermediate_size=160)
    with pytest.warns(UserWarning, match=r"activation that is none of .* \(model.layers.0.mlp.experts, "):
        model = from_pretrained(path)
    assert not kinds(model, FrozenFp8Experts) and len(kinds(model, FrozenFp8Linear)) == 8
    reference = load_plainly(values)
    assert_same_weights(model.model.layers[0].mlp, reference.model.layers[0].mlp)
    model.save_pretrained(tmp_path / "saved")
    assert distance(load_plainly(tmp_path / "saved"), reference) < FP8_NOISE


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "float32"), ("gpt_oss", "mxfp4")])
def test_generate_compiles_to_one_graph(kind, format, device, tmp_path):
    model = from_pretrained(tiny_models.write(tmp_path, kind, format)[0], device_map=device)
    expected = generate(model, cache_implementation="static", disable_compile=True)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    assert torch.equal(generate(model, cache_implementation="static", compile_config=config), expected)
    assert graphs and all("fp8_moe" in code for code in graphs)


@pytest.mark.parametrize(("kind", "format"), [("deepseek_v3", "bf16"), *QUANTIZED[-2:]])
def test_the_launcher_takes_what_a_model_gives_it(kind, format, tmp_path):
    model = from_pretrained(tiny_models.write(tmp_path, kind, format)[0])
    layer = model.get_submodule(kinds(model, FrozenFp8Experts)[0])
    calls = []
    layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    logits(model)
    with fake_hopper() as driver, torch.no_grad():
        layer(*calls[0])
    assert len(driver.launches) >= 2


def test_keywords_reach_the_config_and_the_model(tmp_path):
    path, values = tiny_models.write(tmp_path, "qwen3_moe", "float32")
    keywords = {"dtype": torch.float32, "attn_implementation": "eager", "use_cache": False, "local_files_only": True}
    model, problems = from_pretrained(path, output_loading_info=True, **keywords)
    assert not any(problems.values()) and model.dtype == torch.float32
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert distance(model, load_plainly(values)) < FP8_NOISE
    config = transformers.AutoConfig.from_pretrained(path)
    assert kinds(from_pretrained(path, config=config, auto_class=transformers.AutoModel), FrozenFp8Experts)
    assert config.quantization_config["quant_method"] == "fp8"


def test_what_cannot_run_is_refused_with_its_cause(tmp_path):
    path, _ = tiny_models.write(tmp_path, "qwen3_moe", "float32")
    offloaded = {"model": "cpu", "lm_head": "disk"}
    for cause, keywords in {"tp_plan": {"tp_plan": "auto"}, "offloaded": {"device_map": offloaded}}.items():
        with pytest.raises(InputError, match=cause):
            from_pretrained(path, **keywords)

    tensors = load_file(path / "model.safetensors").items()
    tiny_models.replace_tensors(path, {key: x for key, x in tensors if "1.self_attn.v_proj.weight_" not in key})
    with pytest.raises(InputError, match="layers.1.self_attn.v_proj.weight_scale_inv"):
        from_pretrained(path)

    for key, value in ("quant_method", "awq"), ("activation_scheme", "static"), ("weight_block_size", None):
        tiny_models.edit_config(path, quantization_config={"quant_method": "fp8", key: value})
        with pytest.raises(InputError, match=f"`{key}` is {value!r}"):
            from_pretrained(path)


@pytest.mark.heavy
def test_a_real_model_keeps_its_perplexity(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    turns = (Path(__file__).parent / "support/conversation.txt").read_text().split("\n\n")
    chat = [{"role": ("user", "assistant")[i % 2], "content": " ".join(turn.split())} for i, turn in enumerate(turns)]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]

    @torch.no_grad()
    def perplexity(model):
        return math.exp(model(tokens, labels=tokens).loss)

    before = perplexity(model)
    assert frozen_share(freeze(model)) > 0.78
    assert perplexity(model) == pytest.approx(before, rel=0.02)
    model.save_pretrained(tmp_path)
    assert perplexity(load_plainly(tmp_path).float()) == pytest.approx(before, rel=0.02)
