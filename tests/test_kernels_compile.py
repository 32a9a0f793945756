"""The real compilers build the kernels with no spill and no serialised MMA. This needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from deep_gemm import jit
from deep_gemm.configs import catalog
from deep_gemm.jit import toolchain

ALL = catalog.all_specs()


def kind(spec):
    """Kernels of one kind differ only in their numbers."""
    return spec.template, tuple(re.sub(r"\d+", "", value) for _, value in spec.config if isinstance(value, str))


def spread():
    """The first and the last kernel of each kind: usually its smallest and its largest."""
    last = {kind(spec): spec for spec in ALL}
    first = {spec.template: spec for spec in reversed(ALL)}
    return list(dict.fromkeys([*first.values(), *last.values()]))


def sample():
    """Of a few kinds, the kernel with the largest tile, which is the shortest of registers."""
    patterns = (
        r"fp8_gemm_dense_(\d+)x(\d+)_staged16",
        r"fp8_gemm_m_grouped_(\d+)x(\d+)_staged16",
        r"fp8_gemm_dense_swap_ab_(\d+)x(\d+)_split_k",
        r"fp8_gemm_dense_mxfp4_(\d+)x(\d+)_staged16",
    )

    def largest(pattern):
        areas = {spec: int(tile[1]) * int(tile[2]) for spec in ALL if (tile := re.fullmatch(pattern, spec.name))}
        return max(areas, key=areas.get)

    return [*map(largest, patterns)]


def faults_in(spec, log):
    assert "bytes spill stores" in log, f"{spec.name}: ptxas reported nothing"
    found = re.findall(r"[1-9]\d* bytes (?:stack frame|spill \w+)|C75\d\d.*", log)
    # Roles trade registers within what the kernel starts with. With fewer than planned, they would wait for ever.
    if spec.template == "Gemm":
        planned = {256: 128, 384: 168, 512: 128}[spec.threads]
        found += [] if f"Used {planned} registers" in log else [f"does not start with {planned} registers"]
    return [f"{spec.name}: {fault}" for fault in found]


@pytest.mark.parametrize("specs", [spread(), pytest.param(ALL, marks=pytest.mark.slow)], ids=["spread", "all"])
def test_kernels_compile_cleanly(specs, tmp_path, monkeypatch):
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path))
    entries = jit.build_all(specs)
    assert not [fault for spec, entry in zip(specs, entries, strict=True) for fault in faults_in(spec, entry.log)]


@pytest.mark.parametrize("specs", [sample(), pytest.param(spread(), marks=pytest.mark.slow)], ids=["sample", "spread"])
@pytest.mark.parametrize("name", ["nvcc", "nvrtc-12.8"])
def test_other_compilers_build_them_cleanly_too(name, specs):
    """CUDA 12 builds of torch bring NVRTC 12.8, as does `pip install nvidia-cuda-{nvrtc,runtime}-cu12==12.8.*`."""
    usable = toolchain.search(name.partition("-")[0]).usable
    compiler = next((each for each in usable if each.identity.startswith(name)), None) or pytest.skip(f"needs {name}")
    with ThreadPoolExecutor(2) as pool:
        faults = pool.map(lambda spec: faults_in(spec, jit.compile_spec(spec, compiler).log), specs)
        assert not [fault for found in faults for fault in found]
