"""MXFP4 weights, repacked once so that the GEMMs can expand them to FP8 as they multiply."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from deep_gemm.configs.formats import Mxfp4
from deep_gemm.errors import InputError
from deep_gemm.ops import arguments
from deep_gemm.ops import mxfp4 as ops
from deep_gemm.ops.checks import MAX_SIZE, Checker
from deep_gemm.reference import mxfp4 as reference
from deep_gemm.reference.mxfp4 import GROUP

Device = torch.device | str | int

# Older versions of torch lack the last of each.
_CODE_DTYPES = [getattr(torch, name) for name in ("uint8", "int8", "float4_e2m1fn_x2") if hasattr(torch, name)]
_SCALE_DTYPES = [getattr(torch, name) for name in ("uint8", "float32", "float8_e8m0fnu") if hasattr(torch, name)]


class Mxfp4Weight:
    """What `prepare_mxfp4` returns: a weight of shape `[..., N, K]`, in a layout that may change between versions."""

    def __init__(self, units: Tensor, row_scales: Tensor, k: int) -> None:
        self._units, self._row_scales, self._k = units, row_scales, k
        self._operand = units, row_scales, ops.format_name(k)

    @classmethod
    def empty(cls, shape: Sequence[int], device: Device | None = None) -> Mxfp4Weight:
        """Room for a weight, to be filled with `prepare_mxfp4(..., out=)`."""
        shape = arguments.integers("Mxfp4Weight.empty", "shape", shape)
        if len(shape) < 2 or min(shape) < 0 or max(shape) > MAX_SIZE or shape[-1] == 0 or shape[-1] % GROUP:
            raise InputError(
                f"an MXFP4 weight cannot have shape {shape}: it must be [..., N, K], "
                f"with K a positive multiple of {GROUP} and no dimension above {MAX_SIZE}"
            )
        units = torch.empty(ops.units_shape(shape), dtype=torch.uint8, device=device)
        return cls(units, units.new_empty((*shape[:-1], 1), dtype=torch.float32), int(shape[-1]))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._row_scales.shape[:-1], self._k))

    @property
    def device(self) -> torch.device:
        return self._units.device

    @property
    def nbytes(self) -> int:
        return self._units.nbytes + self._row_scales.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Mxfp4Weight:
        """Indexes the experts as a tensor does. Rows may be sliced too, at multiples of 16."""
        indices, batch_dims = index if isinstance(index, tuple) else (index,), len(self.shape) - 2
        experts, rows = indices[:batch_dims], indices[batch_dims] if len(indices) > batch_dims else slice(None)
        plain = all(x is not None and x is not ... and getattr(x, "ndim", 0) < 2 for x in experts)
        if plain and len(indices) <= batch_dims + 1 and isinstance(rows, slice):
            n = self.shape[-2]
            start, stop = _bound(rows.start, 0, n), _bound(rows.stop, n, n)
            aligned = start % ops.ROW_MULTIPLE == 0 and (stop == n or stop % ops.ROW_MULTIPLE == 0)
            if aligned and start <= stop and (rows.step is None or rows.step == 1):
                unit_rows = slice(start // Mxfp4.unit_rows, None if stop == n else stop // Mxfp4.unit_rows)
                units, row_scales = self._units[experts], self._row_scales[experts]
                return Mxfp4Weight(units[..., unit_rows, :, :], row_scales[..., rows, :], self._k)
        raise InputError(
            f"{self} cannot take the index {index!r}: only its experts can be chosen, "
            f"and then a slice of rows that starts and ends at multiples of {ops.ROW_MULTIPLE}"
        )

    def to(self, device: Device, non_blocking: bool = False) -> Mxfp4Weight:
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"Mxfp4Weight.to: `device` is {device!r}, but must be a device; the format is fixed")
        units, row_scales = (x.to(device, non_blocking=non_blocking) for x in (self._units, self._row_scales))
        return self if units is self._units else Mxfp4Weight(units, row_scales, self._k)

    def cpu(self) -> Mxfp4Weight:
        return self.to("cpu")

    def cuda(self, device: Device = "cuda") -> Mxfp4Weight:
        return self.to(device)

    def clone(self) -> Mxfp4Weight:
        return Mxfp4Weight(self._units.clone(), self._row_scales.clone(), self._k)

    def copy_(self, source: Mxfp4Weight, non_blocking: bool = False) -> Mxfp4Weight:
        """Overwrites this weight in place, so that CUDA graphs which use it see the new values."""
        _check_weight("Mxfp4Weight.copy_", "source", source, self.shape)
        self._units.copy_(source._units, non_blocking)
        self._row_scales.copy_(source._row_scales, non_blocking)
        return self

    def dequantize(self) -> Tensor:
        """The FP32 values that the kernels use."""
        values = self._row_scales.new_empty(self.shape)
        for index in self._matrices():
            values[index] = reference.expand(self._units[index], *self.shape[-2:]).float() * self._row_scales[index]
        return values

    def to_checkpoint(self) -> tuple[Tensor, Tensor]:
        """Codes `[..., N, K / 2]` and E8M0 scales `[..., N, K / 32]`, both uint8, for the values of `dequantize()`."""
        codes, scales = (self._units.new_empty((*self.shape[:-1], self._k // values)) for values in (2, GROUP))
        for index in self._matrices():
            codes[index], scales[index] = reference.export(self._units[index], self._row_scales[index], self._k)
        return codes, scales

    def __reduce__(self) -> tuple[Any, ...]:
        codes, scales = self.to_checkpoint()
        return _unpickle, (codes, scales, _checksum(codes, scales))

    def __copy__(self) -> Mxfp4Weight:
        return Mxfp4Weight(self._units, self._row_scales, self._k)

    def __deepcopy__(self, memo: dict[int, Any]) -> Mxfp4Weight:
        return self.clone()

    def __repr__(self) -> str:
        return f"Mxfp4Weight(shape={tuple(self.shape)}, device='{self.device}')"

    def _matrices(self) -> Iterator[tuple[int, ...]]:
        return product(*map(range, self.shape[:-2]))


def prepare_mxfp4(codes: Tensor, scales: Tensor, *, out: Mxfp4Weight | None = None) -> Mxfp4Weight:
    """Repacks a checkpoint's MXFP4 weight, so that it can be `b` of an FP8 GEMM or a weight of `fp8_moe`.

    `codes` is `[..., N, K / 2]` or `[..., N, K / 32, 16]`: two E2M1 codes a byte, the first in the low bits. `scales`
    is `[..., N, K / 32]`: E8M0, its bytes, or FP32 powers of two. A NaN scale, or an FP32 one that E8M0 cannot hold,
    makes its row NaN. `out` is overwritten in place; it may be part of a larger weight, as `w[expert]` is.
    """
    check = Checker("prepare_mxfp4")
    for name, x, dtypes in ("codes", codes, _CODE_DTYPES), ("scales", scales, _SCALE_DTYPES):
        check.strided(name, x)
        check.tensor(name, x, dtypes, None)
    codes, scales = codes.view(torch.uint8), scales.detach() if scales.itemsize > 1 else scales.view(torch.uint8)
    if scales.dim() < 2:
        raise check.fail(f"`scales` has shape {tuple(scales.shape)}, but must be [..., N, K / {GROUP}]")
    shape = *scales.shape[:-1], scales.shape[-1] * GROUP
    if codes.shape == (*scales.shape, GROUP // 2):
        codes = codes.flatten(-2)
    check.shape("codes", codes, (*shape[:-1], shape[-1] // 2), f"{GROUP} values for each of `scales` need")
    if out is None:
        out = Mxfp4Weight.empty(shape, codes.device)
    _check_weight(check.op, "out", out, shape)
    if len(shape) <= 3:
        ops.prepare(codes, scales, out._units, out._row_scales)
    else:
        for index in range(len(out)):
            prepare_mxfp4(codes[index], scales[index], out=out[index])
    return out


def _bound(index: int | None, default: int, size: int) -> int:
    """One end of a slice, as `slice.indices` gives it. The torch.compile of torch 2.11 cannot trace that method."""
    if index is None:
        return default
    return max(index + size, 0) if index < 0 else min(index, size)


def _check_weight(op: str, name: str, weight: Mxfp4Weight, shape: Sequence[int]) -> None:
    if not isinstance(weight, Mxfp4Weight):
        raise TypeError(f"{op}: `{name}` is {type(weight).__name__}, but must be an Mxfp4Weight")
    if weight.shape != tuple(shape):
        raise InputError(f"{op}: `{name}` has shape {tuple(weight.shape)}, but must have {tuple(shape)}")


def _checksum(codes: Tensor, scales: Tensor) -> int | None:
    return None if codes.is_meta else int(codes.flatten().view(torch.int64).sum() + scales.sum())


def _unpickle(codes: Tensor, scales: Tensor, checksum: int | None) -> Mxfp4Weight:
    """Saved files name this function. The format of torch before 1.6 fills tensors only after it has run."""
    if _checksum(codes, scales) not in (checksum, None):
        raise InputError("a saved Mxfp4Weight is damaged, or was saved with `_use_new_zipfile_serialization=False`")
    return prepare_mxfp4(codes, scales)


torch.serialization.add_safe_globals([_unpickle])
