"""`deep_gemm.testing`."""

import json
import os

import pytest
import torch

from deep_gemm.testing import (
    assert_bitwise_equal,
    bench,
    bench_kineto,
    calc_diff,
    count_bytes,
    get_arch_major,
    ignore_env,
    test_filter,
)
from deep_gemm.testing.bench import Span, mean_duration


def test_calc_diff():
    x, y, zeros = torch.tensor([3.0, 0.0]), torch.tensor([0.0, 4.0]), torch.zeros(2)
    assert [calc_diff(x, other) for other in (x, y, -x, zeros)] == [0, 1, 2, 1]
    assert calc_diff(x.bfloat16(), 2 * x) == pytest.approx(0.2)
    assert calc_diff(zeros, zeros) == 0


def test_count_bytes_looks_through_containers():
    pair = torch.empty(3, 5, dtype=torch.float8_e4m3fn), torch.empty(2)
    assert count_bytes(pair, None, [[torch.empty(4, dtype=torch.bfloat16), None]]) == 15 + 8 + 8


def test_bitwise_equality_ignores_strides_and_accepts_nan():
    x = torch.tensor([[1.0, torch.nan], [3.0, 4.0]])
    for tensor in (x, x.to(torch.float8_e4m3fn), x[:0]):
        assert assert_bitwise_equal(tensor, tensor.T.contiguous().T) is None


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.tensor([[0.0, 0.0], [-0.0, 0.0]]), r"logits: 1 of 4 elements differ; the first is at \(1, 0\)"),
        (torch.zeros(4), r"\(2, 2\) differs from torch.float32 \(4,\)"),
        (torch.zeros(2, 2, dtype=torch.int32), "torch.int32"),
    ],
)
def test_bitwise_equality_says_what_differs(other, message):
    with pytest.raises(AssertionError, match=message):
        assert_bitwise_equal(torch.zeros(2, 2), other, "logits")


def test_the_filter_decides_at_each_call():
    answers = iter([True, False])
    double = test_filter(lambda: next(answers))(lambda x: 2 * x)
    assert [double(3), double(3)] == [6, None]


def test_an_ignored_variable_comes_back_even_after_an_error(monkeypatch):
    monkeypatch.setenv("DG_EXAMPLE", "1")
    assert ignore_env("DG_EXAMPLE", lambda: False)(lambda: os.environ["DG_EXAMPLE"])() == "1"
    with pytest.raises(KeyError):
        ignore_env("DG_EXAMPLE", lambda: True)(lambda: os.environ["DG_EXAMPLE"])()
    assert os.environ["DG_EXAMPLE"] == "1"


def test_kernels_are_matched_by_substring():
    spans = [Span("gemm_wide", 0, 2), Span("cast", 2, 3), Span("gemm_wide", 3, 7), Span("gemm_thin", 7, 16)]
    assert mean_duration(spans, "wide", allow_several=False) == 3
    assert mean_duration(spans, "absent", allow_several=False) == 0
    assert mean_duration(spans, "gemm_", allow_several=True) == 5
    with pytest.raises(AssertionError, match="gemm_thin, gemm_wide"):
        mean_duration(spans, "gemm_", allow_several=False)


def test_nothing_is_profiled_under_nvidia_tools(monkeypatch):
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    assert bench_kineto(pytest.fail, "a") == 1
    assert bench_kineto(pytest.fail, ("a", "b")) == (1, 1)


@pytest.mark.gpu
def test_bench_makes_the_calls_it_is_asked_for():
    calls = torch.zeros((), device="cuda")
    assert bench(lambda: calls.add_(1), num_warmups=2, num_tests=3, high_precision=True) > 0
    assert calls.item() == 5
    assert get_arch_major() == 9


@pytest.mark.gpu
@pytest.mark.heavy  # The profiler and compute-sanitizer exclude each other.
def test_bench_kineto_finds_kernels_by_name(tmp_path):
    x, trace = torch.ones(1000, device="cuda"), tmp_path / "trace.json"
    found, absent = bench_kineto(x.neg, ("neg", "reduce"), 3, suppress_kineto_output=True, trace_path=str(trace))
    assert found > 0 == absent  # Flushing the L2 is a reduction, but not the caller's.
    assert json.loads(trace.read_text())["traceEvents"]
