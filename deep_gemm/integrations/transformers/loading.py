"""Loads quantised weights into a model's own modules, and then freezes those.

The files say which layers are quantised. The config's list of skipped modules is often incomplete.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.errors import InputError
from deep_gemm.integrations.transformers import formats
from deep_gemm.integrations.transformers.formats import MXFP4_CODES, MXFP4_SCALES, SCALES
from deep_gemm.mxfp4 import prepare_mxfp4
from deep_gemm.nn import freezing, guards, selection
from deep_gemm.nn.expert_modules import layout_of
from deep_gemm.ops.gemm.operands import Weights
from deep_gemm.reference.mxfp4 import GROUP

# From safetensors' names to torch's.
_DATA_DTYPES = {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "U8": "uint8"}
_SCALE_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F8_E8M0": "float8_e8m0fnu", "U8": "uint8"}


class _Slot(NamedTuple):
    """Where one weight is being loaded."""

    original: nn.Parameter  # On the meta device.
    tensors: dict[str, Tensor]  # Stand-ins for its data and its scales, by name.


def checked_format(given: Any) -> dict[str, Any]:
    """A checkpoint's `quantization_config`, with the defaults that transformers gives it."""
    source = dict(given) if isinstance(given, dict) else given.to_dict()
    allowed: dict[str, list[Any]] = {"quant_method": ["fp8", "mxfp4"]}
    if source.get("quant_method") == "fp8":
        allowed |= {"activation_scheme": ["dynamic"], "weight_block_size": [[BLOCK, BLOCK], [32, 32]]}
        source = formats.BLOCK_FP8 | source
        source["activation_scheme"] = str(source["activation_scheme"] or "dynamic").lower()
    for key, values in allowed.items():
        value = source.get(key)
        if (list(value) if isinstance(value, tuple) else value) not in values:
            raise _refusal(f"its `{key}` is {value!r}, and not {' or '.join(map(repr, values))}")
    return source


def check_scales_were_used(model: nn.Module, unused_keys: Iterable[str]) -> None:
    """transformers takes E4M3 codes for the weights themselves, if the config or their dtype does not say otherwise."""
    layers = dict(model.named_modules())
    for key in sorted(unused_keys):
        match = re.fullmatch(r"(.*\.experts(?=\.)|.*(?=\.)).*(scale|scale_inv)", key)
        layer = layers.get(match[1]) if match else None
        weight = next((x.detach() for x in layer.parameters() if x.dim() > 1), None) if layer is not None else None
        # A checkpoint that was expanded to its values may still have the old scales.
        if weight is not None and not weight.is_meta and torch.equal(weight.to(torch.float8_e4m3fn).to(weight), weight):
            raise _refusal(
                f"`{key}` would be ignored: it needs E4M3 weights, and a `quantization_config` in config.json"
            )


class Loader:
    def __init__(self, model: Any, source: dict[str, Any], files: Sequence[str] | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise _refusal("it is not in safetensors files")
        self._model, self._block = model, tuple(source.get("weight_block_size") or (BLOCK, BLOCK))
        self._slots: dict[str, dict[str, _Slot]] = defaultdict(dict)  # By the module's name, then the weight's.
        self._dtypes: dict[str, str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    header = tensors.get_slice(key)
                    self._dtypes[key], self._shapes[key] = header.get_dtype(), tuple(header.get_shape())

    def make_room(self, conversions: list[Any]) -> list[Any]:
        """Gives the model parameters for the quantised tensors, and returns the conversions that lead to them."""
        trial = copy.deepcopy(conversions)  # Each remembers that it was used.
        renamings, converters = ([x for x in trial if isinstance(x, y)] for y in (WeightRenaming, WeightConverter))
        state, short_names = self._model.state_dict(), False
        for key, dtype in self._dtypes.items():
            plain = key.removesuffix(MXFP4_CODES)
            if plain == key and not dtype.startswith(("F8_E4", "F8_E5", "F4", "I8")):
                continue
            target, pattern = rename_source_key(plain, renamings, converters, self._model.base_model_prefix, state)
            if target not in state:
                target, pattern = plain, None
            if target not in state or not state[target].is_floating_point():
                continue
            scales = self._scales_of(key)
            if pattern and not all(formats.only_stacks(x) for x in converters if pattern in x.source_patterns):
                raise _refusal(f"transformers rearranges `{key}`, which would part it from its scales")
            short_names |= scales.endswith(".scale")
            self._add_slot(target, _DATA_DTYPES[dtype], _SCALE_DTYPES[self._dtypes[scales]])
        first = [WeightRenaming(formats.SHORT_SCALES, formats.FULL_SCALES)] if short_names else []
        return first + formats.with_scales(conversions)

    def found_weights(self) -> bool:
        """Whether any are quantised."""
        return bool(self._slots)

    def finish(self) -> None:
        """Freezes each layer that the kernels can run. Any other gets its weights' values, for its own code."""
        guards.install()
        left: dict[str, list[str]] = {}
        for name, slots in self._slots.items():
            layer = self._model.get_submodule(name)
            pairs = {key: self._take(name, key, slot) for key, slot in slots.items()}
            if obstacle := selection.obstacle(self._model, name) or self._unfit_format(layer, pairs):
                left.setdefault(obstacle, []).append(name)
                for key, (data, scales) in pairs.items():
                    values = formats.dequantize(data, scales, self._block, key, slots[key].original.dtype)
                    if getattr(layer, "is_transposed", False):
                        values = values.mT.contiguous()
                    setattr(layer, key, nn.Parameter(values, requires_grad=False))
                continue
            names = ["weight"] if isinstance(layer, nn.Linear) else layout_of(layer).names
            freezing.freeze_layer(layer, [_ready(layer, key, *pairs[key]) for key in names])
            layer.checkpoint_scale_dtype = list(slots[names[0]].tensors.values())[1].dtype
        freezing.report(self._model, left)

    def _scales_of(self, key: str) -> str:
        dtype, shape, plain = self._dtypes[key], self._shapes[key], key.removesuffix(MXFP4_CODES)
        if dtype not in _DATA_DTYPES:
            raise _refusal(f"`{key}` is {dtype}, but must be E4M3 or FP4")
        names = [plain + MXFP4_SCALES] if plain != key else [key + SCALES, key.removesuffix("weight") + "scale"]
        scales = next((name for name in names if self._dtypes.get(name) in _SCALE_DTYPES), None)
        if scales is None:
            raise _refusal(f"`{key}` is {dtype}, but there is no `{names[0]}` with a scale for each of its blocks")
        if dtype == "F8_E4M3" and len(shape) == 2:
            expected = tuple(map(ceil_div, shape, self._block))
            if self._shapes[scales] != expected:
                blocks = f"blocks of {self._block[0]}x{self._block[1]}"
                raise _refusal(f"`{scales}` has shape {self._shapes[scales]}, but {blocks} need {expected}")
        return scales

    def _add_slot(self, target: str, dtype: str, scale_dtype: str) -> None:
        name, _, key = target.rpartition(".")
        if key in self._slots[name]:
            return
        layer = self._model.get_submodule(name)
        original = getattr(layer, key)
        transposed = getattr(layer, "is_transposed", None)
        if isinstance(layer, nn.Linear):
            known = key == "weight" and dtype == "float8_e4m3fn"
        else:  # Only gpt-oss's format says what becomes of a weight that its module holds transposed.
            known = original.dim() == 3 and transposed == (dtype == "uint8")
            known = known and (transposed or getattr(layer, "is_concatenated", False))
        if not known:
            raise _refusal(f"`{target}` is {dtype}, which has no known layout in a {type(layer).__name__}")
        *batch, n, k = (original.mT if transposed else original).shape
        if dtype == "uint8":
            shapes = {key + MXFP4_CODES: (n, k // GROUP, GROUP // 2), key + MXFP4_SCALES: (n, k // GROUP)}
        elif dtype == "int8":
            shapes = {key: (n, k // 2), key + SCALES: (n, k // GROUP)}
        else:
            rows = formats.parts(key) * ceil_div(n // formats.parts(key), self._block[0])
            shapes = {key: (n, k), key + SCALES: (rows, ceil_div(k, self._block[1]))}
        delattr(layer, key)
        setattr(layer, key, original.detach())  # The model's `_init_weights` expects it.
        self._slots[name][key] = slot = _Slot(original, {})
        for (attribute, shape), kind in zip(shapes.items(), (dtype, scale_dtype), strict=True):
            slot.tensors[attribute] = empty = torch.empty((*batch, *shape), dtype=getattr(torch, kind), device="meta")
            setattr(layer, attribute, nn.Parameter(empty, requires_grad=False))

    def _take(self, name: str, key: str, slot: _Slot) -> tuple[Tensor, Tensor]:
        """Leaves the layer as it was before `_add_slot`."""
        layer, loaded = self._model.get_submodule(name), []
        for attribute, expected in slot.tensors.items():
            loaded.append(tensor := layer._parameters.pop(attribute).detach())
            if tensor.shape != expected.shape:
                shapes = f"{tuple(tensor.shape)}, but the config needs {tuple(expected.shape)}"
                raise _refusal(f"`{name}.{attribute}` has shape {shapes}")
        setattr(layer, key, slot.original)
        data, scales = loaded
        if data.is_floating_point():  # transformers has widened it, if the model wants this layer in FP32.
            return data.to(torch.float8_e4m3fn), formats.cast_scales(scales, torch.float32)
        return data, scales.float() if scales.itemsize > 1 else scales

    def _unfit_format(self, layer: nn.Module, pairs: dict[str, tuple[Tensor, Tensor]]) -> str | None:
        if isinstance(layer, nn.Linear):
            return None
        if len(pairs) < 2 or len({data.dtype for data, _ in pairs.values()}) > 1:
            return "the experts' two weights have different formats"
        if not pairs["down_proj"][0].is_floating_point() or self._block == (BLOCK, BLOCK):
            return None
        return f"the experts' blocks are not {BLOCK}x{BLOCK}"


def _ready(layer: nn.Module, key: str, data: Tensor, scales: Tensor) -> Weights:
    if data.is_floating_point():
        return data, scales
    if key == "gate_up_proj":
        data, scales = map(layout_of(layer).gates_first, (data, scales))
    return prepare_mxfp4(data, scales)


def _refusal(cause: str) -> InputError:
    return InputError(f"from_pretrained: cannot run this checkpoint: {cause}")
