"""The real compilers build the kernels with no serialised MMA, and with no spill or next to none. It needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from deep_gemm import jit
from deep_gemm.configs import catalog
from deep_gemm.jit import environment, toolchain

ALL = catalog.all_specs()
# NVRTC computes addresses in shared memory with 64 bits, and nvcc with 32. That costs a few kernels a few words.
NVRTC_LOCAL_BYTES = 32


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
        r"bf16_gemm_dense_(\d+)x(\d+)_staged16",
        r"fp8_gemm_m_grouped_(\d+)x(\d+)_staged16",
        r"fp8_gemm_dense_swap_ab_(\d+)x(\d+)_split_k",
        r"fp8_gemm_dense_one_tile_(\d+)x(\d+)_staged16",
        r"fp8_gemm_dense_mxfp4_(\d+)x(\d+)_staged16",
    )

    def largest(pattern):
        areas = {spec: int(tile[1]) * int(tile[2]) for spec in ALL if (tile := re.fullmatch(pattern, spec.name))}
        return max(areas, key=areas.get)

    return [*map(largest, patterns)]


def faults_in(spec, log, most_local_bytes):
    assert "bytes spill stores" in log, f"{spec.name}: ptxas reported nothing"
    local = re.finditer(r"(\d+) bytes (?:stack frame|spill \w+)", log)
    found = [each[0] for each in local if int(each[1]) > most_local_bytes] + re.findall(r"C75\d\d.*", log)
    # Roles trade registers within what the kernel starts with. With fewer than planned, they would wait for ever.
    if spec.template == "Gemm" or (spec.template, spec.threads) == ("SwapAbGemm", 640):
        planned = {256: 128, 384: 168, 512: 128, 640: 96}[spec.threads]
        found += [] if f"Used {planned} registers" in log else [f"does not start with {planned} registers"]
    return [f"{spec.name}: {fault}" for fault in found]


def find_compiler(name):
    """NVRTC 12.8 is what CUDA 12 builds of torch bring. docs/contributing.md says how to install it alone."""
    usable = toolchain.search(name.partition("-")[0]).usable
    matching = (compiler for compiler in usable if compiler.identity.startswith(name))
    return max(matching, key=lambda compiler: compiler.version, default=None) or pytest.skip(f"needs {name}")


@pytest.mark.parametrize(
    ("name", "specs", "most_local_bytes"),
    [
        pytest.param("nvcc", spread(), 0, id="nvcc-spread"),
        pytest.param("nvcc", ALL, 0, id="nvcc-all", marks=pytest.mark.slow),
        pytest.param("nvrtc-13", spread(), NVRTC_LOCAL_BYTES, id="nvrtc-13-spread"),
        pytest.param("nvrtc-13", ALL, NVRTC_LOCAL_BYTES, id="nvrtc-13-all", marks=pytest.mark.slow),
        pytest.param("nvrtc-12.8", sample(), NVRTC_LOCAL_BYTES, id="nvrtc-12.8-sample"),
    ],
)
def test_kernels_compile_cleanly(name, specs, most_local_bytes):
    compiler = find_compiler(name)
    with ThreadPoolExecutor(min(environment.cpu_count(), 16)) as pool:
        logs = list(pool.map(lambda spec: jit.compile_spec(spec, compiler).log, specs))
    faults = [fault for spec, log in zip(specs, logs, strict=True) for fault in faults_in(spec, log, most_local_bytes)]
    assert not faults, "\n".join(faults)
