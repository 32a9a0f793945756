"""Builds the launcher for a free-threaded Python, and runs races.py in it. That Python needs no packages."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from build_support import ROOT, third_party, toolchain
from tests.stub_driver import has_real_driver


@pytest.fixture
def python():
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return sys.executable
    if named := os.environ.get("FREE_THREADED_PYTHON"):
        return named
    on_path = filter(None, (shutil.which(f"python3.{minor}t") for minor in (15, 14, 13)))
    # A version manager leaves stubs on PATH for interpreters that are not active.
    working = (path for path in on_path if subprocess.run([path, "-V"], capture_output=True).returncode == 0)
    return next(working, None) or pytest.skip("needs python3.14t or the like on PATH, or in FREE_THREADED_PYTHON")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_launcher(python, folder):
    """Unoptimised, which is quick to build and leaves races more time to happen."""
    headers = run(python, "-c", "import sysconfig; print(sysconfig.get_path('include'))").strip()
    pybind11 = Path(torch.__file__).with_name("include")
    includes = [f"-I{path}" for path in (headers, third_party.fmt_include(), toolchain.find_cuda_include(), pybind11)]
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *includes]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    run(*compiler, *flags, *(ROOT / "csrc").glob("*.cpp"), "-ldl", "-o", folder / "_C.so")


@pytest.mark.heavy
def test_threads_race_with_no_gil(python, tmp_path):
    if has_real_driver():
        pytest.skip("needs a machine with no NVIDIA driver")
    build_launcher(python, tmp_path)
    our_packages = os.pathsep.join(sys.path)
    output = run(python, "-I", "-B", Path(__file__).with_name("child.py"), tmp_path, our_packages, cwd=ROOT)
    assert " passed" in output and "skipped" not in output
