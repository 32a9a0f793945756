"""Which of several compilers is used, whose cached kernels it accepts, and the advice about a slow one."""

import pytest

from tests.jit.machine import warnings_in


def chosen(machine, nvrtc, **variables):
    return machine.run(f"pretend_nvrtc{nvrtc}; print(choice.require().identity)", **variables).stdout.strip()


@pytest.mark.parametrize(
    ("nvcc", "nvrtc", "expected"),
    [
        ("13.0.1", (12, 8, 93), "nvcc-13.0.1"),
        ("12.9.86", (12, 10, 1), "nvrtc-12.10.1"),
        ("13.0.88", (13, 0, 48), "nvrtc-13.0.48"),
    ],
)
def test_the_newest_release_wins_and_nvrtc_among_equals(machine, nvcc, nvrtc, expected):
    assert chosen(machine, nvrtc, FAKE_NVCC_VERSION=nvcc) == expected


def test_the_newest_nvcc_that_the_driver_runs_wins_unless_one_is_named(machine):
    old = machine.install_nvcc(machine.root / "old" / "bin", "12.4.1")
    machine.install_nvcc(machine.root / "system" / "bin", "12.9.1")
    machine.environment["CUDA_HOME"] = old.parents[1]
    machine.run("assert load(1) == '13.0.1'")
    machine.run("pretend_driver(12, 4); assert load(1) == '12.9.1'")
    machine.run("assert load(1) == '12.4.1'", DG_JIT_NVCC_COMPILER=old)


@pytest.mark.parametrize(
    ("variables", "nvrtc", "kind"),
    [
        ({"DG_JIT_USE_NVRTC": 0}, (13, 1, 0), "nvcc"),
        ({"DG_JIT_USE_NVRTC": 1}, (12, 8, 0), "nvrtc"),
        ({"DG_JIT_USE_NVRTC": ""}, (13, 1, 0), "nvrtc"),
        ({"DG_JIT_NVCC_COMPILER": "nvcc"}, (13, 1, 0), "nvcc"),
        ({"DG_JIT_NVCC_COMPILER": "nvcc", "DG_JIT_USE_NVRTC": 1}, (12, 8, 0), "nvrtc"),
        ({"NVCC_APPEND_FLAGS": "-ccbin g++ --use_fast_math"}, (13, 1, 0), "nvcc"),
        ({"NVCC_PREPEND_FLAGS": " -ccbin=/opt/conda/bin/c++"}, (13, 1, 0), "nvrtc"),
    ],
)
def test_variables_force_a_kind(machine, variables, nvrtc, kind):
    assert chosen(machine, nvrtc, **variables).startswith(f"{kind}-")


def test_nvrtc_takes_what_an_nvcc_as_new_has_cached(machine):
    machine.run("load(1)")
    machine.run("load(2)", NVCC_APPEND_FLAGS="--use_fast_math")
    machine.nvcc.unlink()
    machine.run("pretend_nvrtc(13, 0, 88); assert load(1) == '13.0.1' and jit.find(spec(2)) is None")
    miss = "assert jit.find(spec(1)) is None"
    machine.run(f"pretend_nvrtc(13, 1, 0); {miss}")
    machine.run(f"pretend_nvrtc(12, 8, 0); pretend_driver(12, 8); {miss}")
    machine.run(f"pretend_nvrtc(13, 0, 88); {miss}", DG_JIT_USE_NVRTC=1)


@pytest.mark.parametrize(
    ("setup", "variables", "advice"),
    [
        ("pass", {}, "run: pip install 'nvidia-cuda-nvrtc==13.*'"),
        ("pretend_driver(12, 8)", {}, "update the NVIDIA driver to version 580 or newer, then run: pip install"),
        ("pass", {"DG_JIT_USE_NVRTC": 0}, "unset DG_JIT_USE_NVRTC, then run: pip install"),
        ("pretend_nvrtc(13, 0, 1)", {"DG_JIT_NVCC_COMPILER": "nvcc"}, "unset DG_JIT_NVCC_COMPILER"),
        ("pretend_driver(12, 8); pretend_nvrtc(12, 9, 1)", {"DG_JIT_NVCC_COMPILER": "nvcc"}, "unset DG_JIT_NVCC"),
    ],
)
def test_a_slow_compiler_gives_one_warning_with_the_way_out(machine, setup, variables, advice):
    (warning,) = warnings_in(machine.run(f"{setup}; load(1); load(2)", FAKE_NVCC_VERSION="12.8.1", **variables))
    assert f"nvcc-12.8.1 gives slower kernels than CUDA 13.0 does. For faster ones, {advice}" in warning
    assert ("pip install" in warning) == ("pip install" in advice)


def test_neither_a_fast_compiler_nor_a_cached_kernel_warns(machine):
    assert not warnings_in(machine.run("load(1)"))
    assert not warnings_in(machine.run("load(2)", FAKE_NVCC_VERSION="12.9.1"))
    machine.run("load(1)", FAKE_NVCC_VERSION="12.8.1")
    assert not warnings_in(machine.run("load(1)", FAKE_NVCC_VERSION="12.8.1"))
