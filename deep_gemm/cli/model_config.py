"""The families of kernels that a model can call, from its Hugging Face config.

A family serves weights of any shape, so sizes do not matter, nor how a server fuses or splits them. A family is left
out only if the config shows that the model has no use for it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deep_gemm.errors import InputError

# Model types that name their fields as `_FIELDS` expects. Of any other, the lack of a field shows nothing.
_KNOWN_TYPES = re.compile("deepseek|gemma|glm|kimi|llama|mistral|mixtral|phi|qwen")

# A model needs the family if a field of such a name is set.
_FIELDS = {
    "experts": re.compile("expert|moe"),
    "logits": re.compile("^index|indexer|_index_|sparse_att|(^|_)[dn]sa"),
    "prenorm": re.compile("(^|_)m?hc(_|$)|hyper_?conn"),
}
# A config may leave out a field that has its default, and these model types have the family by default.
_DEFAULTS = {
    "experts": re.compile(r"moe|_next|_exp|deepseek_(v\d|ocr)|kimi|llama4|mistral(_large)?4|mixtral"),
    "logits": re.compile("deepseek_v(32|4)|_dsa|glm5|mistral_large4|qwen4"),
    "prenorm": re.compile("deepseek_v4|glm5|qwen4"),
}
_FOUR_BIT_EXPERTS = re.compile("deepseek_v4")  # What vLLM takes a missing `expert_dtype` to mean.

_QUANTIZATION = re.compile("quant|compression")
_FOUR_BITS = re.compile("fp4|e2m1")
_BLOCK_FIELDS = ("weight_block_size", "block_structure")


def unused_families(path: Path) -> set[str]:
    """Keys of `catalog.FAMILIES`. `path` is a config.json or its folder."""
    path = path / "config.json" if path.is_dir() else path
    config = _read(path)
    model_type = _known_type(config)
    if model_type is None:
        return set()
    fields = [(name, value) for name, value in _fields(config) if value]
    unused = {family for family, pattern in _FIELDS.items() if not any(pattern.search(name) for name, _ in fields)}
    unused -= {family for family, pattern in _DEFAULTS.items() if pattern.search(model_type)}
    if _FOUR_BIT_EXPERTS.match(model_type) and "expert_dtype" not in dict(fields):
        fields.append(("expert_dtype", "fp4"))

    quantization = [value for name, value in fields if _QUANTIZATION.search(name)]
    has_own_file = any(path.parent.glob("*quant*.json"))  # Some quantisers keep one.
    if not has_own_file and not any(_shows_four_bits(name, value) for name, value in fields):
        unused.add("mxfp4")
    if not quantization and not has_own_file:
        # Quantised on loading, such weights get 128x128 blocks.
        return unused | {"fp8_32x32", "fp8_per_row"}
    # Scales for each row stay, since transformers repeats those of a block.
    return unused | {"fp8_32x32"} if _has_only_128x128_blocks(quantization) else unused


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark is understood.
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Give a model's config.json, or its folder, on this machine") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} holds a {type(config).__name__}, but a config is a JSON object")
    return config


def _known_type(config: dict[str, Any]) -> str | None:
    """The language model's type, unless that is unknown or the config leaves even its width or depth to a default."""
    while isinstance(nested := config.get("text_config"), dict):
        config = nested
    model_type = str(config.get("model_type"))
    has_sizes = config.get("hidden_size") and config.get("num_hidden_layers")
    return model_type if has_sizes and _KNOWN_TYPES.match(model_type) else None


def _fields(value: object) -> Iterator[tuple[str, Any]]:
    """Every name and value, at any depth."""
    if isinstance(value, dict):
        yield from ((name.lower(), inner) for name, inner in value.items())
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _fields(inner)


def _shows_four_bits(name: str, value: object) -> bool:
    """As `expert_dtype: fp4`, `quant_method: mxfp4` and `num_bits: 4` do."""
    return bool(_FOUR_BITS.search(f"{name} {value}".lower())) or ("bits" in name and value == 4)


def _has_only_128x128_blocks(quantization: list[Any]) -> bool:
    fields = [(name, value) for name, value in _fields(quantization) if value]
    blocks = [value for name, value in fields if name in _BLOCK_FIELDS]
    has_groups_of_32 = any(value == 32 or str(value).lower().startswith("mx") for _, value in fields)
    return bool(blocks) and all(block == [128, 128] for block in blocks) and not has_groups_of_32
