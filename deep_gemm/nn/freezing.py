"""Quantises a model's linear layers and experts once, and says how much of it that was."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import BLOCK
from deep_gemm.errors import InputError
from deep_gemm.jit.environment import logger
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.nn import guards, in_place, selection
from deep_gemm.nn.expert_modules import ExpertLayout, holds_experts, layout_of
from deep_gemm.nn.frozen_experts import FrozenFp8Experts
from deep_gemm.nn.guards import FROZEN
from deep_gemm.nn.linear import FrozenFp8Linear
from deep_gemm.ops.checks import FLOAT_DTYPES
from deep_gemm.ops.gemm.operands import Pair, Weights
from deep_gemm.ops.quantize import per_block_cast_to_fp8

Model = TypeVar("Model", bound=nn.Module)

_MODULE_ATTRIBUTES = set(vars(nn.Module()))


class _Frozen(nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process may get its frozen layers from `torch.load` alone."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        guards.install()


class FrozenLinear(_Frozen, FrozenFp8Linear, nn.Linear):  # type: ignore[misc]
    """What `freeze` makes of an `nn.Linear`. It still is one, since peft adapts no other class."""

    compute_dtype: torch.dtype  # That of peft's adapters, which would otherwise be cast to FP8.


class FrozenExperts(_Frozen, FrozenFp8Experts):
    """What `freeze` makes of one of transformers' modules of experts."""

    layout: ExpertLayout  # The module's, in which it is saved.


def freeze(model: Model, filter: Callable[[str, nn.Module], bool] | None = None) -> Model:
    """Quantises the linear layers and experts of `model` to block FP8, in place, and returns `model`.

    It skips output heads, routers, adapters and what `filter(name, layer)` refuses. It logs the share of the parameters
    that are frozen, and a warning names the layers that it could not take.
    """
    for module in model.modules():
        source_of(module, "freeze")  # It refuses a model that another quantiser holds.
    left: dict[str, list[str]] = {}
    uses = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    chosen = []
    for name, layer in model.named_modules():
        multiplies = isinstance(layer, nn.Linear) or holds_experts(layer) or type(layer).__name__ == "Conv1D"
        if not multiplies or isinstance(layer, FROZEN) or selection.is_skipped(model, name):
            continue
        if filter is None or filter(name, layer):
            parent = model.get_submodule(name.rpartition(".")[0])
            if obstacle := selection.obstacle(model, name) or _unfit_weights(layer, uses) or _unfit_adapter(parent):
                left.setdefault(obstacle, []).append(name or "the model itself")
            else:
                chosen.append(layer)

    guards.install()
    with torch.no_grad():
        for layer in chosen:
            if isinstance(layer, nn.Linear):
                freeze_layer(layer, [per_block_cast_to_fp8(layer.weight)])
            else:
                layout = layout_of(layer)
                first, down = layout.weights(layer)
                freeze_layer(layer, [_quantize_experts(first, 1 + layout.activation.gated), _quantize_experts(down, 1)])
    report(model, left)
    return model


def freeze_layer(layer: Any, weights: Sequence[Weights]) -> None:
    """Gives `layer` these weights in place of its own. It stays the same object, so hooks and sharing carry over."""
    frozen: Any
    if isinstance(layer, nn.Linear):
        data, scales = cast(Pair, weights[0])
        frozen = FrozenFp8Linear(data, scales, layer.bias)
        frozen.__class__, frozen.compute_dtype = FrozenLinear, layer.weight.dtype
    else:
        layout = layout_of(layer)
        first, down = layout.biases(layer)
        frozen = FrozenExperts(*weights, activation=layout.activation, bias_gate_up=first, bias_down=down)
        frozen.layout = layout
    in_place.change_class(layer, type(frozen))
    layer._parameters, layer._modules, layer._buffers = {}, {}, frozen._buffers
    vars(layer).update({key: value for key, value in vars(frozen).items() if key not in _MODULE_ATTRIBUTES})


def frozen_share(model: nn.Module) -> float:
    """The share of the model's parameters, from 0 to 1, that are weights of frozen layers."""
    weights = [weight for layer in model.modules() for weight in weights_of(layer).values()]
    frozen = sum((weight if isinstance(weight, Mxfp4Weight) else weight[0]).shape.numel() for weight in weights)
    return frozen / max(frozen + sum(x.numel() for x in model.parameters()), 1)


def weights_of(layer: nn.Module) -> dict[str, Weights]:
    """A frozen layer's weights by name. Any other module has none."""
    if isinstance(layer, FrozenFp8Experts):
        return {name: layer.quantized(name) for name in layer.names}
    if isinstance(layer, FrozenFp8Linear):
        weight = layer.weight
        return {"weight": weight if isinstance(weight, Mxfp4Weight) else (weight, layer.weight_scale_inv)}
    return {}


def source_of(module: nn.Module, op: str) -> dict[str, Any] | None:
    """The `quantization_config` of the checkpoint that our `from_pretrained` made `module` from, if it had one."""
    if (quantizer := getattr(module, "hf_quantizer", None)) is None:
        return None
    if not guards.loaded_by_us(module):
        raise InputError(
            f"{op}: {type(quantizer).__name__} has quantised this model, which cannot have frozen layers too. "
            "Load it with deep_gemm.integrations.transformers.from_pretrained"
        )
    return cast(dict[str, Any], quantizer.quantization_config.source)


def report(model: nn.Module, left: dict[str, list[str]]) -> None:
    linear, experts = (sum(isinstance(layer, kind) for layer in model.modules()) for kind in FROZEN)
    # At any lower level, a program that has not set up logging would show nothing.
    logger.warning(
        f"deep_gemm runs {frozen_share(model):.1%} of the parameters of {type(model).__name__} "
        f"(linear layers: {linear}, layers of experts: {experts})"
    )
    if left:
        reasons = "; ".join(selection.reasons(left))
        warnings.warn(f"deep_gemm left some layers to the model's own code: {reasons}", stacklevel=3)


def _unfit_weights(layer: nn.Module, uses: Counter[int]) -> str | None:
    for weight in layer.parameters(recurse=False):
        if weight.is_meta:
            return "the weight is offloaded, or not loaded yet"
        if weight.dtype not in FLOAT_DTYPES:
            return f"the weight is {weight.dtype}"
        if uses[id(weight)] > 1:
            return "a parameter is tied to another layer's"
    return None


def _unfit_adapter(parent: nn.Module) -> str | None:
    if guards.is_unfit_adapter(parent):
        return "its adapter is not plain LoRA on a linear layer, and may need the weight"
    return None


def _quantize_experts(weight: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """Each expert has `parts` matrices, one below the other, that each start a block."""
    experts, n, k = weight.shape
    data = weight.new_empty((experts, parts, n // parts, k), dtype=torch.float8_e4m3fn)
    scales = weight.new_empty((experts, parts, ceil_div(n // parts, BLOCK), ceil_div(k, BLOCK)), dtype=torch.float32)
    for expert in range(experts):
        for part, matrix in enumerate(weight[expert].chunk(parts)):
            data[expert, part], scales[expert, part] = per_block_cast_to_fp8(matrix.contiguous())
    return data.flatten(1, 2), scales.flatten(1, 2)
