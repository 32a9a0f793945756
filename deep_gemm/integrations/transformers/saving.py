"""Turns frozen layers into the tensors and the config of a checkpoint that plain transformers reads."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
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
from deep_gemm.nn.freezing import source_of, weights_of
from deep_gemm.nn.frozen_experts import FrozenFp8Experts
from deep_gemm.nn.guards import FROZEN, has_frozen_layer
from deep_gemm.nn.scales import block_of


def save(save_pretrained: Callable[..., Any], model: Any, *args: Any, **keywords: Any) -> Any:
    """Calls transformers' own `save_pretrained` with the tensors to write, and a config that describes them.

    A model that came quantised keeps that format, and any other gets block FP8. A frozen layer that the format cannot
    hold is written as its values, in the model's dtype.
    """
    call = inspect.signature(save_pretrained).bind(model, *args, **keywords)
    call.apply_defaults()
    given, unstack = call.arguments["state_dict"], call.arguments["save_original_format"]
    source, conversions = source_of(model, "save_pretrained"), _conversions(model)
    quantized = _quantized_layers(model, source is not None, conversions, unstack)

    state: dict[str, Tensor] = model.state_dict() if given is None else dict(given)
    skipped = []
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, FROZEN):
            _write(state, f"{name}.", layer, None if name in quantized else model.dtype)
            skipped += [] if name in quantized else [name]
        elif isinstance(layer, nn.Linear) or holds_experts(layer) or name.endswith(".experts"):
            # A list of experts is skipped, with all inside it, only if none of them is frozen.
            skipped += [] if has_frozen_layer(layer) else [name]

    stand_in = copy.copy(model)  # Other models may share the config.
    stand_in.config, stand_in.hf_quantizer = copy.deepcopy(model.config), None
    if quantized or source is not None:
        stand_in.config.quantization_config = _skipping(source or formats.BLOCK_FP8, skipped)
    stand_in._weight_conversions = formats.with_scales(conversions)
    stand_in.get_parameter = dict(state).__getitem__  # Some conversions ask for a weight's shape.
    call.arguments.update(self=stand_in, state_dict=state)
    return save_pretrained(*call.args, **call.kwargs)


def _conversions(model: Any) -> list[Any]:
    """Those that `save_pretrained` undoes."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # It was not loaded.
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    if not hasattr(WeightConverter, "copy"):  # 5.17 loses experts' scales if it also has to shorten their names.
        conversions = [each for each in conversions if each._original_target_patterns != [formats.FULL_SCALES]]
    return list(conversions)


def _quantized_layers(model: Any, came_quantized: bool, conversions: list[Any], unstack: bool) -> set[str]:
    """The frozen layers to write with their scales: those for which transformers finds them again."""
    if not came_quantized and any(map(_fails_with_fp8, conversions)):
        return set()
    converters = [
        (x.reverse_transform(), formats.only_stacks(x)) for x in conversions if isinstance(x, WeightConverter)
    ]
    names = set()
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, FROZEN):
            continue
        keys, experts = [f"{name}.{key}" for key in weights_of(layer)], isinstance(layer, FrozenFp8Experts)
        if came_quantized:
            keep = hasattr(layer, "checkpoint_scale_dtype")
        else:  # It must neither rearrange nor tie the matrix, and takes a key's first "weight." for its end.
            stacked = [{stacks for x, stacks in converters if x.rename_source_key(key)[1]} for key in keys]
            keep = _fits(layer) and all(each == ({True} if experts else set()) for each in stacked)
            keep = keep and keys[0] not in model.all_tied_weights_keys and "weight." not in keys[0]
        # Only gpt-oss's format has names for the scales of a whole stack.
        if keep and (unstack or not experts or _layout(layer).transposed):
            names.add(name)
    return names


def _fails_with_fp8(conversion: Any) -> bool:
    """In an FP8 checkpoint, transformers takes every `.scale` for a weight's scales, and can split no `.weight`."""
    source, splits = conversion._original_source_patterns[0], len(conversion.target_patterns) > 1
    return bool(source.removesuffix("$").endswith(".scale") or (splits and source.endswith(".weight")))


def _skipping(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The list has two keys, and readers differ on which one counts if both are there."""
    keys = ["modules_to_not_convert", *(["ignored_layers"] if "ignored_layers" in config else [])]
    listed = [name for key in keys for name in config.get(key) or ()]
    return config | {key: list(dict.fromkeys(listed + names)) for key in keys}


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
        if name not in state:  # The caller's `state_dict` leaves it out.
            continue
        data, scales = state.pop(name), state.pop(name + SCALES)
        reorder = layout.module_order if layout and key != "down_proj" else lambda rows: rows
        if f"{name}_bias" in state:
            state[f"{name}_bias"] = reorder(state[f"{name}_bias"])
        if dtype is not None:
            block = () if is_mxfp4 else _block(layer, data, scales)
            values = reorder(formats.dequantize(data, scales, block, key, dtype).cpu())
            state[name] = values.mT.contiguous() if layout and layout.transposed else values
        elif layout and layout.transposed:
            state[name + MXFP4_CODES] = reorder(data).unflatten(-1, (scales.shape[-1], -1))
            state[name + MXFP4_SCALES] = reorder(scales)
        else:
            state[name] = data.view(torch.int8) if is_mxfp4 else data
            scale_dtype = getattr(layer, "checkpoint_scale_dtype", torch.float32)
            state[name + SCALES] = formats.cast_scales(scales.cpu(), scale_dtype)


def _layout(layer: Any) -> ExpertLayout:
    return getattr(layer, "layout", ExpertLayout(layer.activation, transposed=False, interleaved=False))


def _block(layer: nn.Module, data: Tensor, scales: Tensor) -> tuple[int, int]:
    if isinstance(layer, FrozenFp8Experts):
        return (1, data.shape[2]) if scales.shape[1] == data.shape[1] else (BLOCK, BLOCK)
    return block_of("save_pretrained: `weight_scale_inv`", scales, *data.shape)
