"""Every call follows the settings and the context that it finds, and leaks nothing to other threads."""

import contextlib
import ctypes
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_gemm
from deep_gemm.runtime import device as runtime_device
from deep_gemm.runtime import plan
from tests.stub_driver import GREEN_CONTEXT, GREEN_SMS, GREEN_STREAM, fake_hopper
from tests.support import gpu
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.experts import Layer
from tests.support.operations import EXAMPLES, every_machine, machine
from tests.support.settings import compile_mode, sm_budget

WITH_KERNELS = [name for name in EXAMPLES if name != "cublaslt"]
SPLIT_SHAPES = [(8, 2112, 7168), (32, 256, 7168)]  # On a whole GPU these take clusters of more than 2.


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_pdl_needs_both_its_setting_and_the_whole_gpu(name):
    """Under a budget, the next kernel's early CTAs would take the spared SMs."""
    example = EXAMPLES[name]("cpu")
    with fake_hopper() as driver:
        for pdl, sms, expected in (True, 0, True), (True, 112, False), (True, 132, True), (False, 0, False):
            deep_gemm.set_pdl(pdl)
            deep_gemm.set_num_sms(sms)
            driver.clear()
            example()
            assert {launch.pdl for launch in driver.launches} == {expected}


@pytest.mark.gpu
def test_gemms_under_a_budget_wait_for_each_other():
    case = Dense("cuda", 512, 1024, 1024)
    case.launch()
    assert gpu.programmatic_edges(lambda: [case.launch(), case.launch()]) == [True]
    with sm_budget(112):
        assert gpu.programmatic_edges(lambda: [case.launch(), case.launch()]) == [False]


@pytest.mark.parametrize("where", ["stub", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logits_follow_each_new_budget(where):
    with machine(where) as it:
        example, whole = EXAMPLES["logits"](it.device), deep_gemm.get_num_sms()
        for sms in (16, 0, 16):
            with sm_budget(sms):
                example()
                ctas = it.driver.launches[-1].grid[0] if it.driver else gpu.launches(example)[-1]
            assert ctas == (sms or whole)


def long_prenorm(device):
    a, b = torch.ones(8, 16384, dtype=torch.bfloat16, device=device), torch.ones(24, 16384, device=device)
    outputs = torch.zeros(8, 24, device=device), torch.zeros(8, device=device)
    deep_gemm.tf32_hc_prenorm_gemm(a, b, *outputs)
    return outputs


@pytest.mark.parametrize("how", ["stream", "current"])
def test_a_green_context_sets_the_budget_and_the_largest_cluster(how, monkeypatch):
    calls = [*(Dense("cpu", *shape).launch for shape in SPLIT_SHAPES), lambda: long_prenorm("cpu")]
    with fake_hopper() as driver, monkeypatch.context() as patch:
        for call in calls:
            call()
        assert min(launch.cluster for launch in driver.launches) > 2
        driver.clear()
        patch.setattr(runtime_device, "current_stream", lambda device: GREEN_STREAM if how == "stream" else 0)
        driver.context = 0 if how == "stream" else GREEN_CONTEXT
        for call in (*calls, EXAMPLES["logits"]("cpu")):
            call()
        assert all(launch.cluster <= 2 and launch.grid[0] <= GREEN_SMS for launch in driver.launches)
        assert driver.launches[-1].grid[0] == GREEN_SMS
        deep_gemm.set_num_sms(5)
        EXAMPLES["logits"]("cpu")()
        assert driver.launches[-1].grid[0] == 5


@contextlib.contextmanager
def green_stream(sms):
    """A stream of a new green context, which stays: torch's allocator may still hold memory for the stream."""
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "cuGreenCtxStreamCreate"):
        pytest.skip("needs a driver with green contexts")
    whole, part = (ctypes.c_uint64 * 64)(), (ctypes.c_uint64 * 64)()  # Room for a CUdevResource each.
    description, green, stream, groups = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint(1)
    index, sm_resource, default_stream, non_blocking = torch.cuda.current_device(), 1, 1, 1
    gpu.driver("cuDeviceGetDevResource", index, whole, sm_resource)
    gpu.driver("cuDevSmResourceSplitByCount", part, ctypes.byref(groups), whole, None, 0, sms)
    gpu.driver("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    gpu.driver("cuGreenCtxCreate", ctypes.byref(green), description, index, default_stream)
    gpu.driver("cuGreenCtxStreamCreate", ctypes.byref(stream), green, non_blocking, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(external := torch.cuda.ExternalStream(stream.value)):
        yield external
    external.synchronize()


@pytest.mark.gpu
@pytest.mark.heavy
def test_calls_on_the_stream_of_a_green_context():
    cases = [Dense("cuda", *shape) for shape in SPLIT_SHAPES]
    with green_stream(16) as stream:
        limits = runtime_device.limits(stream.device_index, stream.cuda_stream)
        for case in cases:
            case.output()
        outputs = long_prenorm("cuda")
    assert 16 <= limits.sms <= 32
    assert limits.max_cluster == 2
    for case in cases:
        case.check()
    assert all((output == 16384).all() for output in outputs)


@every_machine
@pytest.mark.parametrize("name", ["cast", "logits", "moe"])
def test_compile_mode_still_computes_what_a_call_returns(where, name):
    def in_compile_mode():
        with compile_mode():
            return example()

    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        it.assert_alike(in_compile_mode, example)


@every_machine
def test_compile_mode_still_computes_a_layer(where):
    def in_compile_mode():
        with compile_mode():
            return [layer(x)]

    with machine(where) as it, torch.no_grad():
        layer, x = deep_gemm.nn.Fp8Linear(128, 128, device=it.device), torch.randn(4, 128, device=it.device)
        it.assert_alike(in_compile_mode, lambda: [layer(x)])


@pytest.mark.parametrize("where", ["stub", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["dense", "row_ids", "k_grouped", "batch_sum", "swiglu", "prenorm"])
def test_compile_mode_stops_only_its_own_thread(where, name):
    def beside_compile_mode():
        with compile_mode(), ThreadPoolExecutor(1) as pool:
            return pool.submit(example).result()

    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        for _ in ("cold", "warm"):
            with compile_mode():
                assert not any(x.view(torch.uint8).any() for x in example())
            assert not it.driver or (it.driver.loads and not it.driver.launches)
        it.assert_alike(beside_compile_mode, example)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cublaslt_sets_no_switch_that_another_thread_could_see(device, dtype):
    def switches():
        matmul = torch.backends.cuda.matmul
        precision = matmul.fp32_precision if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        return precision, matmul.allow_bf16_reduced_precision_reduction

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace != "deepgemm_hopper":
                seen.add(switches())
                return operator(*args, **kwargs or {})
            with self:  # So that it sees what the operator does inside.
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)

    seen, x = set(), torch.ones(16, 16, dtype=dtype, device=device)
    d = torch.empty_like(x)
    with Watcher():
        deep_gemm.cublaslt_gemm_nt(x, x, d)
    assert seen == {switches()}
    assert (d == 16).all()


RANGED = {
    "dense": lambda m: Dense("cpu", m, 128, 256).lay_out(scale_a="column_major"),
    "row_ids": lambda m: Contiguous("cpu", "row_ids", [5, 1], 128, 256, m=m).lay_out(scale_a="column_major"),
    "ragged": lambda m: Contiguous("cpu", "ragged", [5, m - 5], 128, 256),
    "moe": lambda m: Layer("cpu", m),
}


@pytest.mark.parametrize("name", RANGED)
def test_one_plan_covers_a_range_of_m(name):
    with fake_hopper() as driver:
        for m in range(161, 177):
            RANGED[name](m).launch()
            assert m in driver.launches[-1].values.values() or driver.launches[-1].grid[0] == m
        assert len(plan.cache) == 1


def test_one_plan_covers_a_range_of_expected_rows():
    case = Masked("cpu", [5, 1], 256, 128, 128)
    with fake_hopper():
        for expected_m in range(17, 33):
            deep_gemm.m_grouped_fp8_gemm_nt_masked(case.lhs, case.rhs, case.d, case.routing, expected_m)
        assert len(plan.cache) == 1


def test_a_warm_plan_still_refuses_ids_for_fewer_rows():
    with fake_hopper():
        RANGED["row_ids"](170).launch()
        case = RANGED["row_ids"](171)
        case.routing = case.routing[:170]
        with pytest.raises(deep_gemm.InputError, match=r"`grouped_layout` has shape \(170,\)"):
            case.launch()


def test_a_cast_of_any_number_of_tokens_brings_its_own_sizes():
    with fake_hopper() as driver:
        for tokens in (5, 300, 5):
            (_, scales), (transpose, _) = deep_gemm.per_token_cast_to_fp8_and_transpose(torch.ones(tokens, 256))
            launch = driver.launches[-1]
            assert (launch["source.rows"], launch.grid[0]) == (tokens, 2 * -(-tokens // 128))
            assert launch["straight.scales.segment_stride"] == scales.stride(1)
            assert launch["transposed.data.pitch"] == transpose.stride(0)


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 3)
    with fake_hopper() as driver:
        for k in range(1, 9):
            deep_gemm.per_token_cast_to_fp8(torch.ones(2, 128 * k))
            assert 1 <= len(plan.cache) <= 3
        assert len(driver.launches) == 8


def test_the_choice_of_kernel_is_logged(caplog, capsys):
    with fake_hopper() as driver, caplog.at_level(logging.DEBUG, "deep_gemm"):
        Dense("cpu", 8, 128, 256).launch()
    assert f"N=128 K=256: {driver.launches[0].name}" in caplog.text
    assert not capsys.readouterr().out
