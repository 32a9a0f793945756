"""`precompile --model`: the families that a Hugging Face config asks for, and that they cover serving."""

import dataclasses
import json

import pytest
import torch

from deep_gemm import cli, jit
from deep_gemm.cli.model_config import unused_families
from deep_gemm.errors import InputError
from deep_gemm.jit import choice, toolchain
from deep_gemm.nn import FrozenFp8Linear
from tests import test_planning as calls
from tests.stub_driver import fake_hopper
from tests.support.cases import Dense
from tests.support.mxfp4_cases import Experts

SIZES = {"hidden_size": 4096, "num_hidden_layers": 32}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 14336, "num_attention_heads": 32}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
FINE_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
DEEPSEEK_V3 = SIZES | BLOCK_FP8 | {"model_type": "deepseek_v3", "n_routed_experts": 256, "moe_layer_freq": 1}
DEEPSEEK_V4 = DEEPSEEK_V3 | {"model_type": "deepseek_v4", "index_topk": 512, "hc_mult": 4, "compress_ratios": [4, 128]}
FOUR_BITS = {"quantization_config": {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}}}}
LLAMA_4 = {
    "model_type": "llama4",
    "image_token_index": 200092,
    "text_config": SIZES | {"model_type": "llama4_text", "num_local_experts": 16, "moe_layers": [1, 3]},
    "quantization_config": {"config_groups": {"group_0": {"weights": {"block_structure": [128, 128]}}}},
}

OPTIONAL = {"fp8_per_row", "fp8_32x32", "experts", "mxfp4", "logits", "prenorm"}
# Each config, and those of the optional families that it needs.
MODELS = {
    "BF16": (LLAMA | {"num_experts": 0, "quantization_config": None}, set()),
    "block FP8": (LLAMA | BLOCK_FP8, {"fp8_per_row"}),
    "another quantisation": (LLAMA | {"quantization_config": {"quant_method": "mxfp8"}}, {"fp8_per_row", "fp8_32x32"}),
    "Qwen MoE": (SIZES | {"model_type": "qwen3_moe", "num_experts": 128}, {"experts"}),
    "a list of MoE layers": (DEEPSEEK_V3 | {"moe_layer_freq": [0, 1, 1]}, {"fp8_per_row", "experts"}),
    "DeepSeek V3.2": (DEEPSEEK_V3 | {"index_n_heads": 64}, {"fp8_per_row", "experts", "logits"}),
    "DeepSeek V4": (DEEPSEEK_V4 | {"expert_dtype": "fp4"}, OPTIONAL - {"fp8_32x32"}),
    "DeepSeek V4 with the default experts": (DEEPSEEK_V4, OPTIONAL - {"fp8_32x32"}),
    "DeepSeek V4 with FP8 experts": (DEEPSEEK_V4 | {"expert_dtype": "fp8"}, OPTIONAL - {"fp8_32x32", "mxfp4"}),
    "4 bits": (DEEPSEEK_V3 | FOUR_BITS, OPTIONAL - {"logits", "prenorm"}),
    "32x32 blocks": (DEEPSEEK_V4 | FINE_BLOCKS, OPTIONAL),
    "Llama 4": (LLAMA_4, {"fp8_per_row", "experts"}),
    "nested, with defaults": ({"model_type": "llava", "text_config": {"model_type": "mixtral"}}, OPTIONAL),
    "nested, with sizes": ({"model_type": "llava", "text_config": SIZES | {"model_type": "mixtral"}}, {"experts"}),
    "unknown": (SIZES | {"model_type": "new"}, OPTIONAL),
    "GPT-2": ({"model_type": "gpt2", "n_embd": 768}, OPTIONAL),
}


@pytest.fixture
def save(tmp_path):
    def save(config, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return tmp_path

    return save


@pytest.mark.parametrize(("config", "needed"), MODELS.values(), ids=MODELS)
def test_only_what_a_config_rules_out_is_left_out(save, config, needed):
    assert unused_families(save(config)) == OPTIONAL - needed


def test_fields_that_are_left_to_the_defaults_of_transformers_count(save):
    configs = pytest.importorskip("transformers").CONFIG_MAPPING
    lost = {}
    for model_type in configs.keys():  # noqa: SIM118 (iterating over it directly is not lazy)
        short = SIZES | {"model_type": model_type}
        if unused := unused_families(save(short)):
            fields = dataclasses.fields(configs[model_type])
            defaults = {field.name: field.default for field in fields if isinstance(field.default, int)}
            lost[model_type] = unused - unused_families(save(defaults | short))
    assert len(lost) > 40
    assert {model_type: families for model_type, families in lost.items() if families} == {}


def test_a_quantisation_in_a_file_of_its_own_counts(save):
    (save(LLAMA) / "hf_quant_config.json").touch()
    assert unused_families(save(LLAMA)) == {"experts", "logits", "prenorm"}


def layer(m, n, k, side):
    weight = torch.zeros(n, k, dtype=torch.float8_e4m3fn)
    FrozenFp8Linear(weight, torch.ones(-(-n // side), k // side))(torch.zeros(m, k, dtype=torch.bfloat16))


def serve(needed):
    """Decode and prefill, by every kind of call that a server of such a model makes."""
    for m in 1, 24, 200, 3000:
        for n, k in (576, 1024), (2052, 256):
            layer(m, n, k, 128)
            calls.dense(m, n, k, operands="bf16").run()
            if "fp8_32x32" in needed:
                layer(m, n, k, 32)
            if "fp8_per_row" in needed:
                calls.dense(m, n, k, block_n=1).run()
    steps = [calls.cast("per_block_cast_to_fp8"), calls.packing(False), calls.per_head("bhd,hdr->bhr", "fp8")]
    steps += [
        calls.CALLS[name]() for name in ("skip_head_mid", "per_head-bhr,hdr->bhd-fp8", "per_head-bhr,hdr->bhd-bf16")
    ]
    if "experts" in needed:
        steps += [calls.moe(1), calls.moe(300), calls.swiglu("masked")]
        for operands in "fp8", "bf16":
            steps += [calls.contiguous("row_ids", operands), calls.masked(operands)]
    if "mxfp4" in needed:
        for tokens in 1, 12, 40, 3000:
            Experts("cpu", tokens).launch()
            Dense("cpu", tokens, 256, 256).in_mxfp4().launch()
    if "logits" in needed:
        steps += [calls.dense_logits(), calls.paged_logits()]
    if "prenorm" in needed:
        steps += [calls.prenorm(16, 4), calls.prenorm(1000, None)]
    for step in steps:
        step.run()


@pytest.mark.parametrize("name", ["BF16", "Qwen MoE", "a list of MoE layers", "DeepSeek V4", "32x32 blocks", "Llama 4"])
def test_serving_asks_only_for_kernels_that_were_built(save, monkeypatch, name):
    config, needed = MODELS[name]
    built = []
    monkeypatch.setattr(jit, "build_all", lambda specs, jobs, on_done: built.extend(specs) or [])
    monkeypatch.setattr(choice, "require", lambda: toolchain.Toolchain("nvcc", "nvcc", (13, 0)))
    assert cli.main(["precompile", "--model", str(save(config)), "--tp", "8", "--max-m", "16"]) == 0
    with fake_hopper() as driver:
        serve(needed)
    launched = {launch.spec for launch in driver.launches}
    assert len(launched) > 8
    assert [spec.name for spec in launched - set(built)] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(save, encoding):
    assert unused_families(save(LLAMA, encoding)) == OPTIONAL


def test_a_file_that_is_no_config(save, tmp_path):
    with pytest.raises(InputError, match="Qwen/Qwen3-8B does not exist.*on this machine"):
        unused_families(tmp_path / "Qwen/Qwen3-8B")
    with pytest.raises(InputError, match="holds a list"):
        unused_families(save([LLAMA]))
    (tmp_path / "model.safetensors").write_bytes(b"\x80\x81")
    with pytest.raises(InputError, match="is not JSON"):
        unused_families(tmp_path / "model.safetensors")
