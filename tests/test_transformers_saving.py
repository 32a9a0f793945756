"""`save_pretrained` writes frozen layers so that plain transformers reads their values back."""

import copy
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402

from deep_gemm.integrations.transformers import from_pretrained  # noqa: E402
from deep_gemm.nn import FrozenFp8Experts, FrozenFp8Linear, freeze, frozen_share  # noqa: E402
from tests.support import tiny_models  # noqa: E402
from tests.support.tiny_models import FP8_NOISE, distance, kinds, load_plainly  # noqa: E402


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
