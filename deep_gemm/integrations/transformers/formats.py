"""What loading and saving share: the names and layouts of quantised tensors in a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, SplitModulelist, WeightConverter

from deep_gemm.configs.params import BLOCK
from deep_gemm.mxfp4 import prepare_mxfp4

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
SCALES = "_scale_inv"  # After a weight's name.
MXFP4_CODES, MXFP4_SCALES = "_blocks", "_scales"  # As gpt-oss has them.
SHORT_SCALES, FULL_SCALES = r"^(.+)\.scale", rf"\1.weight{SCALES}"  # From DeepSeek V4's names to transformers'.


def parts(name: str) -> int:
    """How many runs of rows a weight of this name has, each of which starts a block of scales."""
    return 2 if name == "gate_up_proj" else 1


def only_stacks(converter: Any) -> bool:
    """Whether it just joins the experts' own matrices, so that the same steps are right for their scales."""
    first, *others = (type(step) for step in converter.operations)
    return first in (MergeModulelist, _Stack) and others in ([], [Concatenate])


def with_scales(conversions: Sequence[Any]) -> list[Any]:
    """The conversions, with those that stack experts made to take their scales too."""
    result = copy.deepcopy(list(conversions))
    for each in [x for x in result if isinstance(x, WeightConverter) and only_stacks(x)]:
        each.operations[0] = _Stack(each.operations[0].dim)
        sources, targets = (
            [pattern.removesuffix(SCALES) + SCALES for pattern in patterns]
            for patterns in (each._original_source_patterns, each._original_target_patterns)
        )
        # In 5.17, which has no `copy`, a pattern for the weights matches their scales too.
        if hasattr(each, "copy") and all(sources != other._original_source_patterns for other in result):
            result.append(each.copy(sources, targets, operations=list(each.operations)))
    return result


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):
    """That of 5.17 drops every dimension of size 1, as the scales of a narrow expert have."""

    def convert(self, tensors: dict[str, Any], *args: Any, **keywords: Any) -> dict[str, Tensor]:
        stack = next(iter(tensors.values()))
        shape = (stack[0] if isinstance(stack, list) else stack).select(self.dim, 0).shape
        return {name: x.view(shape) for name, x in super().convert(tensors, *args, **keywords).items()}


def cast_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8, on either side, stands for E8M0."""
    if scales.dtype == dtype:
        return scales
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return scales.to(torch.float8_e8m0fnu).view(dtype) if dtype == torch.uint8 else scales.to(dtype)


def dequantize(data: Tensor, scales: Tensor, block: Sequence[int], name: str, dtype: torch.dtype) -> Tensor:
    """The values of the weight called `name`. `data` is E4M3, or else MXFP4's codes, which need no `block`."""
    mxfp4 = None if data.is_floating_point() else prepare_mxfp4(data, scales)
    values = torch.empty(data.shape if mxfp4 is None else mxfp4.shape, dtype=dtype, device=data.device)
    (*batch, n, k), runs = values.shape, parts(name)
    for index in product(*map(range, batch)):  # One at a time, since all of them in FP32 may not fit.
        if mxfp4 is not None:
            values[index] = mxfp4[index].dequantize()
        else:
            rows = scales[index].float().unflatten(0, (runs, -1)).repeat_interleave(block[0], 1)[:, : n // runs]
            values[index] = data[index].float() * rows.flatten(0, 1).repeat_interleave(block[1], 1)[:, :k]
    return values
