"""Files that version 0.1.0 wrote must keep opening. Never write them again: add a folder for a later release.

Its cache and its bundle hold one kernel, compiled by `tests/jit/fake_nvcc.sh`.
"""

import zipfile
from pathlib import Path

import pytest
import torch

import deep_gemm
from deep_gemm import cli
from deep_gemm.jit.bundle import Bundle
from deep_gemm.jit.store import Store
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear
from deep_gemm.testing import assert_bitwise_equal

FOLDER = Path(__file__).parent / "data" / "0.1.0"
KERNEL = "nvcc-13.0.1", "repack_fp8", "f99aef66dcebc16d81487c9090eaa1a5c98bafe50bafab0aa58424d70fcc844c"


def test_a_cache(capsys):
    assert Store(FOLDER / "cache").read(*KERNEL).cubin.startswith(b"13.0.1\n")
    assert cli.main(["cache", "verify", "--dir", str(FOLDER / "cache")]) == 0
    assert "1 kernel, none damaged" in capsys.readouterr().out


def test_a_bundle(tmp_path):
    with zipfile.ZipFile(FOLDER / "deep_gemm_kernels-0.1.0-py3-none-any.whl") as wheel:
        wheel.extractall(tmp_path)
    bundle = Bundle.open(tmp_path / "deep_gemm_kernels")
    assert bundle.version == "0.1.0"
    assert bundle.store.read(*KERNEL).cubin.startswith(b"13.0.1\n")


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(assign):
    saved = torch.load(FOLDER / "layers.pt", weights_only=True)
    frozen = FrozenFp8Linear(*deep_gemm.per_block_cast_to_fp8(torch.zeros(16, 144)), torch.zeros(16).bfloat16())
    model = torch.nn.Sequential(Fp8Linear(16, 144, dtype=torch.bfloat16), frozen)
    model.load_state_dict(saved["state_dict"], assign=assign)
    assert list(model.state_dict()) == list(saved["state_dict"])
    for name, tensor in model.state_dict().items():
        assert_bitwise_equal(tensor, saved["state_dict"][name], name)
    torch.testing.assert_close(model(saved["x"]), saved["y"])


def test_a_saved_benchmark(capsys):
    assert cli.main(["bench", "--from-json", str(FOLDER / "bench.json")]) == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("NVIDIA H200", "1x2112x7168", "2.46 / 2.08", "1.36 / 1.42"))
