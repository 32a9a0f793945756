"""Tiny checkpoints in their published formats, and ways to compare them. None of it uses the code under test."""

import json
import re

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TOKENS = torch.randint(1, 96, (2, 9), generator=torch.Generator().manual_seed(0))
FP8_NOISE = 0.2  # In the logits of these random models, rounding makes up to 0.13.

# Every token takes every expert, with weights of its own: a choice between close scores would magnify any rounding.
_SHARED = {"vocab_size": 96, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
_SHARED |= {"num_experts_per_tok": 4, "initializer_range": 0.05, "eos_token_id": None, "pad_token_id": 0}
_SIZES = {
    "qwen3_moe": {"num_key_value_heads": 2, "head_dim": 64, "num_experts": 4, "moe_intermediate_size": 128},
    "deepseek_v3": {"num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 64, "qk_rope_head_dim": 32}
    | {"qk_nope_head_dim": 32, "v_head_dim": 32, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "intermediate_size": 256, "moe_intermediate_size": 64},
    "deepseek_v4": {"head_dim": 128, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128, "n_routed_experts": 4}
    | {"moe_intermediate_size": 128, "index_n_heads": 2, "index_head_dim": 32, "swiglu_limit": 1.0}
    | {"mlp_layer_types": ["moe", "moe"], "layer_types": ["sliding_attention", "compressed_sparse_attention"]},
    "ergo": {"num_key_value_heads": 2, "first_dense_intermediate_size": 256, "shared_intermediate_size": 128}
    | {"num_experts": 4, "moe_intermediate_size": 128},
    "hrm_text": {"head_dim": 64, "intermediate_size": 128},
    "gpt_oss": {"num_key_value_heads": 2, "head_dim": 64, "num_local_experts": 4, "intermediate_size": 96},
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_LINEAR = r"(_proj(_with_mqa)?|\.w[123]|(?<!indexer)\.wq_[ab]|attn\.wkv|\.wo_[ab])\.weight$"


def build(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | _SIZES[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(0, 0.3)
    return model


def write(folder, kind, format, **changes):
    """Writes `folder / "quantized"`, and the same values in BF16 to `folder / "values"`.

    `format` is "bf16", "mxfp4", or the dtype of the scales of block FP8.
    """
    model, values, quantized = build(kind, **changes), folder / "values", folder / "quantized"
    for path in values, quantized:
        model.save_pretrained(path)
    if format == "bf16":
        return quantized, values
    plain, packed = load_file(values / "model.safetensors"), {}
    for key, weight in plain.items():
        scales_key = key.removesuffix("weight") + "scale" if kind == "deepseek_v4" else f"{key}_scale_inv"
        if kind == "gpt_oss":
            if key.endswith("_proj"):
                codes, packed[f"{key}_scales"], exact = _mxfp4(weight.mT.shape)
                packed[f"{key}_blocks"], plain[key] = codes.unflatten(-1, (-1, 16)), exact.mT.contiguous()
                continue
        elif format == "mxfp4" and ".experts." in key:
            codes, scales, plain[key] = _mxfp4(weight.shape)
            packed[key], packed[scales_key] = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
            continue
        elif re.search(_LINEAR, key):
            packed[key], packed[scales_key], plain[key] = _fp8(
                weight, "float8_e8m0fnu" if format == "mxfp4" else format
            )
            continue
        packed[key] = weight
    for path, tensors in (values, plain), (quantized, packed):
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    if kind == "gpt_oss":
        edit_config(quantized, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    elif format == "mxfp4":
        edit_config(quantized, quantization_config=_FP8 | {"scale_fmt": "ue8m0"}, expert_dtype="fp4")
    else:
        edit_config(quantized, quantization_config=_FP8 | ({"scale_fmt": "ue8m0"} if "e8m0" in format else {}))
    return quantized, values


def replace_tensors(path, tensors):
    """They may be views of the file that they replace."""
    save_file({key: x.clone() for key, x in tensors.items()}, path / "model.safetensors", {"format": "pt"})


def read_config(path):
    return json.loads((path / "config.json").read_text())


def edit_config(path, **changes):
    (path / "config.json").write_text(json.dumps(read_config(path) | changes))


def load_plainly(path, **keywords):
    """With transformers alone, which then needs no kernel. Every tensor must find its place."""
    if source := read_config(path).get("quantization_config"):
        kind = transformers.Mxfp4Config if source["quant_method"] == "mxfp4" else transformers.FineGrainedFP8Config
        keywords["quantization_config"] = kind(dequantize=True)
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.bfloat16, use_kernels=False, output_loading_info=True, **keywords
    )
    assert not any(problems.values()), problems
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def distance(model, reference):
    expected = logits(reference)
    return ((logits(model) - expected).norm() / expected.norm()).item()


def kinds(model, kind):
    return [name for name, layer in model.named_modules() if isinstance(layer, kind)]


def _fp8(weight, scale_dtype):
    """Neighbouring blocks get different scales, so that a mix-up shows."""
    n, k = weight.shape
    largest = F.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0]
    scales = largest / 448 * 2.0 ** torch.randint(1, 5, largest.shape)
    scales = scales.to(getattr(torch, scale_dtype))
    factors = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    data = (weight / factors).to(torch.float8_e4m3fn)
    return data, scales, (data.float() * factors).bfloat16()


def _mxfp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    scales = torch.randint(119, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    values = E2M1[codes.long()] * (scales - 127.0).exp2().repeat_interleave(32, -1)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales, values.bfloat16()
