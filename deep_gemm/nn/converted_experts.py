"""What `convert` makes of one of transformers' modules of experts."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from deep_gemm.nn.expert_modules import ExpertLayout
from deep_gemm.nn.experts import fp8_experts


class Fp8Experts(nn.Module):
    """Goes before the module's own class, which keeps everything but `forward`."""

    fp8_layout: ExpertLayout
    original_class: type[nn.Module]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        layout = self.fp8_layout
        first, down = (getattr(self, name).mT if layout.transposed else getattr(self, name) for name in layout.names)
        bias_first, bias_down = (getattr(self, f"{name}_bias", None) for name in layout.names)
        y = fp8_experts(
            hidden_states,
            first,
            down,
            top_k_index,
            top_k_weights,
            activation=layout.activation,
            bias_gate_up=bias_first,
            bias_down=bias_down,
            interleaved=layout.interleaved,
        )
        return y.to(hidden_states.dtype)  # As transformers does under autocast.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not import a class that was made at run time."""
        return _blank, (self.original_class,), self.__getstate__()  # type: ignore[no-untyped-call]


_classes: dict[type[nn.Module], type[Fp8Experts]] = {}


def fp8_class_of(original: type[nn.Module]) -> type[Fp8Experts]:
    if original not in _classes:
        _classes[original] = type(f"Fp8{original.__name__}", (Fp8Experts, original), {"original_class": original})
    return _classes[original]


def _blank(original: type[nn.Module]) -> Fp8Experts:
    """Saved files name this function."""
    return object.__new__(fp8_class_of(original))
