"""The sdist, the wheel built from it and the installed package, then the parts of the build one by one."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import types
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

from build_support import ROOT, BuildError, prepare, records, third_party, toolchain
from deep_gemm._environment import apply_build_defaults

RELEASE = re.search(r'__version__ = "(.*)"', (ROOT / "deep_gemm" / "_version.py").read_text())[1]
AWKWARD_PATH = '/it\'s a "cache"\\n/é'


def run(*command, cwd=None, **variables):
    """Run a program that cannot see this checkout or the user's settings, and return what it printed."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("DG_", "PYTHONPATH"))}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(command, *arguments, **variables):
    return run(sys.executable, "-m", "pip", command, "--no-index", "--no-deps", *arguments, **variables)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging") / "a folder with spaces"
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def sdist(workspace):
    third_party.cutlass_include()
    source = workspace / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*venv"))
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=source)
    shutil.rmtree(source)
    return next(workspace.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(workspace, sdist):
    """Built offline, with a ccache that only takes notes."""
    ccache = write(workspace / "bin" / "ccache", '#!/bin/sh\necho "$@" >> "$0.log"\nexec "$@"\n')
    variables = {"PATH": f"{ccache.parent}:{os.environ['PATH']}", "DG_JIT_CACHE_DIR": AWKWARD_PATH}
    pip("wheel", "--no-build-isolation", "--no-cache-dir", f"--wheel-dir={workspace}", sdist, **variables)
    return next(workspace.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(workspace, wheel):
    pip("install", f"--target={workspace / 'site packages'}", wheel)
    return workspace / "site packages" / "deep_gemm"


def run_installed(installed, *arguments, **variables):
    return run(sys.executable, *arguments, cwd="/", PYTHONPATH=str(installed.parent), **variables)


def test_sdist_holds_the_third_party_headers_and_no_binary(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"third-party/cutlass/include/cutlass/version.h", "third-party/fmt/include/fmt/format.h"} <= names
    assert {"LICENSE", "Makefile", "install.sh", "tests/test_packaging.py"} <= names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


def test_wheel_holds_every_source_file_and_licence_and_nothing_outside_the_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    files = [path for path in (ROOT / "deep_gemm").rglob("*") if path.is_file() and path.suffix not in (".so", ".pyc")]
    assert {str(path.relative_to(ROOT)) for path in files} <= names
    assert {"deep_gemm/include/cute/config.hpp", "deep_gemm/include/cutlass/version.h"} <= names
    assert {f"deep_gemm/licenses/{library}.txt" for library in ("cutlass", "fmt", "pybind11")} <= names
    assert {name.partition("/")[0] for name in names} == {"deep_gemm", f"deep_gemm-{RELEASE}.dist-info"}


@pytest.mark.parametrize(("group", "client"), [("vllm.general_plugins", "vllm"), ("sglang.srt.plugins", "sglang")])
def test_installed_package_offers_its_plugins(installed, group, client):
    (distribution,) = metadata.distributions(path=[str(installed.parent)])
    (entry,) = distribution.entry_points.select(group=group)
    assert (entry.name, entry.value) == ("deep_gemm", f"deep_gemm.integrations.{client}:register")


def test_build_compiles_through_ccache_with_optimization(workspace, wheel):
    (command,) = [line for line in (workspace / "bin" / "ccache.log").read_text().splitlines() if "python_api" in line]
    assert re.findall(r" -O\d", command)[-1] == " -O2"


def test_launcher_needs_neither_torch_nor_cuda(installed):
    (module,) = installed.glob("_C.*.so")
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", run("readelf", "--dynamic", module, LC_ALL="C")))
    assert "libc" in needed
    assert {name for name in needed if name.startswith("lib")} <= {"libc", "libdl", "libgcc_s", "libm", "libstdc++"}


def test_installed_package_imports_with_the_defaults_of_its_build(installed):
    report = "[deep_gemm._C.__file__, deep_gemm.__version__, os.environ['DG_JIT_CACHE_DIR']]"
    output = run_installed(installed, "-c", f"import json, os, deep_gemm._C; print(json.dumps({report}))")
    module, version, cache = json.loads(output)
    assert (Path(module).parent, version, cache) == (installed, RELEASE, AWKWARD_PATH)


def test_installed_package_compiles_a_kernel_from_its_own_headers(installed, tmp_path):
    program = "from deep_gemm import jit; from deep_gemm.configs import catalog; "
    program += "print(jit.load(catalog.dense_specs(128, 128, 1)[0])[:4])"
    assert run_installed(installed, "-c", program, DG_JIT_CACHE_DIR=str(tmp_path)).strip() == repr(b"\x7fELF")
    assert any(tmp_path.iterdir()), "the user's cache folder must win over the build's"


def test_recorded_defaults_fill_only_what_the_user_left_unset(monkeypatch):
    record = types.SimpleNamespace(persistent_envs={"SET": "build", "EMPTY": "build", "UNSET": "build"})
    monkeypatch.setitem(sys.modules, "deep_gemm.envs", record)
    monkeypatch.setattr(os, "environ", {"SET": "user", "EMPTY": ""})
    apply_build_defaults()
    assert os.environ == {"SET": "user", "EMPTY": "", "UNSET": "build"}


def test_the_record_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm.envs", None)
    before = dict(os.environ)
    apply_build_defaults()
    assert os.environ == before


def test_version_names_the_revision_of_this_project_only(tmp_path):
    unpacked = tmp_path / "vendored"
    for root in (tmp_path, unpacked):
        write(root / "deep_gemm" / "_version.py", '__version__ = "1.2.3"')
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"]
    run(*git, "init")
    assert records.full_version(tmp_path) == "1.2.3"
    run(*git, "commit", "--allow-empty", "--message=first")
    assert records.full_version(tmp_path) == "1.2.3+" + run(*git, "rev-parse", "--short", "HEAD").strip()
    assert records.full_version(unpacked) == "1.2.3"
    write(unpacked / "PKG-INFO", "Name: deep_gemm\nVersion: 1.2.3+abc1234\n")
    assert records.full_version(unpacked) == "1.2.3+abc1234"


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "message"),
    [
        (torch.version, "hip", "6.4", "built for AMD ROCm"),
        (torch.version, "xpu", "20250101", "built for Intel XPU"),
        (torch, "__version__", "2.5.1+cu124", "torch 2.6 or newer, but found 2.5.1"),
    ],
)
def test_an_unsuitable_torch_is_refused_by_name(monkeypatch, owner, attribute, value, message):
    monkeypatch.setattr(owner, attribute, value, raising=False)
    with pytest.raises(BuildError, match=message):
        toolchain.check_torch()


def test_cuda_header_is_found_behind_a_wrapper_script_and_in_a_wheel(tmp_path, monkeypatch):
    old = write(tmp_path / "old" / "include" / "cuda.h", "#define CUDA_VERSION 12020")
    toolkit = write(tmp_path / "tool kit" / "include" / "cuda.h", "#define CUDA_VERSION 12080")
    wheel = write(tmp_path / "nvidia" / "cu13" / "include" / "cuda.h", "#define CUDA_VERSION 13000")
    nvcc = write(tmp_path / "bin" / "nvcc", f"#!/bin/sh\necho '#$ INCLUDES=\"-I{toolkit.parent}\"' >&2\n")
    monkeypatch.setenv("CUDA_HOME", str(old.parent.parent))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(nvcc.parent))
    monkeypatch.syspath_prepend(tmp_path)
    assert toolchain.find_cuda_include() == toolkit.parent
    nvcc.unlink()
    assert toolchain.find_cuda_include() == wheel.parent


def test_the_build_asks_for_the_cuda_header_that_the_launcher_needs():
    sources = "".join(path.read_text() for path in (ROOT / "csrc").iterdir())
    assert f"static_assert(CUDA_VERSION >= {toolchain.OLDEST_CUDA_HEADER}," in sources


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="`no-such-compiler` was not found"):
        toolchain.compiler_environment(tmp_path)


def test_cutlass_comes_from_the_build_requirement_only_if_its_digest_matches(tmp_path, monkeypatch):
    pin = third_party.PINS["cutlass"]
    write(tmp_path / "nvidia_cutlass-0.dist-info" / "METADATA", f"Name: nvidia-cutlass\nVersion: {pin['version']}\n")
    header = write(tmp_path / pin["headers"] / "cutlass" / "version.h", "// a stand-in")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BuildError, match="have digest"):
        third_party.cutlass_include(tmp_path / "third-party")
    assert not (tmp_path / "third-party").exists()

    monkeypatch.setitem(pin, "headers_sha256", third_party.tree_digest(tmp_path / pin["headers"]))
    filled = third_party.cutlass_include(tmp_path / "third-party") / "cutlass" / "version.h"
    assert filled.read_text() == header.read_text()

    filled.write_text("// edited")
    third_party.cutlass_include(tmp_path / "third-party")
    assert filled.read_text() == "// edited"


def test_an_old_fmt_is_refused(tmp_path):
    write(tmp_path / "fmt" / "include" / "fmt" / "core.h", "#define FMT_VERSION 70103")
    with pytest.raises(BuildError, match="no fmt 9 or newer"):
        third_party.fmt_include(tmp_path)


def test_isolated_builds_require_the_pinned_cutlass():
    pin = third_party.PINS["cutlass"]
    assert f"{pin['distribution']}=={pin['version']}" in prepare.read_pyproject()["build-system"]["requires"]


def test_no_requirement_can_conflict_with_the_pins_of_torch():
    from_nvidia = [name for name in prepare.requirements(["nvcc", "test"]) if name.startswith(("cuda", "nvidia"))]
    assert from_nvidia
    assert not [name for name in from_nvidia if re.search("[<>=]", name)]
