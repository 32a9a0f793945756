"""Keeps transformers and peft from taking a frozen layer's FP8 codes for its weight."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import nn

from deep_gemm.errors import InputError
from deep_gemm.nn.frozen_experts import FrozenFp8Experts
from deep_gemm.nn.linear import FrozenFp8Linear

FROZEN = FrozenFp8Linear, FrozenFp8Experts


def install() -> None:
    """A frozen layer does not know what holds it, now or later, so the guards see every model and pass the others."""
    _guard_adapters()
    if (transformers := sys.modules.get("transformers.modeling_utils")) is not None:
        _guard_saving(transformers.PreTrainedModel)


def has_frozen_layer(module: nn.Module) -> bool:
    return any(isinstance(layer, FROZEN) for layer in module.modules())


def loaded_by_us(module: nn.Module) -> bool:
    return type(getattr(module, "hf_quantizer", None)).__module__.startswith("deep_gemm.")


def is_unfit_adapter(module: nn.Module) -> bool:
    """Whether it is any of peft's layers but plain LoRA's. Many of those read the weight, or replace it."""
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return hasattr(kind, "adapter_layer_names") and (not is_lora or bool(getattr(module, "lora_variant", None)))


@functools.cache
def _guard_adapters() -> None:
    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and child is not None and is_unfit_adapter(parent) and has_frozen_layer(child):
            raise InputError(
                f"a frozen layer takes only LoRA, but got {type(parent).__module__}.{type(parent).__name__}. "
                "Load the adapter onto the unquantised model, merge it there, and freeze the result"
            )

    nn.modules.module.register_module_module_registration_hook(check)


@functools.cache
def _guard_saving(base: Any) -> None:
    """Without this, `save_pretrained` would write FP8 weights that reload with no scales."""
    original = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        ours = loaded_by_us(self) or has_frozen_layer(self)
        if not ours or getattr(self, "_hf_peft_config_loaded", False):  # With adapters, it writes only those.
            return original(self, *args, **keywords)

        from deep_gemm.integrations.transformers import saving

        return saving.save(original, self, *args, **keywords)

    base.save_pretrained = save_pretrained
