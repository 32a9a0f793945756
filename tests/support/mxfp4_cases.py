"""Seeded problems with MXFP4 weights, for the GEMMs that end in an activation and for a whole layer of experts."""

import torch
import torch.nn.functional as F

import deep_gemm
from deep_gemm.activation import ReLU2, SwiGLU
from tests.support import moe
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.checks import assert_guards_intact, assert_same_bits
from tests.support.mxfp4 import checkpoint, decoded
from tests.support.tensors import FP8, bits, blank, ceil_div


def assert_rows_close(got, expected, tolerance):
    norms = expected.double().norm(dim=-1)
    errors = (got.double() - expected).norm(dim=-1) / norms.maximum(norms.mean())
    assert errors.max() <= tolerance


class Activated:
    """`form` is "dense", "ragged" or "masked"."""

    def __init__(self, device, form, sizes, inner, k, gated):
        n, self.form, self.gated = inner * (1 + gated), form, gated
        if form == "dense":
            self.gemm = Dense(device, sum(sizes), n, k).in_mxfp4()
        elif form == "ragged":
            self.gemm = Contiguous(device, form, sizes, n, k).in_mxfp4()
        else:
            self.gemm = Masked(device, sizes, max(sizes) + 10, n, k).in_mxfp4()
        rows = self.gemm.a.shape[:-1]
        self.d = blank((*rows, inner), FP8, device), blank((*rows, ceil_div(inner, 128)), torch.float32, device)

    def launch(self):
        gemm, activation = self.gemm, SwiGLU() if self.gated else ReLU2()
        if self.form == "dense":
            return deep_gemm.fp8_gemm_nt_swiglu(gemm.lhs, gemm.rhs, self.d, activation=activation)
        function = getattr(deep_gemm, f"m_grouped_fp8_gemm_nt_{self.form}_swiglu")
        hint = [gemm.expected_m] if self.form == "masked" else []
        return function(gemm.lhs, gemm.rhs, self.d, gemm.routing, *hint, activation=activation)

    def run(self):
        self.launch()
        (data, scales), product = self.d, self.gemm.expected().value
        inner, live = data.shape[-1], ~product[..., 0].isnan()
        expected = F.silu(product[..., :inner]) * product[..., inner:] if self.gated else product.relu().square()
        got = data.double() * scales.repeat_interleave(128, -1)[..., :inner]
        assert_rows_close(got[live], expected[live], 2**-4)  # The most that rounding to E4M3 moves a value.
        assert (bits(data)[~live] == -1).all()
        for tensor in self.d:
            assert_guards_intact(tensor)


class Experts:
    """The arguments of `fp8_moe`. The weights that `in_fp8` names hold the same values, with a scale for each row."""

    def __init__(self, device, tokens, hidden=352, inner=160, gated=True, in_fp8=()):
        generator = torch.Generator().manual_seed(tokens)
        self.x = moe.inputs("cpu", tokens, 2, 4, hidden)["x"].to(device)
        self.weights, self.ids = torch.rand(tokens, 4, generator=generator).to(device).topk(2)
        self.activation = SwiGLU() if gated else ReLU2()
        for name, n, k in ("gate_up", inner * (1 + gated), hidden), ("down", hidden, inner):
            stored = [x.to(device) for x in checkpoint("cpu", 4, n, k, exponents=(120, 123))]
            setattr(self, name, self._in_fp8(decoded(*stored)) if name in in_fp8 else deep_gemm.prepare_mxfp4(*stored))
            setattr(self, f"bias_{name}", torch.randn(4, n, generator=generator).to(device))

    def launch(self, **options):
        options = {"activation": self.activation} | options
        return deep_gemm.fp8_moe(self.x, self.gate_up, self.down, self.ids, self.weights, **options)

    def run(self, **options):
        """Checks the result as that of an FP8 layer with the same values. On the CPU it has that layer's bits."""
        y = self.launch(**options)
        pairs = [w if isinstance(w, tuple) else self._in_fp8(w.dequantize()) for w in (self.gate_up, self.down)]
        pairs = [(data.cpu(), scales.cpu()) for data, scales in pairs]
        options = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in options.items()}
        tensors = self.x.cpu(), *pairs, self.ids.cpu(), self.weights.cpu()
        call = dict(zip(moe.POSITIONAL, tensors, strict=True)) | {"activation": self.activation} | options
        moe.check(y.cpu(), call)
        if not y.is_cuda:
            assert_same_bits(y, deep_gemm.fp8_moe(**call))
        return y

    @staticmethod
    def _in_fp8(values):
        return (values.float() * 2**8).to(FP8), values.new_full((*values.shape[:2], 1), 2**-8, dtype=torch.float32)
