"""The arguments that the GEMMs share: operands, recipes and epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16, E4M3, MXFP4, Formats
from deep_gemm.epilogue import Alpha, Identity
from deep_gemm.errors import InputError
from deep_gemm.mxfp4 import Mxfp4Weight
from deep_gemm.ops import arguments, mxfp4
from deep_gemm.ops.call import Call
from deep_gemm.ops.checks import SCALE_DTYPES, Checker
from deep_gemm.reference.mxfp4 import expand

Pair = Sequence[Tensor]  # FP8 data and its scales.
Weights = Pair | Mxfp4Weight
Operand = tuple[Tensor, Tensor | None, str]  # As an operation takes it: data, scales and the name of a format.
Recipe = Sequence[int] | None
Epilogue = Identity | Alpha | None

BLOCK_SCALES, ROW_SCALES, FINE_SCALES = (1, 128, 128), (1, 1, 128), (1, 32, 32)


def fp8(op: str, name: str, pair: Pair) -> tuple[Tensor, Tensor, str]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2 and pair[1] is not None:
        return pair[0], pair[1], "e4m3"
    kinds = f"({', '.join(type(x).__name__ for x in pair)})" if isinstance(pair, (tuple, list)) else type(pair).__name__
    advice = ". MXFP4 can only be the weights of an `nt` GEMM or of `fp8_moe`" if isinstance(pair, Mxfp4Weight) else ""
    raise TypeError(f"{op}: `{name}` is {kinds}, but must be a (data, scales) pair of tensors{advice}")


def weights(op: str, name: str, b: Weights) -> tuple[Tensor, Tensor, str]:
    """For the functions that take prepared weights too."""
    return b._operand if isinstance(b, Mxfp4Weight) else fp8(op, name, b)


def bf16(x: Tensor) -> Operand:
    return x, None, "bf16"


def transposed(op: str, name: str, operand: Operand) -> Operand:
    data, scales, format = operand
    return _mT(op, name, data), None if scales is None else _mT(op, f"scale_{name}", scales), format


def _mT(op: str, name: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        Checker(op).strided(name, x)
    return x.mT if x.dim() >= 2 else x  # The checks refuse any other.


def blocks_of(op: str, recipe: Recipe, recipe_a: Recipe = None, recipe_b: Recipe = None) -> tuple[int, ...]:
    """The rows and the length of K that share a scale, first of `a` and then of `b`. Empty if no recipe says."""
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return ()
        block_m, block_n, block_k = arguments.integers(op, "recipe", recipe, 3)
        return block_m, block_k, block_n, block_k
    of_a = () if recipe_a is None else arguments.integers(op, "recipe_a", recipe_a, 2)
    of_b = () if recipe_b is None else arguments.integers(op, "recipe_b", recipe_b, 2)
    if recipe is not None or not of_a or not of_b:
        raise InputError(
            f"{op}: got recipe={recipe}, recipe_a={recipe_a} and recipe_b={recipe_b}, "
            "but needs either `recipe` alone or both of the others"
        )
    return *of_a, *of_b


def alpha_of(op: str, alpha: float | None, epilogue: Epilogue) -> float:
    if epilogue is not None:
        if alpha is not None:
            raise InputError(f"{op}: got both `alpha` and `epilogue`, but takes at most one of them")
        if not isinstance(epilogue, (Identity, Alpha)):
            raise TypeError(f"{op}: `epilogue` is {type(epilogue).__name__}, but must be Identity or Alpha")
        alpha = epilogue.alpha if isinstance(epilogue, Alpha) else None
    return 1.0 if alpha is None else arguments.real(op, "alpha", alpha)


def check_operands(
    call: Call, a_dims: int, b_dims: int, *recipes: tuple[int, int, int], gated: bool = False
) -> Formats:
    """Checks `a` and `b` with their scales, each on its own and against the other. The first recipe is the default."""
    check, a, b, scale_b = call.check, call["a"], call["b"], call["scale_b"]
    check_operand(call, "a", a_dims)
    check_operand(call, "b", b_dims)
    if a.shape[-1] != (k := shape_of(call, "b")[-1]):
        raise check.fail(f"`b` has K = {k}, but `a` has K = {a.shape[-1]}, and they must be equal")
    if a_dims == 3 and len(a) != len(b):
        raise check.fail(f"`a` has {len(a)} matrices, but `b` has {len(b)}, and they must be equal")
    if call["format_b"] == "bf16":
        return BF16
    if is_prepared(call, "b"):  # It knows its own blocks, so the recipe may name those that it was made from.
        if (blocks := tuple(call["blocks"] or ())) and blocks != (1, 128, 1, 32):
            check_recipe(check, blocks, BLOCK_SCALES, (BLOCK_SCALES, ROW_SCALES))
        check_scales(call, "a", MXFP4.a.block_rows, MXFP4.a.block_k)
        return MXFP4
    by_rows = ROW_SCALES in recipes and 1 < scale_b.shape[-2] == b.shape[-2]
    formats = check_recipe(check, call["blocks"], ROW_SCALES if by_rows else recipes[0], recipes)
    check_scales(call, "a", formats.a.block_rows, formats.a.block_k)
    check_scales(call, "b", formats.b.block_rows, formats.b.block_k, gated)
    return formats


def check_operand(call: Call, name: str, dims: int | None) -> None:
    """The dtypes that an operand's format needs. With None for `dims`, its data is a flat buffer."""
    data, scales = call[name], call[f"scale_{name}"]
    if call[f"format_{name}"] == "bf16":
        return call.check.tensor(name, data, (torch.bfloat16,), dims)
    if is_prepared(call, name):
        if len(shape := shape_of(call, name)) != dims:
            raise call.check.fail(f"`{name}` has shape {shape}, but must have {dims} dimensions")
        return mxfp4.check_prepared(call.check, name, data, scales, shape)
    if data.dtype == torch.int8:
        advice = "pass what `prepare_mxfp4` makes of it" if name.startswith("w_") else "use FP8"
        raise NotImplementedError(f"{call.op}: `{name}` is packed FP4 (int8), which it cannot take on Hopper; {advice}")
    if scales.dtype == torch.int32:
        raise NotImplementedError(f"{call.op}: the scales of `{name}` are packed UE8M0 (int32); use FP32")
    call.check.tensor(name, data, (torch.float8_e4m3fn,), dims)
    call.check.tensor(f"scale_{name}", scales, SCALE_DTYPES, dims or 2)


def is_prepared(call: Call, name: str) -> bool:
    return mxfp4.k_of(call[f"format_{name}"]) > 0


def shape_of(call: Call, name: str) -> tuple[int, ...]:
    """That of the values which an operand stands for."""
    k = mxfp4.k_of(call[f"format_{name}"])
    return (*call[f"scale_{name}"].shape[:-1], k) if k else tuple(call[name].shape)


def for_reference(call: Call, name: str) -> tuple[Tensor, Any]:
    """An operand's data and scales. Prepared weights become FP8 in 1x128 blocks, with the same values."""
    data, scales = call[name], call[f"scale_{name}"]
    if not is_prepared(call, name):
        return data, scales
    *batch, n, k = shape_of(call, name)
    return expand(data, n, k), scales.expand(*batch, n, ceil_div(k, MXFP4.b.block_k))


def check_recipe(
    check: Checker, blocks: Sequence[int] | None, default: tuple[int, int, int], allowed: Sequence[tuple[int, int, int]]
) -> Formats:
    block_m, block_k, block_n, block_k_b = blocks or (default[0], default[2], default[1], default[2])
    if block_k != block_k_b or (block_m, block_n, block_k) not in allowed:
        given = (block_m, block_n, block_k) if block_k == block_k_b else f"{block_m, block_k} by {block_n, block_k_b}"
        raise check.fail(f"`recipe` is {given}, but must be {' or '.join(map(str, allowed))}")
    return Formats(E4M3(block_m, block_k), E4M3(block_n, block_k))


def check_scales(
    call: Call, name: str, block_rows: int, block_k: int, gated: bool = False, also: tuple[int, ...] = ()
) -> None:
    """Gate and up rows each start a block. `also` is another shape that the caller takes, for the error to name."""
    *batch, rows, k = shape = call[name].shape
    blocks = 2 * ceil_div(rows, 2 * block_rows) if gated else ceil_div(rows, block_rows)
    expected = (*batch, blocks, ceil_div(k, block_k))
    reason = f"a {'x'.join(map(str, shape))} operand in {block_rows}x{block_k} blocks"
    reason += ", whose gate and up rows each start a block," * (gated and rows % (2 * block_rows) > 0)
    reason += f" needs {also}, for rows, or" if also else " needs"
    call.check.shape(f"scale_{name}", call[f"scale_{name}"], expected, reason)
