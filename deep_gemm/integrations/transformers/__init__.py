"""Loads transformers' checkpoints onto our kernels."""

from __future__ import annotations

import copy
import os
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from deep_gemm.errors import InputError
from deep_gemm.integrations.transformers import loading, quantizer
from deep_gemm.nn.freezing import freeze, source_of

__all__ = ["from_pretrained"]

_HUB_KEYWORDS = (
    *("cache_dir", "code_revision", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)
_PARALLEL_KEYWORDS = "tp_plan", "tp_size", "device_mesh", "distributed_config"


def from_pretrained(path: str | os.PathLike[str], *, auto_class: Any = AutoModelForCausalLM, **keywords: Any) -> Any:
    """`auto_class.from_pretrained(path, **keywords)`, with linear layers and experts on our kernels.

    A block-FP8 or MXFP4 checkpoint keeps its own weights and its own choice of layers. Any other is frozen once loaded.
    """
    for name in (*_PARALLEL_KEYWORDS, "quantization_config"):
        if keywords.get(name) is not None:
            cause = "a frozen layer cannot be split" if name in _PARALLEL_KEYWORDS else "it quantises the model itself"
            raise InputError(f"from_pretrained: got `{name}`, but {cause}")
    keywords.pop("quantization_config", None)
    config, keywords = _config(path, keywords)
    text_config = config.get_text_config(decoder=True)
    if source := getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None):
        vars(text_config).pop("quantization_config", None)
        config.quantization_config = {"quant_method": quantizer.METHOD, "source": loading.checked_format(source)}

    # Kernels from the Hub would replace whole blocks of experts, and read weights that are no longer there.
    options = {"use_kernels": False, **keywords, "output_loading_info": True}
    model, problems = auto_class.from_pretrained(path, config=config, **options)
    loading.check_scales_were_used(model, problems["unexpected_keys"])
    if source_of(model, "from_pretrained") is None:
        freeze(model)
    return (model, problems) if keywords.get("output_loading_info") else model


def _config(path: str | os.PathLike[str], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of our own to change, and the keywords that did not go into it."""
    given = keywords.pop("config", None)
    if given is not None and not isinstance(given, (str, os.PathLike)):
        return copy.deepcopy(given), keywords
    kept = {name: keywords[name] for name in _HUB_KEYWORDS if name in keywords}
    kept |= {name: keywords.pop(name) for name in ("dtype", "torch_dtype") if name in keywords}
    config, unused = AutoConfig.from_pretrained(given or path, return_unused_kwargs=True, **keywords)
    return config, {name: value for name, value in unused.items() if name in keywords} | kept
