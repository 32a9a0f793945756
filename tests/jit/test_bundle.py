"""The companion wheel: packing it, finding it, and surviving a wrong one."""

import json
import subprocess
import sys
import zipfile

import pytest

from deep_gemm._version import __version__
from tests.jit.machine import warnings_in


@pytest.fixture
def wheel(machine):
    scratch = machine.root / "build cache"
    machine.command("precompile", "--all", "--wheel", "dist", DG_JIT_CACHE_DIR=scratch, FAKE_NVCC_VERSION="12.8.1")
    (machine.root / "compiles").write_text("")
    return machine.root / "dist" / f"deep_gemm_kernels-{__version__}-py3-none-any.whl"


@pytest.fixture
def package(machine, wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(machine.site)
    return machine.site / "deep_gemm_kernels"


def test_pip_installs_it_and_nothing_is_compiled_or_written(machine, wheel):
    # Importing pip here would turn off the distutils of setuptools, which Inductor needs in later tests.
    if subprocess.run([sys.executable, "-c", "import pip"], capture_output=True).returncode:
        pytest.skip("needs pip")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "-t", machine.site, wheel], check=True)
    machine.nvcc.unlink()
    assert machine.run("[load(value) for value in range(3)]").stderr == ""
    assert not machine.cache.exists()


def test_it_comes_before_the_cache_and_is_never_imported(machine, package):
    (package / "__init__.py").write_text("raise SystemExit(3)")
    machine.command("precompile", "--all")
    assert len(machine.entries()) == 3
    machine.run("assert load(1) == '12.8.1'; assert load(5) == '13.0.1'")


def test_another_version_warns_once_and_gives_only_kernels_of_the_same_source(machine, package):
    manifest = json.loads((package / "manifest.json").read_text())
    (package / "manifest.json").write_text(json.dumps(manifest | {"version": "0.0.1+old"}))
    result = machine.run("assert load(0) == load(1) == '12.8.1'; assert load(spec(99, 'fill_2')) == '13.0.1'")
    (warning,) = warnings_in(result)
    assert "0.0.1+old" in warning and __version__ in warning


def test_damage_is_never_fatal(machine, package):
    (package / "manifest.json").write_text("[")
    next(package.rglob("fill_1.*")).write_bytes(b"DGKERNEL")
    (warning,) = warnings_in(machine.run("assert (load(0), load(1)) == ('12.8.1', '13.0.1')"))
    assert "manifest" in warning


def test_kernels_too_new_for_the_driver_are_passed_over_with_one_warning(machine, package):
    (package / "cubins" / "nvcc-12.8.1").rename(package / "cubins" / "nvcc-14.0.1")
    (warning,) = warnings_in(machine.run("pretend_driver(13, 0); assert load(0) == load(1) == '13.0.1'"))
    assert "14.0.1 is too new for the driver" in warning
