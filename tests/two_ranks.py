"""Run by `torchrun` with two CPU ranks: DDP and FSDP2 must give the mean of the ranks' own gradients."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from deep_gemm.nn import convert


def gradients(model, x):
    model(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def main():
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for requantize_weight in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 200), nn.GELU(), nn.Linear(200, 128))
        convert(model, requantize_weight=requantize_weight)
        batches = torch.randn(2, 70, 256)
        own = [gradients(copy.deepcopy(model), x) for x in batches]
        expected = [(first + second) / 2 for first, second in zip(*own, strict=True)]

        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        torch.testing.assert_close(gradients(replicated, batches[rank]), expected, rtol=1e-6, atol=0)

        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        gathered = [shard.full_tensor() for shard in gradients(model, batches[rank])]
        torch.testing.assert_close(gathered, expected, rtol=1e-6, atol=0)
    print(f"rank {rank} agrees\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
