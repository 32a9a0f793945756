"""The linear layers under DDP, FSDP2 and tensor parallelism: two gloo ranks on the CPU, one NCCL rank on the GPU."""

import pytest

from tests.test_training import ROOT, TORCHRUN, python


@pytest.mark.heavy
def test_every_kind_of_parallelism_gives_the_results_of_one_rank(device):
    ranks = 2 if device == "cpu" else 1
    output = python(*TORCHRUN, f"--nproc-per-node={ranks}", ROOT / "tests" / "linear_ranks.py", device)
    assert all(f"rank {rank} agrees" in output for rank in range(ranks))
