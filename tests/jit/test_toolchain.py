"""Finding a compiler, and refusing one."""

from tests.jit.machine import warnings_in

PRINT_NVCC = "print(choice.require().path)"


def test_nvcc_is_searched_for_in_the_documented_order(machine):
    root = machine.root
    machine.environment |= {"CUDA_HOME": root / "cuda_home", "CUDA_PATH": root / "cuda_path"}
    machine.environment["DG_JIT_NVCC_COMPILER"] = "named/nvcc"
    (machine.site / "nvidia" / "cuda_nvcc" / "bin").mkdir(parents=True)  # The CUDA 12 wheel, which has no nvcc.
    folders = ["named", "cuda_home/bin", "cuda_path/bin", "bin", "site/nvidia/cu13/bin", "system/bin"]
    for nvcc in [machine.install_nvcc(root / folder) for folder in folders]:
        assert machine.run(PRINT_NVCC).stdout.strip() == str(nvcc)
        nvcc.unlink()


def test_links_to_an_environment_are_not_resolved(machine):
    machine.nvcc.unlink()
    machine.install_nvcc(machine.root / "elsewhere" / "cu13" / "bin")
    (machine.site / "nvidia").symlink_to(machine.root / "elsewhere")
    assert machine.run(PRINT_NVCC).stdout.strip() == str(machine.site / "nvidia" / "cu13" / "bin" / "nvcc")


def test_a_named_compiler_that_does_not_work_is_passed_over_with_one_warning(machine):
    (warning,) = warnings_in(machine.run("load(1); load(2)", DG_JIT_NVCC_COMPILER=machine.root / "typo"))
    assert "DG_JIT_NVCC_COMPILER" in warning and "typo" in warning


def test_nvcc_stands_in_for_a_missing_nvrtc_with_one_warning(machine):
    (warning,) = warnings_in(machine.run("load(1); load(2); load(1)", DG_JIT_USE_NVRTC=1))
    assert "NVRTC cannot be used" in warning
    assert machine.compiled() == ["fill_1", "fill_2"]


def test_with_no_compiler_the_error_lists_what_was_tried_and_the_fix(machine):
    machine.nvcc.unlink()
    message = machine.error("load(1)", CUDA_HOME=machine.root / "gone")
    tried = ["nvcc from CUDA_HOME", "nvcc from PATH", "nvcc from NVIDIA's wheels", "system/bin/nvcc", "nvrtc from"]
    assert [text for text in ["fill_1", *tried] if text not in message] == []
    assert message.count("pip install") == 1
    assert "nvidia-cuda-nvrtc-cu12" in machine.error("pretend_driver(12, 8); load(1)")


def test_a_compiler_too_old_for_the_kernels_is_refused_by_name(machine):
    message = machine.error("load(1)", FAKE_NVCC_VERSION="12.2.140")
    assert f"{machine.nvcc}: CUDA 12.2.140 is too old" in message


def test_a_compiler_too_new_for_the_driver_is_refused_by_name(machine):
    message = machine.error("pretend_driver(12, 8); load(1)")
    assert f"{machine.nvcc}: CUDA 13.0.1 is too new for the driver, which supports CUDA 12.8" in message
    machine.run("pretend_driver(12, 4); load(1)", FAKE_NVCC_VERSION="12.9.86")


def test_an_nvcc_with_no_host_compiler_is_refused(machine):
    (machine.root / "bin" / "g++").unlink()
    assert "no g++" in machine.error("load(1)")
    machine.run("load(1)", NVCC_CCBIN="clang++")


def test_a_library_that_is_not_nvrtc_is_refused(machine):
    library = machine.site / "nvidia" / "cu13" / "lib" / "libnvrtc.so.13"
    library.parent.mkdir(parents=True)
    library.write_text("cut short")
    assert f"{library}: it does not tell its version" in machine.error("hide_nvcc(); load(1)")
