"""The `cublaslt_*` names, which go through torch."""

import pytest
import torch

import deep_gemm
from deep_gemm.errors import InputError
from deep_gemm.testing import calc_diff
from tests.support.cases import Dense
from tests.support.tensors import FP8

BF16, FP32 = torch.bfloat16, torch.float32


class Library(Dense):
    """Small integers, which every operand type holds and every route sums exactly."""

    def __init__(self, device, m, n, k, operand_dtype=BF16, values="integer", **options):
        super().__init__(device, m, n, k, operands="bf16", values=values, **options)
        self.a, self.b = self.a.to(operand_dtype), self.b.to(operand_dtype)

    def function(self, name):
        return getattr(deep_gemm, name.format("cublaslt"))


@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("operand_dtype", [BF16, FP8, FP32], ids=str)
def test_every_dtype(device, operand_dtype, dtype, c):
    Library(device, 37, 80, 256, operand_dtype, dtype=dtype, c=c).run()


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("operand_dtype", [BF16, FP8], ids=str)
def test_every_form_in_either_major_order(device, operand_dtype, form):
    for layout in ("row_major", "column_major"):
        Library(device, 48, 80, 128, operand_dtype, form=form).lay_out(a=layout, b=layout, d="row_slice").run()


@pytest.mark.parametrize("shape", [(5, 7, 9), (0, 16, 16), (16, 0, 16), (16, 16, 0)], ids=str)
@pytest.mark.parametrize("operand_dtype", [BF16, FP8], ids=str)
def test_sizes_that_the_fp8_library_refuses(device, operand_dtype, shape):
    for c in (None, "separate"):
        Library(device, *shape, operand_dtype, dtype=FP32, c=c).run()


@pytest.mark.parametrize(("dtype", "c"), [(BF16, None), (FP32, "in_place")], ids=str)
def test_sums_stay_in_fp32_where_a_long_k_invites_a_split(device, dtype, c):
    case = Library(device, 64, 576, 7168 if device == "cuda" else 512, values="gaussian", dtype=dtype, c=c)
    assert calc_diff(case.output(), case.expected().value.to(dtype)) < 6e-7


def test_torch_keeps_its_precision_settings(device):
    for operand_dtype in (BF16, FP32):
        Library(device, 16, 16, 16, operand_dtype).run()
    assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_weights_may_require_gradients(device):
    case = Library(device, 16, 16, 16)
    case.b.requires_grad_()
    with pytest.raises(RuntimeError, match="cublaslt_gemm_nt has no backward"):
        case.output().sum().backward()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("a", lambda a: (a, a), TypeError, "`a` is tuple"),
        ("a", torch.Tensor.double, InputError, "`a` has dtype torch.float64"),
        ("b", torch.Tensor.float, InputError, "`b` has dtype torch.float32, but must be torch.bfloat16"),
        ("b", lambda b: b[:, :8], InputError, r"`b` has shape \(24, 8\), but .* needs \(24, 32\)"),
        ("d", lambda d: d[:3], InputError, r"`d` has shape \(3, 24\)"),
    ],
)
def test_bad_input(name, change, error, message):
    case = Library("cpu", 16, 24, 32)
    setattr(case, name, change(getattr(case, name)))
    with pytest.raises(error, match=f"cublaslt_gemm_nt: {message}"):
        case.launch()
