"""Threads that share plans, caches and settings. child.py runs these tests, with no GIL and a stand-in for torch."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from deep_gemm import _C, jit
from deep_gemm.configs.launch import Arg, Launch, Scratch, TensorMap
from deep_gemm.jit import environment
from deep_gemm.jit.layout import INT32, POINTER, TENSOR_MAP, Struct
from deep_gemm.runtime import device, plan, settings
from deep_gemm.runtime.reader import Kind, Role
from tests.jit.machine import Machine
from tests.stub_driver import fake_hopper

THREADS = 8
ADDRESS = 0x7F00_0000_0000
SPEC = jit.KernelSpec("toy", (), "Toy", (), Struct.of(tile=TENSOR_MAP, scratch=POINTER, rows=INT32), threads=128)
TILE = TensorMap("uint8", Arg("x"), (512, Arg("m")), (512,), (128, 64))


@pytest.fixture
def driver():
    with fake_hopper() as driver:
        yield driver


def race(work):
    """The results of `work(number)` in threads that start together."""
    start = threading.Barrier(THREADS, timeout=60)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_the_launcher_leaves_the_gil_off():
    assert not sys._is_gil_enabled()


def test_each_launch_of_a_shared_plan_gets_its_own_tensor_maps(driver):
    # The many maps give each launch many chances to meet another.
    names = [f"tile{index}" for index in range(16)]
    spec = replace(SPEC, params=Struct.of(**dict.fromkeys(names, TENSOR_MAP)))
    shared = plan.make_plan([Launch(spec, dict.fromkeys(names, TILE), (1,))], 0, True)
    repeats = 1000
    race(lambda number: [shared.launch(number, x=ADDRESS + 16 * number, m=1 + number) for _ in range(repeats)])
    launches = driver.launches
    assert len(launches) == THREADS * repeats
    distinct = {(launch.stream, launch.block): launch for launch in launches}.values()
    got = {(launch.stream, tile.address, tile.sizes[1]) for launch in distinct for tile in launch.values.values()}
    assert got == {(number, ADDRESS + 16 * number, 1 + number) for number in range(THREADS)}


def test_calls_are_right_while_plans_are_made_evicted_and_collected(driver, monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 3)
    reader = _C.Reader([Role("x", Kind.TENSOR, False, -1, -2, []), Role("variant", Kind.OPTION, False, -1, 0, [])])
    variants, turns = 5, 500

    def steps(variant):
        values = {"tile": TILE, "scratch": Arg("space"), "rows": Arg("m", times=variant)}
        return [Scratch("space", 256), Launch(replace(SPEC, name=f"toy{variant}"), values, (1,))]

    def call(number):
        for turn in range(turns):
            x, variant = torch.Tensor(ADDRESS + 16 * number, 2 + turn, 512), turn % variants
            key, _, index, arguments = reader.read((x, variant), False)
            found = plan.cache.get(key) or plan.remember(key, plan.make_plan(steps(variant), index, True))
            found.launch_with(number, arguments)
            if turn == 50 * number:
                gc.collect()

    race(call)
    assert sorted(driver.loads) == [f"toy{variant}" for variant in range(variants)]
    got = [(it.stream, it.name, it["tile"].address, it["tile"].sizes[1], it["rows"]) for it in driver.launches]
    assert sorted(got) == sorted(
        (number, f"toy{turn % variants}", ADDRESS + 16 * number, 2 + turn, (2 + turn) * (turn % variants))
        for number in range(THREADS)
        for turn in range(turns)
    )


def test_a_call_sees_whole_settings_and_its_own_compile_mode(driver):
    def work(number):
        seen = set()
        for turn in range(2000):
            settings.set_compile_mode(number % 2)
            settings.set_num_sms(64 * (turn % 2))
            limits = device.limits(number % 2, 0)
            seen.add((limits.sms, limits.all_sms, limits.pdl))
            assert settings.get_compile_mode() == number % 2
        return seen

    assert set().union(*race(work)) == {(132, True, True), (64, False, False)}


def test_each_kernel_is_compiled_once(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name in "DG_JIT_CACHE_DIR", "FAKE_NVCC_STATE":
        monkeypatch.setenv(name, str(machine.environment[name]))
    monkeypatch.setenv("DG_JIT_NVCC_COMPILER", str(machine.nvcc))
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "0")
    specs = [replace(SPEC, name=f"toy{index}") for index in range(6)]
    jit.compile_in_background(lambda: specs[::-1])
    expected = [f"13.0.1\n{spec.source()}".encode() for spec in specs]
    assert race(lambda _: [jit.load(spec) for spec in specs]) == [expected] * THREADS
    assert machine.compiled() == [spec.name for spec in specs]


def test_each_warning_is_given_once(monkeypatch):
    given, topics = [], [f"topic {index}" for index in range(5000)]
    monkeypatch.setattr(environment.warnings, "warn", lambda message, *_, **__: given.append(message))
    race(lambda _: [environment.warn_once(topic) for topic in topics])
    assert len(given) == len(topics)
