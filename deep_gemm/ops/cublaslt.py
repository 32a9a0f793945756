"""Unscaled products by NVIDIA's library, reached through torch. Programs use them as a baseline and a fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from deep_gemm.errors import InputError
from deep_gemm.ops import arguments
from deep_gemm.ops.checks import Checker
from deep_gemm.ops.library import operator

_OPERAND_DTYPES = (torch.bfloat16, torch.float8_e4m3fn, torch.float32)
_EINSUMS = ("bmk,bnk->mn", "bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr")
_HAS_OUT_DTYPE = hasattr(torch.ops.aten.addmm, "dtype_out")  # From torch 2.8.
# From torch 2.9, reading the old switch raises in a program that has set the new one.
_TF32 = ("fp32_precision", "tf32") if hasattr(torch.backends.cuda.matmul, "fp32_precision") else ("allow_tf32", True)


def _gemm_in_layout(layout: str) -> Callable[..., None]:
    op = f"cublaslt_gemm_{layout}"
    a_axes, b_axes = "km" if layout[0] == "t" else "mk", "nk" if layout[1] == "t" else "kn"
    expr = f"{a_axes},{b_axes}->mn"

    def cublaslt_gemm(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        _call(op, expr, a, b, d, c)

    cublaslt_gemm.__name__ = cublaslt_gemm.__qualname__ = op
    cublaslt_gemm.__doc__ = f"""Writes `c` plus the product `{expr}` to `d`, which is BF16, FP16 or FP32.

    `a` and `b` are both BF16, both E4M3 with no scales, or both FP32, which a GPU multiplies as TF32.
    """
    return cublaslt_gemm


cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = map(_gemm_in_layout, ("nt", "nn", "tn", "tt"))


def cublaslt_einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`einsum` with `use_cublaslt=True`."""
    if expr not in _EINSUMS:
        raise InputError(f"einsum: `expr` is {expr!r}, but must be {' or '.join(map(repr, _EINSUMS))}")
    _call("einsum", expr, a, b, d, c)


def _call(op: str, expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    (_product.traced if torch.compiler.is_compiling() else _product.eager)(
        arguments.tensor(op, "a", a),
        arguments.tensor(op, "b", b),
        arguments.tensor(op, "d", d),
        arguments.optional_tensor(op, "c", c),
        expr,
        op,
    )


@operator("cublaslt_gemm", mutates=("d",))
def _product(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, expr: str, op: str) -> None:
    a_axes, b_axes, d_axes = expr.replace("->", ",").split(",")
    check = Checker(op, a)
    check.tensor("`a`", a, _OPERAND_DTYPES, len(a_axes))
    check.tensor("`b`", b, (a.dtype,), len(b_axes))
    sizes = dict(zip(b_axes + a_axes, (*b.shape, *a.shape), strict=True))
    check.shape("`b`", b, [sizes[axis] for axis in b_axes], f"`{expr}` with `a` of shape {tuple(a.shape)} needs")
    check.output(d, [sizes[axis] for axis in d_axes], c)
    if d.numel() == 0:
        return

    batch = "".join(axis for axis in d_axes if axis in a_axes and axis in b_axes)
    inner = "".join(axis for axis in a_axes if axis not in d_axes)
    rows, columns = (axis for axis in d_axes if axis != batch)
    with torch.no_grad():
        if c is not None:
            d.copy_(c)
        _multiply(
            _arranged(a, a_axes, batch + rows + inner).flatten(-len(inner)),
            _arranged(b, b_axes, batch + columns + inner).flatten(-len(inner)).mT,
            _arranged(d, d_axes, batch + rows + columns),
            beta=int(c is not None),
        )


def _arranged(x: Tensor, axes: str, order: str) -> Tensor:
    return x.permute([axes.index(axis) for axis in order])


def _multiply(a: Tensor, b: Tensor, d: Tensor, beta: int) -> None:
    """`d = a @ b + beta * d`, summed in FP32, by the most direct call that torch has for the dtypes."""
    add_product = torch.addmm if d.dim() == 2 else torch.baddbmm
    gpu_matrices = d.is_cuda and d.dim() == 2
    if d.is_cuda and a.dtype == d.dtype == torch.bfloat16:
        with _matmul_setting("allow_bf16_reduced_precision_reduction", False):
            add_product(d, a, b, beta=beta, out=d)
    elif gpu_matrices and (a.dtype, d.dtype) == (torch.bfloat16, torch.float32) and _HAS_OUT_DTYPE:
        torch.ops.aten.addmm.dtype_out(d, a, b, d.dtype, beta=beta, out=d)
    elif gpu_matrices and _suits_fp8_library(a) and _suits_fp8_library(b.T) and b.shape[1] % 16 == 0:
        one = d.new_ones((), dtype=torch.float32)
        if beta == 0 and d.is_contiguous() and d.data_ptr() % 16 == 0:
            torch._scaled_mm(a, b, one, one, out_dtype=d.dtype, out=d)
        else:
            product = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
            d.copy_(product.add_(d) if beta else product)
    else:  # TF32 holds every BF16 and E4M3 value.
        total = d.float()
        with _matmul_setting(*_TF32):
            d.copy_(add_product(total, a.float(), b.float(), beta=beta, out=total))


def _suits_fp8_library(x: Tensor) -> bool:
    """Whether this is an E4M3 matrix with dense rows, aligned to 16 bytes."""
    aligned = (x.data_ptr() | x.shape[1]) % 16 == 0
    return x.dtype == torch.float8_e4m3fn and x.numel() > 0 and x.stride() == (x.shape[1], 1) and aligned


@contextlib.contextmanager
def _matmul_setting(name: str, value: object) -> Iterator[None]:
    """torch has only process-wide switches for precision."""
    switches = torch.backends.cuda.matmul
    if (previous := getattr(switches, name)) == value:
        yield
        return
    setattr(switches, name, value)
    try:
        yield
    finally:
        setattr(switches, name, previous)
