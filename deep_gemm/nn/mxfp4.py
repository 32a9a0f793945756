"""What a linear layer does differently when its weight is a result of `prepare_mxfp4`."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4


def moved(weight: Mxfp4Weight, move: Callable[[Tensor], Tensor]) -> Mxfp4Weight:
    return Mxfp4Weight(move(weight._units), move(weight._row_scales), weight.shape[-1])


def loaded(label: str, weight: Mxfp4Weight, codes: Tensor | None, scales: Tensor | None, assign: bool) -> Mxfp4Weight:
    """The weight with a checkpoint's values: itself, unless `assign` asks for a new one on their device."""
    if codes is None or scales is None:
        raise InputError(f"{label} is MXFP4, so its codes and its scales must be loaded together")
    out = Mxfp4Weight.empty(weight.shape, codes.device) if assign else weight
    try:
        return prepare_mxfp4(codes.to(out.device), scales.to(out.device), out=out)
    except InputError as error:
        raise InputError(f"{label} is MXFP4 of shape {tuple(weight.shape)}, and cannot be loaded: {error}") from None
