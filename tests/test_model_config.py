"""Weight shapes from Hugging Face configs."""

import json

import pytest

from deep_gemm.cli.model_config import read_model
from deep_gemm.errors import InputError

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_235B = {
    "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 64, "num_key_value_heads": 4,
    "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536, "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
QWEN3_NEXT = {
    "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "num_experts": 512,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
DEEPSEEK_V3 = {
    "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256,
    "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3, "moe_layer_freq": 1,
}  # fmt: skip


@pytest.fixture
def read(tmp_path):
    def read(config, tensor_parallel=1, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return read_model(tmp_path, tensor_parallel)

    return read


def test_llama_fused_and_apart(read):
    weights = read(LLAMA_8B)
    assert weights.dense == [(1024, 4096), (4096, 4096), (4096, 14336), (6144, 4096), (14336, 4096), (28672, 4096)]
    assert weights.experts == []
    assert {(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)} <= set(read(LLAMA_8B, 2).dense)


def test_qwen_moe_copies_key_heads_and_splits_experts_only_at_scale_blocks(read):
    weights = read(QWEN3_235B, 8)
    assert weights.dense == [(128, 4096), (1024, 4096), (1280, 4096), (4096, 1024)]
    assert weights.experts == [(16, 3072, 4096), (16, 4096, 1536)]
    assert {(128, 768, 4096), (128, 4096, 384)} <= set(read(QWEN3_235B, 4).experts)
    assert (4096, 12288) in read(QWEN3_235B | {"mlp_only_layers": [0]}).dense


def test_qwen_with_gated_and_linear_attention_and_a_shared_expert(read):
    assert {(9216, 2048), (12288, 2048), (2048, 4096), (1024, 2048), (2048, 512)} <= set(read(QWEN3_NEXT).dense)


def test_deepseek(read):
    attention = {(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384)}
    assert attention | {(36864, 7168), (4096, 7168), (7168, 2048)} <= set(read(DEEPSEEK_V3).dense)
    split = read(DEEPSEEK_V3, 8)
    assert {(2112, 7168), (3072, 1536), (4096, 512), (4608, 7168), (7168, 2304), (512, 7168)} <= set(split.dense)
    assert split.experts == [(32, 4096, 7168), (32, 7168, 2048), (256, 512, 7168), (256, 7168, 256)]
    assert (24576, 7168) in read(DEEPSEEK_V3 | {"q_lora_rank": None}).dense
    assert (8192, 1536) in read(DEEPSEEK_V3 | {"index_n_heads": 64, "index_head_dim": 128}, 8).dense


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(read, encoding):
    assert read(LLAMA_8B, encoding=encoding) == read(LLAMA_8B)


def test_a_nested_text_config(read):
    assert read({"hidden_size": 1280, "vision_config": {}, "text_config": LLAMA_8B}) == read(LLAMA_8B)


@pytest.mark.parametrize(
    ("config", "tensor_parallel", "words"),
    [
        ({"model_type": "gpt2", "n_embd": 768}, 1, "gpt2.* has no `hidden_size`"),
        (LLAMA_8B | {"intermediate_size": None}, 1, "has no `intermediate_size`"),
        (DEEPSEEK_V3 | {"v_head_dim": None}, 1, "has no `v_head_dim`"),
        (LLAMA_8B | {"hidden_size": "4096"}, 1, "`hidden_size` is '4096'"),
        (LLAMA_8B, 3, "`num_attention_heads` gives 32, which --tp 3 does not divide"),
        ([LLAMA_8B], 1, "holds a list"),
    ],
)
def test_errors_name_the_field(read, config, tensor_parallel, words):
    with pytest.raises(InputError, match=words):
        read(config, tensor_parallel)


def test_a_file_that_is_not_json(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"\x80\x81")
    with pytest.raises(InputError, match="is not JSON"):
        read_model(tmp_path / "model.safetensors")
