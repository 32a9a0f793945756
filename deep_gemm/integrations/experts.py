"""A serving engine's layer of experts on `fp8_moe`. vLLM and SGLang name its tensors nearly alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deep_gemm.activation import Activation
from deep_gemm.configs.params import BLOCK
from deep_gemm.integrations.clients import require
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4
from deep_gemm.ops.activations import SIZE_MULTIPLE
from deep_gemm.ops.checks import MAX_GROUPS
from deep_gemm.ops.moe import fp8_moe


@dataclass(frozen=True)
class Experts:
    """How to run one layer. It holds no tensor, since engines move and replace them: `layer` is read at each call."""

    mxfp4: bool
    activation: Activation
    interleaved: bool  # Gate and up rows alternate, as in gpt-oss.
    scale_name: str  # What follows "w13_" and "w2_".
    bias_name: str | None

    @property
    def label(self) -> str:
        return "MXFP4 experts" if self.mxfp4 else "block-FP8 experts"

    def check(self, dtype: torch.dtype, count: int, hidden: int, inner: int, blocks: Sequence[int] | None) -> None:
        """Raises `Declined` for a layer that `fp8_moe` cannot run. `blocks` is the shape of an FP8 block."""
        require(dtype in (torch.bfloat16, torch.float16), f"their inputs are {dtype}")
        require(0 < count <= MAX_GROUPS, f"a GPU holds {count} of them, and the limit is {MAX_GROUPS}")
        if not self.mxfp4:
            require(blocks and tuple(blocks) == (BLOCK, BLOCK), f"their scales are not for blocks of {BLOCK}x{BLOCK}")
            require(not self.interleaved, "their FP8 gate and up rows alternate")
        # The engines cut a block that two GPUs share in ways of their own.
        multiple = SIZE_MULTIPLE if self.mxfp4 else BLOCK
        require(hidden % SIZE_MULTIPLE == 0, f"their hidden size, {hidden}, is no multiple of {SIZE_MULTIPLE}")
        require(inner % multiple == 0, f"their inner size on each GPU, {inner}, is no multiple of {multiple}")

    def repacked(self, layer: Any) -> dict[str, Tensor]:
        """The parameters to replace once the checkpoint is in `layer`. Block FP8 is read as it is."""
        if not self.mxfp4:
            return {}
        new = {}
        for prefix in "w13", "w2":
            names = f"{prefix}_weight", f"{prefix}_{self.scale_name}"
            codes, scales = (getattr(layer, name).data for name in names)
            if prefix == "w13" and self.interleaved:
                codes, scales = _gates_first(codes), _gates_first(scales)
            weight = prepare_mxfp4(codes, scales)
            new[names[0]], new[names[1]] = weight._units, weight._row_scales
        if self.interleaved and self.bias_name:
            new[f"w13_{self.bias_name}"] = _gates_first(getattr(layer, f"w13_{self.bias_name}").data)
        return new

    def run(self, layer: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        """`options` are those of `fp8_moe` that the client decides, such as where the experts are."""
        gate_up: Any = layer.w13_weight, getattr(layer, f"w13_{self.scale_name}")
        down: Any = layer.w2_weight, getattr(layer, f"w2_{self.scale_name}")
        if self.mxfp4:
            hidden, inner = down[1].shape[1], gate_up[1].shape[1] // (2 if self.activation.gated else 1)
            gate_up, down = Mxfp4Weight(gate_up[0], gate_up[1], hidden), Mxfp4Weight(down[0], down[1], inner)
        if self.bias_name:
            options["bias_gate_up"] = getattr(layer, f"w13_{self.bias_name}")
            options["bias_down"] = getattr(layer, f"w2_{self.bias_name}")
        return fp8_moe(x, gate_up, down, topk_ids, topk_weights, activation=self.activation, **options)


def _gates_first(rows: Tensor) -> Tensor:
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)
