"""Cached and freshly compiled kernels on a real GPU. tests/jit/ has the cases that need none."""

import shutil

import pytest

from deep_gemm.configs import catalog
from deep_gemm.errors import JitError
from deep_gemm.jit import bundle, toolchain
from deep_gemm.jit.store import Store, read_entry
from deep_gemm.runtime import plan
from tests.support.cases import Dense
from tests.support.checks import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


def multiply():
    """Checked results of a kernel for few rows and of one for many."""
    return [Dense("cuda", m, 512, 1024).lay_out(scale_a="column_aligned").run() for m in (4, 1000)]


def start_afresh(patch, cache):
    """Makes the next call behave as a process's first, with `cache` as its only source of kernels."""
    patch.setenv("DG_JIT_CACHE_DIR", str(cache))
    patch.setenv("DG_JIT_BACKGROUND_JOBS", "0")
    for variable in "DG_JIT_READONLY_DIRS", "DG_JIT_DISABLE_COMPILE":
        patch.delenv(variable, raising=False)
    patch.setattr(bundle, "installed", lambda: None)
    patch.setattr(plan, "_kernels", {})
    plan.cache.clear()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A cache that nvcc has filled, and the results that its kernels gave."""
    if toolchain.search("nvcc").found is None:
        pytest.skip("needs nvcc")
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        start_afresh(patch, cache)
        patch.setenv("DG_JIT_USE_NVRTC", "0")
        results = multiply()
    yield cache, results
    plan.cache.clear()


@pytest.fixture
def warm_cache(first_run, tmp_path, monkeypatch):
    start_afresh(monkeypatch, shutil.copytree(first_run[0], tmp_path / "moved"))
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "0")
    return Store(tmp_path / "moved")


def test_the_cache_may_be_named_after_import(first_run):
    assert Store(first_run[0]).entry_files()


def test_a_warm_cache_runs_with_no_compiler(warm_cache, monkeypatch):
    monkeypatch.setattr(toolchain, "search", lambda kind: toolchain.Search((), ()))
    multiply()


def test_a_corrupted_entry_is_rebuilt(warm_cache):
    path = warm_cache.entry_files()[0]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    multiply()
    assert read_entry(path).cubin.startswith(b"\x7fELF")


def test_nvrtc_gives_the_same_bits_as_nvcc(first_run, warm_cache, monkeypatch):
    if (search := toolchain.search("nvrtc")).found is None:
        pytest.skip("; ".join(search.rejected))
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "1")
    for from_nvrtc, from_nvcc in zip(multiply(), first_run[1], strict=True):
        assert_same_bits(from_nvrtc, from_nvcc)
    assert search.found.identity in warm_cache.toolchains()


def test_disabled_compiling_names_a_kernel_that_precompile_all_builds(tmp_path, monkeypatch):
    start_afresh(monkeypatch, tmp_path)
    monkeypatch.setenv("DG_JIT_DISABLE_COMPILE", "1")
    with pytest.raises(JitError, match="precompile --all") as error:
        multiply()
    assert set(str(error.value).split()) & {spec.name for spec in catalog.all_specs()}
