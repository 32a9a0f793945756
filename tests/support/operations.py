"""One small call of every kind of operation, as a function of tensors that returns all that it writes or allocates."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import deep_gemm
from deep_gemm.testing import assert_bitwise_equal
from tests.stub_driver import fake_hopper
from tests.support import logits
from tests.support.cases import BatchSum, Contiguous, Dense, KGrouped, Masked, PerHead, SkipHeadMid
from tests.support.experts import Layer, SwiGlu
from tests.support.tensors import Source


class Example(NamedTuple):
    function: Callable
    tensors: dict  # By the function's keywords. Those in `written` start as zeros.
    factor: str  # An FP32 or BF16 input on which every result depends.
    written: tuple = ()

    def __call__(self, **changes):
        """The results, in fresh copies of the outputs unless `changes` has others."""
        fresh = {name: self.tensors[name].clone() for name in self.written if name not in changes}
        results = self.function(**self.tensors | fresh | changes)
        return list(results) if isinstance(results, tuple) else [results]


def _gemm(case, launch=None):
    def function(**tensors):
        vars(case).update(tensors)
        (launch or case.launch)()
        return case.d

    tensors = {name: getattr(case, name) for name in case.input_names} | {"d": torch.zeros_like(case.d)}
    return Example(function, tensors, case.factor_name, ("d",))


def _cublaslt(device):
    case = Dense(device, 16, 32, 64, operands="bf16")
    return _gemm(case, lambda: deep_gemm.cublaslt_gemm_nt(case.a, case.b, case.d))


def _swiglu(device):
    def function(a, scale_a, b, scale_b, d, scale_d):
        deep_gemm.fp8_gemm_nt_swiglu((a, scale_a), (b, scale_b), (d, scale_d))
        return scale_d, d

    case = SwiGlu(device, "dense", [9], 128, 128)
    tensors = {name: getattr(case.gemm, name) for name in case.gemm.input_names}
    outputs = {"d": torch.zeros_like(case.d), "scale_d": torch.zeros_like(case.scale_d)}
    return Example(function, tensors | outputs, "scale_b", tuple(outputs))


def _moe(device):
    def function(**tensors):
        vars(layer).update(tensors)
        return layer.launch()

    layer = Layer(device, 5)
    return Example(function, dict(vars(layer)), "x")


def _cast(device):
    x = Source(device).addend(torch.float32, 9, 256)
    return Example(lambda x: deep_gemm.per_token_cast_to_fp8(x)[::-1], {"x": x}, "x")


def _logits(device):
    def function(q, keys, scales, weights, starts, ends):
        return deep_gemm.fp8_mqa_logits(q, (keys, scales), weights, starts, ends)

    q, (keys, scales), weights, starts, ends = logits.dense_case(device, [0] * 3, [70] * 3, 70).arguments
    tensors = {"q": q, "keys": keys, "scales": scales, "weights": weights, "starts": starts, "ends": ends}
    return Example(function, tensors, "weights")


def _prenorm(device):
    def function(a, b, d, sqr_sum):
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, sqr_sum)
        return d, sqr_sum

    source = Source(device)
    tensors = {"a": source.addend(torch.bfloat16, 5, 128), "b": source.addend(torch.float32, 8, 128)}
    outputs = {"d": torch.zeros(5, 8, device=device), "sqr_sum": torch.zeros(5, device=device)}
    return Example(function, tensors | outputs, "b", tuple(outputs))


EXAMPLES = {
    "dense": lambda device: _gemm(Dense(device, 9, 128, 256, c="separate", bias=torch.float32)),
    "row_ids": lambda device: _gemm(Contiguous(device, "row_ids", [9, 3], 128, 128)),
    "masked": lambda device: _gemm(Masked(device, [9, 9], 9, 64, 64, operands="bf16")),
    "k_grouped": lambda device: _gemm(KGrouped(device, "tn", [128, 128], 16, 32, c=None)),
    "per_head": lambda device: _gemm(PerHead(device, "bhr,hdr->bhd", 9, 2, 128, 128, operands="fp8")),
    "batch_sum": lambda device: _gemm(BatchSum(device, 2, 64, 64, 64, dtype=torch.bfloat16)),
    "skip_head_mid": lambda device: _gemm(SkipHeadMid(device, 9, 2, (64, 64, 64), 128)),
    "cublaslt": _cublaslt,
    "swiglu": _swiglu,
    "moe": _moe,
    "cast": _cast,
    "logits": _logits,
    "prenorm": _prenorm,
}
every_example = pytest.mark.parametrize("name", EXAMPLES)
every_machine = pytest.mark.parametrize("where", ["cpu", "stub", pytest.param("cuda", marks=pytest.mark.gpu)])


class Machine:
    """The reference on the CPU, the launcher on the stub driver, or the kernels on a GPU."""

    def __init__(self, device, driver=None):
        self.device, self.driver = device, driver

    def outcome(self, call):
        """The call's results. The stub computes none, so there it is the kernels, and which pointers are null."""
        if self.driver is None:
            return [x.view(torch.uint8) if x.itemsize == 1 else x for x in call()]
        self.driver.clear()
        call()
        return [(launch.name, launch.grid, _null_pointers(launch)) for launch in self.driver.launches]

    def assert_alike(self, call, plain_call):
        """`call` comes second, so that it meets a warm plan."""
        expected = self.outcome(plain_call)
        for result, wanted in zip(self.outcome(call), expected, strict=True):
            if self.driver is None:
                assert_bitwise_equal(_unwrapped(result).resolve_neg().contiguous(), wanted.contiguous())
            else:
                assert result == wanted


@contextlib.contextmanager
def machine(where):
    with fake_hopper() if where == "stub" else contextlib.nullcontext() as driver:
        yield Machine("cuda" if where == "cuda" else "cpu", driver)


def _null_pointers(launch):
    leaves = launch.spec.params.leaves
    return [path for path, (_, field) in leaves.items() if field.kind == "pointer" and launch[path] == 0]


def _unwrapped(x):
    return torch.Tensor.as_subclass(x.wait() if hasattr(x, "wait") else x, torch.Tensor)
