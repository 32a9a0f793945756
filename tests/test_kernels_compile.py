"""The real compiler builds the kernels with no spill and no serialised MMA. This needs no GPU."""

import re

import pytest

from deep_gemm import jit
from deep_gemm.configs import catalog

ALL = catalog.all_specs()


def kind(spec):
    """Kernels of one kind differ only in their numbers."""
    return spec.template, tuple(re.sub(r"\d+", "", value) for _, value in spec.config if isinstance(value, str))


def spread():
    """The first and the last kernel of each kind: usually its smallest and its largest."""
    last = {kind(spec): spec for spec in ALL}
    first = {spec.template: spec for spec in reversed(ALL)}
    return list(dict.fromkeys([*first.values(), *last.values()]))


@pytest.mark.parametrize("specs", [spread(), pytest.param(ALL, marks=pytest.mark.slow)], ids=["spread", "all"])
def test_kernels_compile_cleanly(specs, tmp_path, monkeypatch):
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path))
    faults = {}
    for spec, entry in zip(specs, jit.build_all(specs), strict=True):
        assert "0 bytes spill stores" in entry.log, f"{spec.name}: ptxas reported nothing"
        found = re.findall(r"[1-9]\d* bytes (?:stack frame|spill \w+)|C75\d\d.*", entry.log)
        # Roles trade registers within what the kernel starts with. With fewer than planned, they would wait for ever.
        if spec.template == "Gemm":
            planned = {256: 128, 384: 168, 512: 128}[spec.threads]
            found += [] if f"Used {planned} registers" in entry.log else [f"does not start with {planned} registers"]
        if found:
            faults[spec.name] = found
    assert not faults
