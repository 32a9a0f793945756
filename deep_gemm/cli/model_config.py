"""The shapes of a model's weights, from its Hugging Face config.

A family is told by its fields and not by its name, so fine-tunes and relatives work too. Servers fuse projections that
transformers keeps apart, and split experts in either of two ways, so every such variant is listed.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deep_gemm.errors import InputError

_EXPERT_COUNT_FIELDS = ("n_routed_experts", "num_experts", "num_local_experts")


@dataclass(frozen=True)
class Weights:
    """What one GPU holds."""

    dense: list[tuple[int, int]]  # N, K.
    experts: list[tuple[int, int, int]]  # Groups, N, K.


def read_model(path: Path, tensor_parallel: int = 1) -> Weights:
    config = _Config(path / "config.json" if path.is_dir() else path, tensor_parallel)
    attention = _latent_attention if config.optional("kv_lora_rank") else _attention
    dense = {*attention(config), *_linear_attention(config), *_feed_forward(config)}
    return Weights(sorted(dense), sorted(set(_routed_experts(config))))


class _Config:
    def __init__(self, path: Path, tensor_parallel: int) -> None:
        self.path, self.tensor_parallel = path, tensor_parallel
        try:
            fields = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark is understood.
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InputError(f"{path} holds a {type(fields).__name__}, but a config is a JSON object")
        self.fields: dict[str, Any] = fields
        while isinstance(nested := self.fields.get("text_config"), dict):
            self.fields = nested
        self.hidden = self.required("hidden_size")

    def optional(self, name: str) -> int:
        """Zero if the field is absent or null."""
        value = self.fields.get(name)
        if value is not None and (type(value) is not int or value < 0):
            raise InputError(f"{self.path}: `{name}` is {value!r}, but should be a whole number")
        return value or 0

    def required(self, name: str) -> int:
        if value := self.optional(name):
            return value
        raise InputError(
            f"{self.path} (model type {self.fields.get('model_type', 'not given')}) has no `{name}`, so it is not of "
            "the Llama, Qwen, Qwen-MoE or DeepSeek families. Give its weights as --shape N K instead"
        )

    def share(self, name: str, times: int = 1) -> int:
        """One GPU's part of a size."""
        size = self.required(name) * times
        if size % self.tensor_parallel:
            raise InputError(f"{self.path}: `{name}` gives {size}, which --tp {self.tensor_parallel} does not divide")
        return size // self.tensor_parallel

    @property
    def experts(self) -> int:
        return max(map(self.optional, _EXPERT_COUNT_FIELDS))


def _attention(config: _Config) -> Iterator[tuple[int, int]]:
    heads = config.required("num_attention_heads")
    head_size = config.optional("head_dim") or config.hidden // heads
    output = config.share("num_attention_heads") * head_size
    # With fewer key heads than GPUs, each GPU keeps a copy of one.
    key = max(1, (config.optional("num_key_value_heads") or heads) // config.tensor_parallel) * head_size
    gated = config.fields.get("attn_output_gate", "linear_num_value_heads" in config.fields)
    query = 2 * output if gated else output
    yield from ((n, config.hidden) for n in (query, key, query + 2 * key))
    yield config.hidden, output


def _latent_attention(config: _Config) -> Iterator[tuple[int, int]]:
    """DeepSeek's. The projections down to the latent sizes are whole on every GPU."""
    heads = config.share("num_attention_heads")
    query_rank, key_rank = config.optional("q_lora_rank"), config.required("kv_lora_rank")
    plain, rotary, value = map(config.required, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    yield key_rank + rotary, config.hidden
    if query_rank:
        yield from ((n, config.hidden) for n in (query_rank, query_rank + key_rank + rotary))
    yield heads * (plain + rotary), query_rank or config.hidden
    yield heads * (plain + value), key_rank
    yield config.hidden, heads * value
    if index_heads := config.optional("index_n_heads"):
        yield index_heads * config.required("index_head_dim"), query_rank or config.hidden
        yield config.required("index_head_dim"), config.hidden


def _linear_attention(config: _Config) -> Iterator[tuple[int, int]]:
    """The layers that Qwen's hybrid models have between those of full attention."""
    if config.optional("linear_num_value_heads"):
        key = config.share("linear_num_key_heads") * config.required("linear_key_head_dim")
        value = config.share("linear_num_value_heads") * config.required("linear_value_head_dim")
        yield from ((n, config.hidden) for n in (value, 2 * key + value, 2 * key + 2 * value))
        yield config.hidden, value


def _feed_forward(config: _Config) -> Iterator[tuple[int, int]]:
    """Dense layers and shared experts."""
    widths = []
    if not config.experts or _has_dense_layers(config):
        widths.append(config.share("intermediate_size"))
    if config.optional("shared_expert_intermediate_size"):
        widths.append(config.share("shared_expert_intermediate_size"))
    if shared := config.optional("n_shared_experts"):
        # Under expert parallelism each GPU keeps the shared expert whole.
        widths += [config.share("moe_intermediate_size", shared), config.required("moe_intermediate_size") * shared]
    for width in widths:
        yield from ((width, config.hidden), (2 * width, config.hidden), (config.hidden, width))


def _has_dense_layers(config: _Config) -> bool:
    every = max(config.optional("decoder_sparse_step"), config.optional("moe_layer_freq"))
    return bool(config.optional("first_k_dense_replace") or config.fields.get("mlp_only_layers") or every > 1)


def _routed_experts(config: _Config) -> Iterator[tuple[int, int, int]]:
    if not config.experts:
        return
    gpus = config.tensor_parallel
    width = config.optional("moe_intermediate_size") or config.required("intermediate_size")
    # Expert parallelism gives a GPU some of the experts. Tensor parallelism gives it whole scale blocks of each.
    splits = [(-(-config.experts // gpus), width)]
    if width % (128 * gpus) == 0:
        splits.append((config.experts, width // gpus))
    for groups, part in splits:
        yield from ((groups, 2 * part, config.hidden), (groups, config.hidden, part))
