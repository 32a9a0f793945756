"""Whole programs: the training example, and two ranks under `torchrun`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]
TRAIN = ROOT / "examples" / "train.py"
EXPERT_RANKS = ROOT / "tests" / "expert_ranks.py"
TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),  # Any free port, on loopback.
)


def python(*arguments):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


def losses(output, dtype):
    return {int(step): float(loss) for step, loss in re.findall(rf"{dtype} step (\d+) loss (\S+)", output)}


@pytest.mark.parametrize("experts", ["0", "4"])
def test_the_example_learns(device, experts):
    fp8 = losses(python(TRAIN, "--device", device, "--steps", "30", "--experts", experts), "fp8")
    assert len(fp8) > 2
    assert fp8[30] < 0.9 * fp8[1]


def test_the_example_follows_bf16_and_plots_under_torchrun(tmp_path):
    pytest.importorskip("matplotlib")
    output = python(*TORCHRUN, TRAIN, "--device", "cpu", "--steps", "2", "--plot", tmp_path / "loss.png")
    fp8, bf16 = losses(output, "fp8"), losses(output, "bf16")
    assert output.count(" loss ") == 4  # Only one rank speaks.
    assert fp8 != bf16
    assert fp8 == pytest.approx(bf16, rel=0.01)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_with_experts_follows_bf16_under_torchrun():
    output = python(*TORCHRUN, TRAIN, "--device", "cpu", "--steps", "2", "--experts", "4", "--dtype", "both")
    fp8, bf16 = losses(output, "fp8"), losses(output, "bf16")
    assert len(fp8) == 2 and fp8 != bf16
    assert fp8 == pytest.approx(bf16, rel=0.01)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU")
def test_experts_on_two_ranks():
    assert sorted(python(*TORCHRUN, EXPERT_RANKS).splitlines()) == ["rank 0 agrees", "rank 1 agrees"]


@pytest.mark.gpu
def test_experts_under_nccl(tmp_path):
    assert "rank 0 agrees" in python(EXPERT_RANKS, tmp_path / "store")
