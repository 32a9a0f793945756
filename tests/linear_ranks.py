"""Run by `torchrun`, with a device type as its argument: the linear layers under each kind of parallelism."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from deep_gemm import per_block_cast_to_fp8
from deep_gemm.errors import InputError
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear, fp8_linear


class Block(nn.Sequential):
    def __init__(self, requantize_weight):
        super().__init__(
            Fp8Linear(256, 200, requantize_weight=requantize_weight),
            FrozenFp8Linear(*per_block_cast_to_fp8(torch.randn(384, 200) / 16)),
            Fp8Linear(384, 256, requantize_weight=requantize_weight),
        )

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = checkpoint(super().forward, x, use_reentrant=False)
        y += x  # This would drop FSDP2's hook, if `y` were a view.
        return y


def noise(mesh, *shape):
    return torch.randn(shape).to(mesh.device_type)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def step(model, x, grad):
    """The output, the gradient of `x`, and those of the parameters."""
    model.zero_grad()
    y = whole(model(x := x.detach().requires_grad_()))
    y.backward(grad.to(y.dtype))
    return [y.detach(), whole(x.grad), *(whole(parameter.grad) for parameter in model.parameters())]


def assert_close(results, expected, tolerance):
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(results, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors


def data_parallel(mesh):
    """The parameters get the mean of the ranks' own gradients."""
    for requantize_weight in (True, False):
        model, rank = Block(requantize_weight).to(mesh.device_type), mesh.get_local_rank()
        batches = noise(mesh, mesh.size(), 2, 5, 14, 256)
        own = [step(copy.deepcopy(model), *batch) for batch in batches]
        expected = own[rank][:2] + [sum(each) / len(each) for each in [*zip(*own, strict=True)][2:]]
        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), broadcast_buffers=False)
        assert_close(step(replicated, *batches[rank]), expected, 1e-6)
        if mesh.device_type != "cpu" or hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs it.
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
            assert_close(step(model, *batches[rank]), expected, 1e-6)


def columns_then_rows(mesh):
    """Shards of whole blocks have the same FP8 values, so only the order of sums changes."""
    for sequence, compiled in (False, False), (True, False), (False, True):
        model = nn.Sequential(Fp8Linear(256, 512), nn.ReLU(), Fp8Linear(512, 256)).to(mesh.device_type)
        model[2].bias.data.normal_()  # Large enough to show if it were added twice.
        outside = Shard(1) if sequence else Replicate()
        styles = {
            "0": ColwiseParallel(input_layouts=outside),
            "2": RowwiseParallel(output_layouts=outside, use_local_output=not sequence),
        }
        parallel = parallelize_module(copy.deepcopy(model), mesh, styles)
        run = torch.compile(parallel, fullgraph=True, backend="aot_eager") if compiled else parallel
        for tokens in (70, 150):
            x, grad = noise(mesh, 2, 2, tokens, 256)
            given = distribute_tensor(x, mesh, [outside]) if sequence else x
            assert_close(step(run, given, grad), step(model, x, grad), 2e-3)
            assert all(parameter.grad.placements == parameter.placements for parameter in parallel.parameters())


def any_placements(mesh):
    """Two layers with nothing between them, so that partial sums and partial gradients meet. Shards are uneven."""
    model = nn.Sequential(Fp8Linear(131, 201), Fp8Linear(201, 77)).to(mesh.device_type)
    x, grad = noise(mesh, 35, 131), noise(mesh, 35, 77)
    expected = step(model, x, grad)
    for of_x, *of_weights in [
        (Shard(0), Replicate(), Replicate()),
        (Shard(1), Replicate(), Shard(1)),
        (Replicate(), Shard(1), Shard(0)),
        (Shard(0), Shard(0), Shard(0)),
    ]:
        parallel = copy.deepcopy(model)
        for layer, placement in zip(parallel, of_weights, strict=True):
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [placement]))
            layer.bias = nn.Parameter(distribute_tensor(layer.bias.detach(), mesh, [Replicate()]))
        assert_close(step(parallel, distribute_tensor(x, mesh, [of_x]), grad), expected, 0.08)


def frozen_shards(mesh):
    def shards(x, axis):
        return DTensor.from_local(x.chunk(mesh.size(), axis)[mesh.get_local_rank()].contiguous(), mesh, [Shard(axis)])

    weight, scales = per_block_cast_to_fp8(noise(mesh, 256, 512))
    x, grad, bias = noise(mesh, 35, 512), noise(mesh, 35, 256), noise(mesh, 256) * 20
    expected = step(FrozenFp8Linear(weight, scales, bias), x, grad)
    x, bias = (distribute_tensor(each, mesh, [Replicate()]) for each in (x, bias))
    for axis, placement in enumerate((Shard(1), Partial())):
        layer = FrozenFp8Linear(shards(weight, axis), shards(scales, axis), bias)
        assert layer(x).placements == (placement,)
        assert_close(step(layer, x, grad), expected, 2e-3)
    if mesh.size() > 1:
        with pytest.raises(InputError, match="whole 128x128 blocks"):
            fp8_linear(x, (shards(weight[:200], 0), shards(scales, 0)))
    with pytest.raises(InputError, match="`x` is a DTensor, but `weight` is not"):
        fp8_linear(x, (weight, scales))


def main(device):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    for check in data_parallel, columns_then_rows, any_placements, frozen_shards:
        check(mesh)
    print(f"rank {dist.get_rank()} agrees\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
