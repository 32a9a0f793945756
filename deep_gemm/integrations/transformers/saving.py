"""Turns frozen layers into the tensors and the config of a checkpoint that plain transformers reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from deep_gemm.configs.params import BLOCK
from deep_gemm.integrations.transformers import formats
from deep_gemm.integrations.transformers.formats import MXFP4_CODES, MXFP4_SCALES, SCALES
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.nn.expert_modules import ExpertLayout, holds_experts
from deep_gemm.nn.freezing import FROZEN, weights_of
from deep_gemm.nn.frozen_experts import FrozenFp8Experts
from deep_gemm.nn.scales import block_of

_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def prepare(model: Any, source: dict[str, Any] | None) -> dict[str, Tensor]:
    """Returns the tensors to save, and makes the model's config describe them.

    A model that came quantised, as `source` says, keeps that format, and any other gets block FP8. A frozen layer that
    the format cannot hold is written as its values, in the model's dtype.
    """
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # It was not loaded, and these are the ones that `save_pretrained` would undo.
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    if not hasattr(WeightConverter, "copy"):  # 5.17 loses experts' scales if it also has to shorten their names.
        conversions = [each for each in conversions if each._original_target_patterns != [formats.FULL_SCALES]]
    model._weight_conversions = formats.with_scales(conversions)
    converters = [
        (x.reverse_transform(), formats.only_stacks(x)) for x in conversions if isinstance(x, WeightConverter)
    ]

    state: dict[str, Tensor] = model.state_dict()
    skipped, quantized = [], False
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, FROZEN):
            keys = [f"{name}.{key}" for key in weights_of(layer)]
            if source is not None:
                keep = hasattr(layer, "checkpoint_scale_dtype")
            else:
                # Where it dequantises, transformers finds scales only beside a matrix that it does not rearrange.
                stacked = [{stacks for x, stacks in converters if x.rename_source_key(key)[1]} for key in keys]
                expected = {True} if isinstance(layer, FrozenFp8Experts) else set()
                keep = _fits(layer) and all(each == expected for each in stacked)
            _write(state, f"{name}.", layer, None if keep else model.dtype)
            quantized |= keep
            skipped += [] if keep else [name]
        elif isinstance(layer, nn.Linear) or holds_experts(layer) or name.endswith(".experts"):
            # A list of experts is skipped, with all inside it, only if none of them is frozen.
            skipped += [] if any(isinstance(x, FROZEN) for x in layer.modules()) else [name]

    config = dict(source or _BLOCK_FP8)
    config["modules_to_not_convert"] = list(dict.fromkeys([*(config.get("modules_to_not_convert") or ()), *skipped]))
    if quantized or source is not None:
        model.config.quantization_config = config
    return state


def _fits(layer: nn.Module) -> bool:
    """Whether transformers reads it back right. Where it dequantises, it takes all blocks to have the same size."""
    if isinstance(layer, FrozenFp8Experts):
        layout, has_bias = _layout(layer), any(getattr(layer, f"{name}_bias") is not None for name in layer.names)
        if layout.transposed or layout.interleaved or has_bias:
            return False
    for key, weight in weights_of(layer).items():
        if isinstance(weight, Mxfp4Weight) or _block(layer, weight[0], weight[1]) != (BLOCK, BLOCK):
            return False
        *_, n, k = weight[0].shape
        if any(size > BLOCK and size % BLOCK for size in (n // formats.parts(key), k)):
            return False
    return True


def _write(state: dict[str, Tensor], prefix: str, layer: Any, dtype: torch.dtype | None) -> None:
    """Rewrites the layer's entries: as values of `dtype`, or else quantised."""
    layout = _layout(layer) if isinstance(layer, FrozenFp8Experts) else None
    for key, weight in weights_of(layer).items():
        name, is_mxfp4 = prefix + key, isinstance(weight, Mxfp4Weight)
        data, scales = state.pop(name), state.pop(name + SCALES)
        reorder = layout.module_order if layout and key != "down_proj" else lambda rows: rows
        if f"{name}_bias" in state:
            state[f"{name}_bias"] = reorder(state[f"{name}_bias"])
        if dtype is not None:
            block = () if is_mxfp4 else _block(layer, data, scales)
            values = reorder(formats.dequantize(weight, block, key, dtype).cpu())
            state[name] = values.mT.contiguous() if layout and layout.transposed else values
        elif layout and layout.transposed:
            state[name + MXFP4_CODES] = reorder(data).unflatten(-1, (scales.shape[-1], -1))
            state[name + MXFP4_SCALES] = reorder(scales)
        else:
            state[name] = data.view(torch.int8) if is_mxfp4 else data
            scale_dtype = getattr(layer, "checkpoint_scale_dtype", torch.float32)
            state[name + SCALES] = formats.cast_scales(scales.cpu(), scale_dtype)


def _layout(layer: FrozenFp8Experts) -> ExpertLayout:
    return getattr(layer, "layout", ExpertLayout(layer.activation, transposed=False, interleaved=False))


def _block(layer: nn.Module, data: Tensor, scales: Tensor) -> tuple[int, int]:
    if isinstance(layer, FrozenFp8Experts):
        return (1, data.shape[2]) if scales.shape[1] == data.shape[1] else (BLOCK, BLOCK)
    return block_of("save_pretrained: `weight_scale_inv`", scales, *data.shape)
