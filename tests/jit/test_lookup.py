"""What makes a kernel a different one, where it is looked for, and the variables that act on a look-up."""

import shutil

import pytest

from tests.jit.machine import snapshot, warnings_in

TWO_KERNELS = "[load(spec(0, name, (f'deep_gemm/{name}.cuh',))) for name in ('first', 'second')]"


@pytest.fixture
def headers(machine):
    folder = machine.install_package(machine.root / "copy")
    (folder / "first.cuh").write_text("#include <deep_gemm/middle.cuh>\n")
    (folder / "middle.cuh").write_text('#include <deep_gemm/first.cuh>\n  #  include "leaf.cuh"\n')
    (folder / "leaf.cuh").write_text("// Old.\n")
    (folder / "second.cuh").write_text("#include <deep_gemm/common.cuh>\n")
    return folder


def test_editing_a_header_rebuilds_only_the_kernels_that_reach_it(machine, headers):
    machine.run(TWO_KERNELS)
    (headers / "leaf.cuh").write_text("// New.\n")
    machine.run(TWO_KERNELS)
    assert machine.compiled() == ["first", "first", "second"]


def test_another_cutlass_rebuilds_everything(machine, headers):
    machine.run(TWO_KERNELS)
    cutlass = headers.parent / "cutlass"
    cutlass.unlink()
    cutlass.mkdir()
    (cutlass / "version.h").write_text("#define CUTLASS_MAJOR 9\n#define CUTLASS_MINOR 0\n#define CUTLASS_PATCH 0\n")
    machine.run(TWO_KERNELS)
    assert len(machine.entries()) == 4


def test_a_header_replaced_under_a_running_process_does_not_poison_the_cache(machine, headers):
    result = machine.run(f"""
        kernel = spec(0, headers=("deep_gemm/first.cuh",))
        jit.find(kernel)
        Path({str(headers / "leaf.cuh")!r}).write_text("// New.")
        load(kernel)
    """)
    assert "headers have changed" in warnings_in(result)[0]
    assert not machine.entries()


def test_flags_reach_the_compiler_and_the_key(machine):
    machine.run("load(1)")
    machine.run("load(1)", DG_JIT_CPP_STANDARD=20, DG_JIT_WITH_LINEINFO=0, DG_JIT_DISABLE_SHORTCUT_CACHE=1)
    machine.run("load(1)", DG_JIT_CPP_STANDARD=17)
    machine.run("load(1)", DG_JIT_WITH_LINEINFO=1)
    usual, old_standard, line_info = map(set, machine.compiles())
    assert {"--gpu-architecture=sm_90a", "--std=c++20", "-DNDEBUG"} <= usual
    assert "--std=c++17" in old_standard - usual
    assert "--generate-line-info" in line_info - usual


def test_each_toolchain_has_its_own_folder(machine):
    machine.run("assert load(1) == '13.0.1'")
    machine.run("assert load(1) == '13.0.2'", FAKE_NVCC_VERSION="13.0.2")
    machine.run("load(1)", NVCC_APPEND_FLAGS="--use_fast_math")
    assert len({path.parent for path in machine.entries()}) == 3
    assert len({path.name for path in machine.entries()}) == 1


def test_with_no_compiler_the_newest_entry_that_the_driver_runs_is_taken(machine):
    for version in "12.9.1", "12.10.1", "13.0.1":
        machine.run("load(1)", FAKE_NVCC_VERSION=version)
    machine.nvcc.unlink()
    machine.run("pretend_driver(13, 0); assert load(1) == '13.0.1'")
    machine.run("pretend_driver(12, 4); assert load(1) == '12.10.1'")


def test_read_only_folders_come_before_the_cache_and_are_never_written(machine):
    machine.run("load(1)", FAKE_NVCC_VERSION="12.8.1")
    shared = machine.root / "shared"
    shutil.move(machine.cache, shared)
    machine.run("load(1)")
    before = snapshot(shared)
    machine.run("assert load(1) == '12.8.1'; load(2)", DG_JIT_READONLY_DIRS=f"{machine.root / 'absent'}:{shared}")
    assert snapshot(shared) == before
    assert machine.compiled() == ["fill_1", "fill_1", "fill_2"]


def test_disabled_compiling_names_the_kernel_and_the_command(machine):
    machine.run("load(1)", FAKE_NVCC_VERSION="12.8.1")
    program = "load(1); jit.compile_in_background(lambda: [spec(3)]); load(2)"
    message = machine.error(program, DG_JIT_DISABLE_COMPILE=1)
    assert "fill_2" in message and "python -m deep_gemm precompile --all" in message
    assert machine.compiled() == ["fill_1"]


def test_a_failed_compile_shows_the_compilers_words_and_caches_nothing(machine):
    message = machine.error("load(spec(1, 'broken'))")
    assert "could not compile broken" in message and "the compiler objects" in message
    assert not machine.entries()


def test_ptxas_check_rejects_local_memory_even_in_a_cached_kernel(machine):
    machine.run("load(1)", DG_JIT_PTXAS_CHECK=1)
    machine.run("load(2)", FAKE_NVCC_STACK=80)
    assert "fill_2 uses local memory" in machine.error("load(2)", DG_JIT_PTXAS_CHECK=1)


PRINTED = {
    "DG_JIT_PRINT_COMPILER_COMMAND": "--gpu-architecture=sm_90a",
    "DG_JIT_PRINT_LOAD_TIME": "loaded fill_1",
    "DG_JIT_PTXAS_VERBOSE": "bytes spill stores",
}


@pytest.mark.parametrize("variable", [*PRINTED, "DG_JIT_DEBUG", "DG_UNRELATED"])
def test_each_variable_prints_its_own_information(machine, variable):
    output = machine.run("load(1)", **{variable: 1}).stdout
    for name, text in PRINTED.items():
        assert (text in output) == (variable in (name, "DG_JIT_DEBUG"))
