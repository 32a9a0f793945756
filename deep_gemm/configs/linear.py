"""The passes of a linear layer, as casts and the GEMMs that read them.

    y           = x      @ weight.T    sums over input features
    grad_x      = grad   @ weight      sums over output features
    grad_weight = grad.T @ x           sums over tokens

A scale must be constant along 128 steps of the sum, so each matrix is needed in two quantisations.
"""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs import quantize
from deep_gemm.configs.formats import E4M3
from deep_gemm.configs.gemm import Gemm, LinearOutput, Operand, Store, fixed
from deep_gemm.configs.launch import Arg, Scratch, Size, Step, View, count_blocks, product, times
from deep_gemm.configs.params import BLOCK

TOKENS, WEIGHT = E4M3(1), E4M3(BLOCK)
# Blocks of 128x128 would multiply faster, but give 1.4 times the error where one token is far larger than the rest.
X_T = E4M3(1)


class Quantized(NamedTuple):
    """Room for a `rows` by `k` operand. The addresses of its data and scales are `name` and `scale_<name>`."""

    name: str
    rows: Size
    k: Size
    format: E4M3

    @property
    def data(self) -> View:
        return View(Arg(self.name), "float8_e4m3fn", (self.rows, self.k), (_align(self.k, BLOCK), 1))

    @property
    def scales(self) -> View:
        height, width = count_blocks(self.rows, self.format.block_rows), count_blocks(self.k, self.format.block_k)
        strides = (1, _align(height, 4)) if self.format.block_rows == 1 else (width, 1)
        return View(Arg(f"scale_{self.name}"), "float32", (height, width), strides)

    @property
    def sizes(self) -> tuple[Size, Size]:
        """The bytes of the data and of the scales."""
        scales, outer = self.scales, int(self.format.block_rows == 1)
        return product(self.rows, self.data.strides[0]), product(scales.shape[outer], scales.strides[outer], 4)

    @property
    def operand(self) -> Operand:
        return Operand(self.format, self.data, self.scales)

    @property
    def scratch(self) -> list[Step]:
        return [*map(Scratch, (self.name, f"scale_{self.name}"), self.sizes)]


def x_transposed(m: Size, k: Size) -> Quantized:
    return Quantized("x_t", k, m, X_T)


def weight_transposed(n: Size, k: Size) -> Quantized:
    return Quantized("weight_t", k, n, WEIGHT)


def forward(
    x: View, weight: View | Operand, bias: View | None, dtype: str, keep_x: bool, keep_weight: bool
) -> list[Step | Gemm]:
    """Writes `y`, and the transposes that it is told to keep. A `weight` that is no `Operand` yet is cast."""
    m, k = x.shape
    x_fp8 = Quantized("x_fp8", m, k, E4M3(1, weight.format.block_k) if isinstance(weight, Operand) else TOKENS)
    steps = [*x_fp8.scratch, *_cast(x, x_fp8, x_transposed(m, k) if keep_x else None)]
    if isinstance(weight, View):
        n = weight.shape[0]
        weight_fp8 = Quantized("weight_fp8", n, k, WEIGHT)
        steps += *weight_fp8.scratch, *_cast(weight, weight_fp8, weight_transposed(n, k) if keep_weight else None)
        weight = weight_fp8.operand
    return [*steps, _gemm(x_fp8.operand, weight, "y", dtype, bias)]


def backward(
    grad: View, k: int, weight: View | None, x_dtype: str | None, weight_dtype: str | None
) -> list[Step | Gemm]:
    """Writes each gradient that has a dtype. With no `weight`, its transpose was kept."""
    m, n = grad.shape
    grad_fp8 = Quantized("grad_fp8", m, n, TOKENS) if x_dtype else None
    grad_t = Quantized("grad_t", n, m, TOKENS) if weight_dtype else None
    steps: list[Step | Gemm] = [*_cast(grad, grad_fp8, grad_t)]
    if grad_t and weight_dtype:
        steps += *grad_t.scratch, _gemm(grad_t.operand, x_transposed(m, k).operand, "grad_weight", weight_dtype)
    if grad_fp8 and x_dtype:
        weight_t = weight_transposed(n, k)
        if weight is not None:
            steps += *weight_t.scratch, *_cast(weight, None, weight_t)
        steps += *grad_fp8.scratch, _gemm(grad_fp8.operand, weight_t.operand, "grad_x", x_dtype)
    return steps


def _cast(x: View, straight: Quantized | None, transposed: Quantized | None) -> list[Step]:
    """One read of `x` gives both."""
    if straight is None:
        x, straight, transposed = x._replace(shape=x.shape[::-1], strides=x.strides[::-1]), transposed, None
    assert straight is not None
    blocks = quantize.Blocks(straight.format.block_rows, straight.format.block_k)
    return [
        quantize.launch(
            x, blocks, (straight.data, straight.scales), transposed and (transposed.data, transposed.scales)
        )
    ]


def _gemm(a: Operand, b: Operand, name: str, dtype: str, bias: View | None = None) -> Gemm:
    n = fixed(b.data.shape[0])
    d = View(Arg(name), dtype, (a.data.shape[0], n), (n, 1))
    return Gemm(a, b, LinearOutput(d, Store.BY_THREADS if n * d.itemsize % 16 else Store.TMA_STORE, bias=bias))


def _align(size: Size, multiple: int) -> Size:
    return times(count_blocks(size, multiple), multiple)
