"""Reads the Python-level arguments that the GEMMs share: pairs, recipes and epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from deep_gemm.epilogue import Alpha, Identity
from deep_gemm.errors import InputError

Pair = Sequence[Tensor]  # FP8 data and its scales.
Operand = tuple[Tensor, Tensor | None]  # BF16 data has no scales.
Recipe = Sequence[int] | None
Epilogue = Identity | Alpha | None

DEFAULT_BLOCKS = 1, 128, 128, 128  # See `blocks_of`. BF16 operations have none.


def unpack(op: str, name: str, pair: Pair) -> tuple[Tensor, Tensor]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        data, scales = pair
        if isinstance(data, Tensor) and isinstance(scales, Tensor):
            return data, scales
    kinds = f"({', '.join(type(x).__name__ for x in pair)})" if isinstance(pair, (tuple, list)) else type(pair).__name__
    raise TypeError(f"{op}: `{name}` is {kinds}, but must be a (data, scales) pair of tensors")


def tensor(op: str, name: str, value: object) -> Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: `{name}` is {type(value).__name__}, but must be a tensor")
    return value


def plain(op: str, name: str, value: Tensor) -> Operand:
    return tensor(op, name, value), None


def optional_tensor(op: str, name: str, value: Tensor | None) -> Tensor | None:
    return None if value is None else tensor(op, name, value)


def transposed(op: str, name: str, pair: Operand) -> Operand:
    for what, part in zip((f"`{name}` has", f"the scales of `{name}` have"), pair, strict=True):
        if part is not None and part.dim() < 2:
            raise InputError(f"{op}: {what} shape {tuple(part.shape)}, but must have at least 2 dimensions")
    return pair[0].mT, None if pair[1] is None else pair[1].mT


def blocks_of(op: str, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[int, int, int, int]:
    """The rows and the length of K that share a scale: first of `a`, then of `b`."""
    if isinstance(recipe_a, str):  # Before DeepGEMM 2.3, the two hints stood in these places.
        recipe_a = recipe_b = None
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return DEFAULT_BLOCKS
        block_m, block_n, block_k = integers(op, "recipe", recipe, 3)
        return block_m, block_k, block_n, block_k
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise InputError(
            f"{op}: got recipe={recipe}, recipe_a={recipe_a} and recipe_b={recipe_b}, "
            "but needs either `recipe` alone or both of the others"
        )
    (block_m, block_k_a), (block_n, block_k_b) = (
        integers(op, "recipe_a", recipe_a, 2),
        integers(op, "recipe_b", recipe_b, 2),
    )
    return block_m, block_k_a, block_n, block_k_b


def alpha_of(op: str, alpha: float | None, epilogue: Epilogue) -> float:
    if epilogue is not None:
        if alpha is not None:
            raise InputError(f"{op}: got both `alpha` and `epilogue`, but takes at most one of them")
        if not isinstance(epilogue, (Identity, Alpha)):
            raise TypeError(f"{op}: `epilogue` is {type(epilogue).__name__}, but must be Identity or Alpha")
        alpha = epilogue.alpha if isinstance(epilogue, Alpha) else None
    if alpha is None:
        return 1.0
    if not isinstance(alpha, (int, float)):
        raise TypeError(f"{op}: `alpha` is {type(alpha).__name__}, but must be a number")
    return float(alpha)


def integer(op: str, name: str, value: int, least: int = 0) -> int:
    if not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{op}: `{name}` is {type(value).__name__}, but must be an integer")
    if value < least:
        raise InputError(f"{op}: `{name}` is {value}, but must be at least {least}")
    return value


def integers(op: str, name: str, values: Sequence[int], count: int | None = None) -> Sequence[int]:
    if not isinstance(values, (tuple, list)) or not all(isinstance(x, (int, Integral, torch.SymInt)) for x in values):
        raise TypeError(f"{op}: `{name}` is {values!r}, but must be a list or tuple of integers")
    if count is not None and len(values) != count:
        raise InputError(f"{op}: `{name}` is {values!r}, but must be {count} integers")
    return values
