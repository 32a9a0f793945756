"""Where and when a GEMM runs: streams, threads, processes, graphs and settings, and what else it changes."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deep_gemm
from deep_gemm.runtime import plan
from tests.support.cases import FAMILIES, Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_same_bits
from tests.support.gpu import captured, launches, stall
from tests.support.settings import compile_mode, sm_budget
from tests.support.tensors import bits

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_inputs_are_unchanged(device, family):
    case = FAMILIES[family](device)
    before = {name: getattr(case, name).clone() for name in case.input_names if name != "d"}
    case.run()
    for name, tensor in before.items():
        assert_same_bits(getattr(case, name), tensor, f"in {name}")


@every_family
def test_autograd_notices_the_overwrite(device, family):
    case = FAMILIES[family](device)
    for _ in ("cold", "warm"):
        loss = (torch.ones((), device=device, requires_grad=True) * case.d).sum()
        case.launch()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@every_family
def test_inference_mode(device, family):
    """Tensors made in this mode have no version counter to bump."""
    with torch.inference_mode():
        FAMILIES[family](device).run()


@every_family
def test_call_from_a_new_thread(device, family):
    """A new thread has no CUDA context until something gives it one."""
    case = FAMILIES[family](device)
    for _ in ("cold", "warm"):
        case.reset()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(case.launch).result()
        case.check()


@pytest.mark.gpu
@every_family
def test_runs_on_the_current_stream(family):
    """On any other stream, the GEMM would not wait for its input."""
    case = FAMILIES[family]("cuda")
    case.run()
    factor = getattr(case, case.factor_name)
    values = factor.clone()
    factor.zero_()
    case.reset()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        factor.copy_(values)
        case.launch()
    torch.cuda.synchronize()
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [7, 300])
def test_threads_share_a_plan_on_their_own_streams(m):
    cases = [Dense("cuda", m, 256, 2048, dtype=torch.float32, c="in_place", values="integer", seed=i) for i in range(4)]
    repeats, start = 32, threading.Barrier(len(cases))

    def accumulate(case):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            stall()
            case.reset()
            for _ in range(repeats):
                case.launch()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(accumulate, cases))
    torch.cuda.synchronize()
    for case in cases:
        case.alpha = repeats
        case.check()


@pytest.mark.gpu
@every_family
def test_runs_on_the_device_of_its_tensors(family):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1", "cuda:0"):
        FAMILIES[family](device).run()
        assert torch.cuda.current_device() == 0


@pytest.mark.heavy
def test_first_calls_of_a_forked_process(device):
    root = Path(__file__).parent.parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    command = [sys.executable, "-m", "tests.support.first_calls", device]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == list(FAMILIES)


@pytest.mark.gpu
@every_family
def test_graph_replays_with_new_data_and_routing(family):
    case = FAMILIES[family]("cuda")
    case.run()
    graph = captured(case.launch)
    for _ in range(3):
        if case.routing is not None:
            case.route([*case.sizes[1:], case.sizes[0]])
        getattr(case, case.factor_name).mul_(1.5)
        case.reset()
        graph.replay()
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["row_ids", "prefix_sums", "ragged", "masked"])
def test_graph_captured_with_no_tokens_replays_with_many(form):
    empty = [0] * 4
    case = (
        Masked("cuda", empty, 1024, 264, 256) if form == "masked" else Contiguous("cuda", form, empty, 264, 256, m=1024)
    )
    graph = captured(case.launch)
    for sizes in ([0, 1024, 0, 0], [1, 2, 3, 4], [200, 0, 130, 300], empty):
        case.route(sizes)
        case.reset()
        graph.replay()
        case.check()


@pytest.mark.gpu
def test_graph_outlives_the_plan_it_was_captured_from():
    case = FAMILIES["many_rows"]("cuda")
    graph = captured(case.launch)
    plan.cache.clear()
    FAMILIES["many_rows"]("cuda").run()
    graph.replay()
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2, 3])
@every_family
def test_a_few_sms_do_all_the_work(family, count):
    with sm_budget(count):
        FAMILIES[family]("cuda").run()


# Each has more tiles than the GPU has SMs, or a K that invites a split.
WIDE_CASES = {
    "few_rows": lambda: Dense("cuda", 8, 20480, 256),
    "long_k": lambda: Dense("cuda", 8, 2112, 7168),
    "many_rows": lambda: Dense("cuda", 2304, 2304, 256),
    "weight_gradient": lambda: Dense("cuda", 2304, 2304, 256, block_n=1, dtype=torch.float32, c="in_place"),
    "row_ids": lambda: Contiguous("cuda", "row_ids", [100] * 20, 2048, 256),
    "masked": lambda: Masked("cuda", [10] * 20, 16, 2048, 256),
    "k_grouped": lambda: KGrouped("cuda", "nt", [128] * 5, 1152, 1280),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDE_CASES)
def test_sm_budget_caps_the_grid(name):
    case = WIDE_CASES[name]()
    case.run()
    for count in (min(129, deep_gemm.get_num_sms()), 3):
        with sm_budget(count):
            case.run()
            assert launches(case.launch)[-1] <= count


@pytest.mark.gpu
@every_family
def test_compile_mode_launches_nothing(family):
    case = FAMILIES[family]("cuda")
    case.reset()
    before = case.d.clone()
    with compile_mode():
        case.launch()
    assert_same_bits(case.d, before)
    case.run()


@pytest.mark.gpu
@pytest.mark.heavy
def test_compile_mode_warm_up_over_every_m():
    """SGLang does this for each weight, with tensors that it never fills."""
    case = Dense("cuda", 16384, 256, 512)
    with compile_mode():
        for m in range(1, 16385):
            deep_gemm.fp8_gemm_nt((case.a[:m], case.scale_a[:m]), case.rhs, case.d[:m])
    assert bits(case.d).eq(-1).all()
    case.run()
