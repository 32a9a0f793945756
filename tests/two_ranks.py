"""Run by `torchrun` with two CPU ranks: DDP and FSDP2 must give the mean of the ranks' own gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

from deep_gemm.errors import InputError
from deep_gemm.nn import convert


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x  # This would drop FSDP2's hook, if `y` were a view.
        return y


def gradients(model, x):
    model(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def main():
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for requantize_weight in (False, True):
        torch.manual_seed(0)
        model = Residual(nn.Linear(256, 200), nn.GELU(), nn.Linear(200, 256))
        convert(model, requantize_weight=requantize_weight)
        batches = torch.randn(2, 5, 14, 256)
        own = [gradients(copy.deepcopy(model), x) for x in batches]
        expected = [(first + second) / 2 for first, second in zip(*own, strict=True)]

        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        torch.testing.assert_close(gradients(replicated, batches[rank]), expected, rtol=1e-6, atol=0)

        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        gathered = [shard.full_tensor() for shard in gradients(model, batches[rank])]
        torch.testing.assert_close(gathered, expected, rtol=1e-6, atol=0)
    with pytest.raises(InputError, match="`x` is a DTensor"):
        convert(nn.Linear(8, 8))(distribute_tensor(torch.ones(2, 8), mesh, [Replicate()]))
    print(f"rank {rank} agrees\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
