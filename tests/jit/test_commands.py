"""`python -m deep_gemm precompile`, `cache` and `info`."""

import json
import subprocess
import sys

import pytest

from deep_gemm import cli
from deep_gemm.jit import toolchain
from tests.jit.machine import PACKAGE, snapshot


def test_help_lists_every_command_and_imports_none(machine):
    program = """
        try:
            command("--help")
        finally:
            assert not [name for name in sys.modules if name.startswith(("deep_gemm.cli.", "torch", "tqdm"))]
    """
    output = machine.run(program, COLUMNS=200).stdout
    assert [name for name in cli.COMMANDS if f"    {name}" not in output] == []
    assert "Compile kernels ahead of time" in output


def test_the_module_runs_as_a_program(tmp_path):
    command = [sys.executable, "-m", "deep_gemm", "cache", "list", "--dir", tmp_path]
    assert subprocess.check_output(command, cwd=PACKAGE.parent, text=True) == f"{tmp_path}: no kernels\n"


def test_precompile_takes_several_shapes_and_builds_each_kernel_once(machine):
    arguments = "precompile", "--shape", 256, 512, "--shape", 8, 16, "--max-m", 64
    result = machine.command(*arguments)
    assert "3/3" in result.stderr and str(machine.cache) in result.stdout
    machine.command(*arguments)
    assert machine.compiled() == ["dense_256_512_64", "dense_8_16_64", "fill_0"]


def test_the_command_that_a_forbidden_compile_suggests_works_as_it_is(machine):
    machine.environment["DG_JIT_DISABLE_COMPILE"] = 1
    machine.command(*machine.error("load(2)").partition("python -m deep_gemm")[2].split())
    machine.run("load(2)")


def test_precompile_builds_the_families_that_a_model_needs(machine):
    config = {"model_type": "qwen3_moe", "hidden_size": 512, "num_hidden_layers": 2, "num_experts": 8}
    (machine.root / "config.json").write_text(json.dumps(config))
    result = machine.command("precompile", "--model", "config.json", "--tp", 3, "--max-m", 9, "--shape", 8, 16)
    assert "config.json: casts, fp8, experts" in result.stdout
    assert machine.compiled() == ["casts", "dense_8_16_9", "experts", "fill_0", "fp8"]


def test_precompile_takes_several_models(machine):
    for name, model_type in ("target.json", "mixtral"), ("draft.json", "llama"):
        config = {"model_type": model_type, "hidden_size": 512, "num_hidden_layers": 2}
        (machine.root / name).write_text(json.dumps(config))
    machine.command("precompile", "--model", "target.json", "--model", "draft.json")
    assert machine.compiled() == ["casts", "experts", "fp8"]


def test_precompile_refuses_a_bad_folder_for_the_wheel_before_it_compiles(machine):
    (machine.root / "dist").touch()
    assert "dist" in machine.command("precompile", "--all", "--wheel", "dist", status=1).stderr
    assert machine.compiled() == []


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 1, "say what to compile"),
        (["--all", "--tp", "2"], 1, "needs --model"),
        (["--model", "absent.json"], 1, "absent.json"),
        (["--shape", "0", "128"], 2, "positive whole number"),
    ],
)
def test_precompile_explains_bad_arguments(machine, arguments, status, words):
    stderr = machine.command("precompile", *arguments, status=status).stderr
    assert words in stderr and "Traceback" not in stderr


def test_precompile_fails_if_it_cannot_save(machine):
    machine.cache.touch()
    assert "could not be saved" in machine.command("precompile", "--all", status=1).stderr


def test_cache_list_and_verify(machine):
    machine.command("precompile", "--all")
    listing = machine.command("cache", "list").stdout
    assert "fill_2" in listing and "3 kernels" in listing and "nvcc-13.0.1" in listing
    assert "none damaged" in machine.command("cache", "verify").stdout
    victim = machine.entries()[1]
    victim.write_bytes(victim.read_bytes()[:-1])
    before = snapshot(machine.cache)
    assert f"{victim}: wrong checksum" in machine.command("cache", "verify", status=1).stdout
    assert snapshot(machine.cache) == before


def test_a_folder_that_does_not_exist_does_not_pass_as_verified(machine):
    assert "absent, which is no folder" in machine.command("cache", "verify", "--dir", "absent", status=1).stderr
    machine.command("cache", "clear", "--dir", "absent")


def test_cache_clear_spares_locks_and_the_files_of_clients(machine):
    machine.command("precompile", "--all")
    entry = machine.entries()[0]
    names = ["locks/rank0.lock", "cache/gemm/kernel.cubin", f"cubins/mine/{entry.name}", "cubins/nvcc-13.0.1/a.kernel"]
    spared = {*(machine.cache / name for name in names), *machine.cache.glob("cubins/*/locks/*")}
    for path in *spared, entry.with_suffix(".ptx"), entry.with_suffix(f".kernel.{'0' * 16}.partial"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert "removed 5 files" in machine.command("cache", "clear").stdout
    assert {path for path in machine.cache.rglob("*") if path.is_file()} == spared


def test_info_reports_what_is_wrong_and_writes_nothing(machine, monkeypatch, capsys):
    machine.run("load(1); load(2)")
    machine.wait_until_no_compile_is_left()
    machine.entries()[0].write_bytes(b"")
    monkeypatch.setenv("DG_JIT_READONLY_DIRS", str(machine.cache))
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(machine.nvcc / "cache"))
    monkeypatch.setenv("DG_JIT_NVCC_COMPILER", str(machine.nvcc))
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "0")
    before = snapshot(machine.root)
    assert cli.main(["info"]) == 0
    facts, _, problems = capsys.readouterr().out.partition("Problems:")
    assert "GPU" in facts and f"13.0.1, {machine.nvcc}" in facts and "2 kernels" in facts
    assert f"1 of the kernels in {machine.cache} cannot be read" in problems and "cannot be written" in problems
    assert snapshot(machine.root) == before


def test_info_survives_having_no_compiler(monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "search", lambda kind: toolchain.Search((), (f"{kind} from PATH: none there",)))
    assert cli.main(["info"]) == 0
    assert "pip install" in capsys.readouterr().out.partition("Problems:")[2]
