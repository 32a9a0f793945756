"""Unscaled products by NVIDIA's library, reached through torch. Programs use them as a baseline and a fallback."""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.ops.call import Call
from deep_gemm.ops.gemm.einsum import EXPRESSIONS, bf16_einsum, unknown_expression
from deep_gemm.ops.gemm.operands import Epilogue
from deep_gemm.ops.operation import operation

_OPERAND_DTYPES = (torch.bfloat16, torch.float8_e4m3fn, torch.float32)
_HAS_OUT_DTYPE = hasattr(torch.ops.aten.addmm, "dtype_out")  # From torch 2.8.


def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """Writes `c + a @ b.T`, summed in FP32, to `d`, which is BF16, FP16 or FP32.

    `a` and `b` are both BF16, both E4M3 with no scales, or both FP32, which torch's own setting may round to TF32.
    """
    _product(a, b, d, c, "mk,nk->mn", "cublaslt_gemm_nt")


def cublaslt_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`cublaslt_gemm_nt` for `b` of shape `[K, N]`."""
    _product(a, b, d, c, "mk,kn->mn", "cublaslt_gemm_nn")


def cublaslt_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`cublaslt_gemm_nt` for `a` of shape `[K, M]` and `b` of shape `[K, N]`."""
    _product(a, b, d, c, "km,kn->mn", "cublaslt_gemm_tn")


def cublaslt_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`cublaslt_gemm_nt` for `a` of shape `[K, M]`."""
    _product(a, b, d, c, "km,nk->mn", "cublaslt_gemm_tt")


def einsum(
    expr: str,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """`d = c + torch.einsum(expr, a, b)` for BF16 operands, where `expr` is exactly one of `bhr,hdr->bhd`,
    `bhd,hdr->bhr`, `bhd,bhr->hdr` and `bmk,bnk->mn`."""
    if not use_cublaslt or epilogue is not None:
        return bf16_einsum(expr, a, b, d, c, epilogue)
    if expr not in EXPRESSIONS:
        raise unknown_expression("einsum", expr, EXPRESSIONS)
    _product(a, b, d, c, expr, "einsum")


@operation("cublaslt_gemm", writes=("d",), uses_kernels=False)
def _product(call: Call, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, expr: str, op: str) -> None:
    a_axes, b_axes, d_axes = expr.replace("->", ",").split(",")
    check = call.check
    check.tensor("a", a, _OPERAND_DTYPES, len(a_axes))
    check.tensor("b", b, (a.dtype,), len(b_axes))
    sizes = dict(zip(b_axes + a_axes, (*b.shape, *a.shape), strict=True))
    check.shape("b", b, [sizes[axis] for axis in b_axes], f"`{expr}` with `a` of shape {tuple(a.shape)} needs")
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
    """`d = a @ b + beta * d`, summed in FP32, by the most direct call that torch has for the dtypes.

    torch's switches for precision belong to the whole process, so this reads them and never sets them.
    """
    add_product = torch.addmm if d.dim() == 2 else torch.baddbmm
    gpu_matrices, gpu_bf16 = d.is_cuda and d.dim() == 2, d.is_cuda and a.dtype == torch.bfloat16 and a.numel() > 0
    if gpu_bf16 and d.dtype == a.dtype and not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction:
        add_product(d, a, b, beta=beta, out=d)
    elif gpu_bf16 and _HAS_OUT_DTYPE and gpu_matrices and d.dtype == torch.float32:
        torch.ops.aten.addmm.dtype_out(d, a, b, d.dtype, beta=beta, out=d)
    elif gpu_bf16 and _HAS_OUT_DTYPE:
        product = (torch.ops.aten.mm if d.dim() == 2 else torch.ops.aten.bmm).dtype(a, b, torch.float32)
        d.copy_(product.add_(d) if beta else product)
    elif gpu_matrices and _suits_fp8_library(a) and _suits_fp8_library(b.T) and b.shape[1] % 16 == 0:
        one = d.new_ones((), dtype=torch.float32)
        if beta == 0 and d.is_contiguous() and d.data_ptr() % 16 == 0:
            torch._scaled_mm(a, b, one, one, out_dtype=d.dtype, out=d)
        else:
            product = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
            d.copy_(product.add_(d) if beta else product)
    else:  # Even TF32 holds every BF16 and E4M3 value.
        total = d.float()
        d.copy_(add_product(total, a.float(), b.float(), beta=beta, out=total))


def _suits_fp8_library(x: Tensor) -> bool:
    """Whether this is an E4M3 matrix with dense rows, aligned to 16 bytes."""
    aligned = (x.data_ptr() | x.shape[1]) % 16 == 0
    return x.dtype == torch.float8_e4m3fn and x.numel() > 0 and x.stride() == (x.shape[1], 1) and aligned
