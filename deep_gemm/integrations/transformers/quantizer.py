"""The object through which transformers lets us load a quantised checkpoint."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from deep_gemm.errors import InputError
from deep_gemm.integrations.transformers import loading

METHOD = "deep_gemm"  # transformers keeps "fp8" and "mxfp4" for itself. No saved checkpoint has this name.


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`source` is the checkpoint's own `quantization_config`."""

    def __init__(self, source: dict[str, Any] | None = None, quant_method: Any = METHOD) -> None:
        self.source, self.quant_method = source, quant_method


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *args: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **keywords: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise InputError(f"from_pretrained: `device_map` uses {sorted(places)}, but weights cannot be offloaded")

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        self._loader = loading.Loader(model, self.quantization_config.source, keywords["checkpoint_files"])

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        return self._loader.make_room(conversions)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        model.config.quantization_config = self.quantization_config.source
        loader = self._loader
        del self._loader
        if not loader.found_weights():  # The config is left over from before the checkpoint was expanded.
            self.remove_quantization_config(model)
            return
        loader.finish()
        for part in model.modules():
            if isinstance(part, PreTrainedModel):  # Each can be saved on its own.
                part.hf_quantizer = self
