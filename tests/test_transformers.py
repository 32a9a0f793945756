"""Checkpoints go from disk to tokens on our kernels, and back to a disk that plain transformers reads."""

import copy
import math
import subprocess
import sys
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
from tests.support.tiny_models import load_plainly  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deep_gemm left .*GroupedLinear")

TOKENS = torch.randint(1, 96, (2, 9), generator=torch.Generator().manual_seed(0))
QUANTIZED = [
    ("qwen3_moe", "bfloat16"),
    ("deepseek_v3", "float32"),
    ("deepseek_v4", "float8_e8m0fnu"),
    ("deepseek_v4", "mxfp4"),
    ("gpt_oss", "mxfp4"),
]
FP8_NOISE = 0.2  # In the logits of these random models, rounding makes up to 0.13.


@pytest.fixture(autouse=True)
def norms_in_bf16(monkeypatch):
    """5.17 loads DeepSeek V4's norms in FP32, and then its own BF16 layers refuse their results."""
    if transformers.__version__.startswith("5.17."):
        model = transformers.DeepseekV4PreTrainedModel
        kept = [name for name in model._keep_in_fp32_modules_strict if "norm" not in name]
        monkeypatch.setattr(model, "_keep_in_fp32_modules_strict", kept)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def distance(model, reference):
    expected = logits(reference)
    return ((logits(model) - expected).norm() / expected.norm()).item()


def generate(model, **keywords):
    tokens = TOKENS.to(model.device)
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, do_sample=False, **keywords)


def kinds(model, kind):
    return [name for name, layer in model.named_modules() if isinstance(layer, kind)]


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


@pytest.mark.parametrize("inner", [128, 192])
def test_a_model_that_was_never_loaded_is_saved_too(inner, tmp_path):
    """transformers would read 192 rows as two blocks of 96, so such a layer must be saved as its values."""
    reference = tiny_models.build("qwen3_moe", moe_intermediate_size=inner)
    model = freeze(copy.deepcopy(reference), lambda name, layer: "layers.0.self_attn" not in name)
    model.save_pretrained(tmp_path)
    experts = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.experts.0.up_proj.weight"]
    assert experts.dtype == (torch.float8_e4m3fn if inner == 128 else torch.bfloat16)
    skipped = tiny_models.read_config(tmp_path)["quantization_config"]["modules_to_not_convert"]
    assert {"lm_head", "model.layers.0.self_attn.q_proj"} <= set(skipped)
    for (key, got), expected in zip(load_plainly(tmp_path).named_parameters(), reference.parameters(), strict=True):
        assert (got - expected).norm() <= 0.04 * expected.norm(), key


@pytest.mark.parametrize("per_expert", [True, False])
def test_freezing_a_part_is_enough_for_the_whole_to_be_saved(per_expert, tmp_path):
    reference = tiny_models.build("qwen3_moe")
    reference.save_pretrained(tmp_path / "bf16", save_original_format=per_expert)
    model = load_plainly(tmp_path / "bf16")
    freeze(model.model.layers[1])
    model.save_pretrained(tmp_path / "saved")
    assert distance(load_plainly(tmp_path / "saved"), reference) < FP8_NOISE


def test_layers_that_join_a_model_once_frozen_are_saved_with_their_scales(tmp_path):
    reference, model = tiny_models.build("qwen3_moe"), tiny_models.build("qwen3_moe")
    model.model.layers[1] = freeze(copy.deepcopy(reference.model.layers[1]))
    model.save_pretrained(tmp_path)
    assert distance(load_plainly(tmp_path), reference) < FP8_NOISE


@pytest.mark.heavy
def test_a_model_from_torch_load_is_saved_with_its_scales(tmp_path):
    reference = tiny_models.build("qwen3_moe")
    torch.save(freeze(copy.deepcopy(reference)), file := tmp_path / "model.pt")
    program = "import sys, torch, deep_gemm; torch.load(sys.argv[1], weights_only=False).save_pretrained(sys.argv[2])"
    subprocess.run([sys.executable, "-c", program, file, tmp_path], check=True)
    assert distance(load_plainly(tmp_path), reference) < FP8_NOISE


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "bf16"), ("qwen3_moe", "float32"), ("gpt_oss", "mxfp4")])
def test_stacked_experts_are_saved_so_that_they_keep_their_values(kind, format, tmp_path):
    path, values = tiny_models.write(tmp_path, kind, format)
    from_pretrained(path).save_pretrained(tmp_path / "saved", save_original_format=False, max_shard_size="300KB")
    assert distance(load_plainly(tmp_path / "saved"), load_plainly(values)) < FP8_NOISE


def test_saving_changes_no_other_model_and_takes_a_state_dict(tmp_path):
    model = tiny_models.build("qwen3_moe")
    other = type(model)(model.config)
    state = freeze(model).state_dict()
    state["model.norm.weight"] = state["model.norm.weight"] * 2
    model.save_pretrained(tmp_path / "frozen", state_dict=state)
    assert (load_plainly(tmp_path / "frozen").model.norm.weight == 2).all()
    other.save_pretrained(tmp_path / "other")
    assert "quantization_config" not in tiny_models.read_config(tmp_path / "other")


def test_a_tied_head_is_saved_as_its_values(tmp_path):
    reference = tiny_models.build("qwen3_moe", tie_word_embeddings=True)
    model = freeze(copy.deepcopy(reference))
    freeze(model.lm_head)
    model.save_pretrained(tmp_path)
    for load in load_plainly, from_pretrained:
        assert distance(load(tmp_path), reference) < FP8_NOISE


def test_a_layer_whose_name_ends_in_weight_is_saved_as_its_values(tmp_path):
    """Qwen4 has such layers, and transformers would read them back with no scales."""
    model = tiny_models.build("qwen3_moe")
    model.inject_weight = torch.nn.Linear(256, 4, bias=False)
    expected = model.inject_weight.weight.detach()
    freeze(model).save_pretrained(tmp_path)
    assert (
        load_file(tmp_path / "model.safetensors")["inject_weight.weight"] - expected
    ).norm() < 0.04 * expected.norm()


@pytest.mark.filterwarnings("ignore:deep_gemm left")
@pytest.mark.parametrize("kind", ["ergo", "hrm_text"])
def test_a_model_that_transformers_cannot_read_in_fp8_is_saved_as_its_values(kind, tmp_path):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    reference = tiny_models.build(kind)
    model = freeze(copy.deepcopy(reference))
    model.save_pretrained(tmp_path)
    assert frozen_share(model) > 0.2 and distance(load_plainly(tmp_path), reference) < FP8_NOISE


def test_experts_that_transformers_may_transpose_are_saved(tmp_path):
    text = tiny_models.build("qwen3_moe", moe_intermediate_size=64).config.to_diff_dict()
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    auto = transformers.AutoModelForImageTextToText
    reference = auto.from_config(config, dtype=torch.bfloat16)
    reference.save_pretrained(tmp_path / "bf16")
    model = from_pretrained(tmp_path / "bf16", auto_class=auto)
    assert len(kinds(model, FrozenFp8Experts)) == 2
    model.save_pretrained(tmp_path / "saved")
    assert distance(from_pretrained(tmp_path / "saved", auto_class=auto), reference) < FP8_NOISE


def test_a_sparse_config_is_completed_and_both_of_its_lists_are_kept(tmp_path):
    path, _ = tiny_models.write(tmp_path, "qwen3_moe", "float32", hidden_act="gelu")
    given = {"quant_method": "fp8", "activation_scheme": "Dynamic", "ignored_layers": ["visual"]}
    tiny_models.edit_config(path, quantization_config=given)
    with pytest.warns(UserWarning, match="activation"):
        from_pretrained(path).save_pretrained(tmp_path / "saved")
    saved = tiny_models.read_config(tmp_path / "saved")["quantization_config"]
    assert (saved["weight_block_size"], saved["activation_scheme"]) == ([128, 128], "dynamic")
    assert saved["ignored_layers"] == saved["modules_to_not_convert"]
    assert {"visual", "model.layers.0.mlp.experts"} <= set(saved["ignored_layers"])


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


def test_a_checkpoint_whose_quantized_layers_are_all_expanded_says_so_when_saved(tmp_path):
    path, values = tiny_models.write(tmp_path, "qwen3_moe", "float32", hidden_act="gelu")
    experts = {key: x for key, x in load_file(path / "model.safetensors").items() if ".experts." in key}
    tiny_models.replace_tensors(path, load_file(values / "model.safetensors") | experts)
    with pytest.warns(UserWarning, match="activation"):
        model = from_pretrained(path)
    assert frozen_share(model) == 0
    model.save_pretrained(tmp_path / "saved")
    skipped = tiny_models.read_config(tmp_path / "saved")["quantization_config"]["modules_to_not_convert"]
    assert "model.layers.0.mlp.experts" in skipped


def test_layers_frozen_beside_mxfp4_are_saved_as_their_values(tmp_path):
    path, values = tiny_models.write(tmp_path, "gpt_oss", "mxfp4")
    model = freeze(from_pretrained(path))
    assert len(kinds(model, FrozenFp8Linear)) == 8
    model.save_pretrained(tmp_path / "saved")
    assert distance(load_plainly(tmp_path / "saved"), load_plainly(values)) < FP8_NOISE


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


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "float32"), ("gpt_oss", "mxfp4")])
def test_peft_trains_lora_on_frozen_layers(kind, format, device, tmp_path):
    peft = pytest.importorskip("peft")
    path, _ = tiny_models.write(tmp_path, kind, format)
    base, tokens = freeze(from_pretrained(path, device_map=device)), TOKENS.to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 8 and trained[0].unique().numel() > 256  # It has not been through FP8.
    optimizer, losses = torch.optim.Adam(trained, 1e-2), []
    for _ in range(6):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]

    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(freeze(from_pretrained(path, device_map=device)), tmp_path / "adapter")
    assert torch.equal(logits(reloaded), logits(model))
    with pytest.raises(RuntimeError):  # The sum is no FP8 weight.
        reloaded.merge_and_unload()


@pytest.mark.parametrize("method", ["HRAConfig", "OFTConfig"])
def test_adapters_that_would_take_the_codes_for_the_weight_are_refused(method):
    peft = pytest.importorskip("peft")
    config, model = getattr(peft, method)(target_modules=["q_proj"]), freeze(tiny_models.build("qwen3_moe"))
    before = logits(model)
    with pytest.raises(InputError, match="takes only LoRA, but got peft.tuners"):
        peft.get_peft_model(model, config)
    assert torch.equal(logits(model), before)
    peft.get_peft_model(tiny_models.build("qwen3_moe"), config)  # Any other model still takes them.


def test_freeze_takes_the_layers_under_adapters_and_not_the_adapters():
    peft = pytest.importorskip("peft")
    model = freeze(peft.get_peft_model(tiny_models.build("qwen3_moe"), peft.LoraConfig(target_modules=["q_proj"])))
    frozen = kinds(model, FrozenFp8Linear)
    assert len(frozen) == 8 and sum(name.endswith("q_proj.base_layer") for name in frozen) == 2


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_parameters": ["mlp.experts.down_proj"]}])
def test_freeze_leaves_layers_whose_adapters_need_the_weight(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **options)
    reference = peft.get_peft_model(tiny_models.build("qwen3_moe"), config)
    with pytest.warns(UserWarning, match="its adapter is not plain LoRA"):
        model = freeze(copy.deepcopy(reference))
    assert kinds(model, FrozenFp8Linear) and distance(model, reference) < FP8_NOISE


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
