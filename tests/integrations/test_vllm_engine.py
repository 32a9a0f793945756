"""A whole vLLM engine on a tiny random checkpoint, against transformers in FP32."""

import pytest
import torch

pytest.importorskip("vllm")

import transformers
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

from tests.integrations import support

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]

VOCABULARY, HIDDEN, INNER, EXPERTS = 256, 256, 128, 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 1, "max_position_embeddings": 128}
# Every token takes every expert, so that rounding cannot change the routing.
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "num_experts_per_tok": EXPERTS}


def quantized(weights, *shape):
    return [tensor.cpu() for tensor in weights(*shape)]


def qwen3_moe():
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=EXPERTS, moe_intermediate_size=INNER, norm_topk_prob=True)
    model, tensors = transformers.Qwen3MoeForCausalLM(config), {}
    for name, parameter in model.state_dict().items():
        if name.endswith("_proj.weight"):
            tensors[name], tensors[f"{name}_scale_inv"], values = quantized(support.block_fp8, *parameter.shape)
            parameter.copy_(values / 4)  # Attention must not drown the experts.
            tensors[f"{name}_scale_inv"] /= 4
        elif ".experts." in name:
            data, scales, values = quantized(support.block_fp8, *parameter.shape)
            parameter.copy_(values)
            prefix, fused = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            for suffix, tensor in ("weight", data), ("weight_scale_inv", scales):
                for expert in range(EXPERTS):
                    for part, rows in zip(parts, tensor[expert].chunk(len(parts)), strict=True):
                        tensors[f"{prefix}.{expert}.{part}.{suffix}"] = rows.clone()
        else:
            tensors[name] = parameter.bfloat16()
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return model, tensors, quantization | {"modules_to_not_convert": ["model.layers.0.mlp.gate"]}


def gpt_oss():
    config = transformers.GptOssConfig(**SIZES, num_local_experts=EXPERTS, intermediate_size=160)
    model, tensors = transformers.GptOssForCausalLM(config), {}
    for name, parameter in model.state_dict().items():
        if name.endswith("_proj"):
            codes, tensors[f"{name}_scales"], values = quantized(support.mxfp4, *parameter.mT.shape)
            tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
            parameter.copy_(values.mT)
        else:
            tensors[name] = (parameter.normal_() if name.endswith("_proj_bias") else parameter).bfloat16()
    return model, tensors, {"quant_method": "mxfp4"}


MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2]}},
    "compiled": {"compilation_config": {"cudagraph_capture_sizes": [1, 2]}},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [qwen3_moe, gpt_oss])
def test_an_engine_goes_from_a_checkpoint_to_tokens(tmp_path, monkeypatch, log, make, mode):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    model, tensors, quantization = make()
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.update({"quantization_config": quantization, "architectures": [type(model).__name__]})
    model.config.save_pretrained(tmp_path)

    limits = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 128, "max_logprobs": VOCABULARY}
    memory = {"kv_cache_memory_bytes": 2**22, "gpu_memory_utilization": 0.05}
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "attention_backend": "TRITON_ATTN"}
    prompt = torch.randint(VOCABULARY, (40,)).tolist()
    try:
        with support.spy_on_fp8_moe() as spy:
            engine = LLMEngine.from_engine_args(EngineArgs(str(tmp_path), **limits, **memory, **options, **MODES[mode]))
            sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=VOCABULARY, detokenize=False)
            engine.add_request("request", {"prompt_token_ids": prompt}, sampling)
            results = []
            while engine.has_unfinished_requests():
                results += engine.step()
        engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()

    (output,) = results[-1].outputs
    got = torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs])
    with torch.no_grad():
        logits = model.eval()(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, -4:]
    assert spy.called
    assert support.error(got - got.mean(-1, keepdim=True), logits - logits.mean(-1, keepdim=True)) < 0.2
