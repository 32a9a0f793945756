"""Experts under DDP, under FSDP2 and between two all-to-alls: on gloo under `torchrun`, or on one NCCL rank."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from deep_gemm.nn import fp8_experts
from tests.support.training import error

EXPERTS, TOP_K, WIDTH = 4, 2, 128


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 11)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 11)

    def forward(self, x):
        weights, ids = self.router(x).softmax(dim=1).topk(TOP_K)
        y = fp8_experts(x, self.gate_up, self.down, ids, weights)
        y += x  # This would drop FSDP2's hook, if `y` were a view.
        return y


def gradients(model, x):
    model(x).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def data_parallel(model, batches, rank):
    own = [gradients(copy.deepcopy(model), x) for x in batches]
    expected = [sum(each) / len(batches) for each in zip(*own, strict=True)]
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    torch.testing.assert_close(gradients(replicated, batches[rank]), expected)

    sharded, mesh = copy.deepcopy(model), init_device_mesh(batches.device.type, (len(batches),))
    for module in *sharded, sharded:
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close([shard.full_tensor() for shard in gradients(sharded, batches[rank])], expected)


def expert_parallel(layer, batches, rank):
    """Each rank sends its pairs to the ranks of their experts, and must get what one process does with all tokens."""
    everything, ranks = batches.flatten(0, 1).clone().requires_grad_(), len(batches)
    expected_y = layer(everything)
    expected = torch.autograd.grad(expected_y.square().sum(), [everything, layer.gate_up, layer.down])

    x = batches[rank].clone().requires_grad_()
    gate_up, down = (w.detach().chunk(ranks)[rank].requires_grad_() for w in (layer.gate_up, layer.down))
    weights, ids = layer.router(x).softmax(dim=1).topk(TOP_K)
    ids, order = ids.flatten().sort()
    counts = (ids // len(down)).bincount(minlength=ranks)
    dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
    sent, received = counts.tolist(), incoming.tolist()

    def exchange(tensor, *sizes):
        return collectives.all_to_all_single_autograd(tensor, *sizes, dist.group.WORLD)

    rows, factors = (exchange(each, received, sent) for each in (x[order // TOP_K], weights.flatten()[order, None]))
    own_ids = collectives.all_to_all_single(ids[:, None], received, sent, dist.group.WORLD)
    outputs = fp8_experts(rows, gate_up, down, own_ids, factors, first_expert=rank * len(down))
    y = x.index_add(0, order // TOP_K, exchange(outputs, sent, received))
    got = torch.autograd.grad(y.square().sum(), [x, gate_up, down])
    assert error(y.detach(), expected_y.detach().chunk(ranks)[rank]) < 0.005
    for own, whole in zip(got, expected, strict=True):
        assert error(own, whole.chunk(ranks)[rank]) < 0.05  # Another rounding of `y` moves some FP8 values.


def main():
    if dist.is_torchelastic_launched():
        device = "cpu"
        dist.init_process_group("gloo")
    else:
        device, os.environ["NCCL_SOCKET_IFNAME"] = "cuda", "lo"
        dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
    rank = dist.get_rank()
    torch.manual_seed(0)
    model, batches = nn.Sequential(Mixture(), Mixture()).to(device), torch.randn(dist.get_world_size(), 70, WIDTH)
    data_parallel(model, batches.to(device), rank)
    expert_parallel(model[0], batches.to(device), rank)
    print(f"rank {rank} agrees\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
