"""Repacking moves bytes and nothing else, so every check is exact."""

import pytest
import torch

from deep_gemm.configs.params import LayoutKind
from deep_gemm.ops.repack import k_major, k_major_groups
from tests.stub_driver import STREAM, fake_hopper
from tests.support.checks import assert_same_bits
from tests.support.gpu import captured
from tests.support.tensors import FP8, LAYOUTS, bits, ceil_div, laid_out

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

INT_MAX = 2**31 - 1


def random_bytes(*shape):
    """Never zero, which is padding, and never poison."""
    return torch.randint(1, 255, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(FP8)


def indices(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def spread(groups, rows, block_k, scale_rows):
    """What the grouped functions should make of a list of [rows, k_g] matrices."""
    blocks = [group[:, k : k + block_k] for group in groups for k in range(0, group.shape[1], block_k)]
    expected = torch.zeros(rows, scale_rows, 128, dtype=FP8)
    for index, block in enumerate(blocks[:scale_rows]):
        expected[:, index, : block.shape[1]] = block
    return expected.flatten(1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (256, 384), (7, 300), (301, 5), (145, 146), (3, 130, 275), (2, 128, 128)])
def test_k_major_keeps_the_values_and_aligns_them(device, layout, shape):
    x = random_bytes(*shape)
    out = k_major(laid_out(x.to(device), layout))
    assert_same_bits(out.cpu(), x)
    assert out.stride(-1) == 1
    assert all(number % 16 == 0 for number in (out.data_ptr(), *out.stride()[:-1]))


def test_k_major_of_broadcast_and_permuted_tensors(device):
    x = random_bytes(20, 130, 40).to(device)
    for view in (x.permute(2, 0, 1), x.permute(1, 2, 0), x[:1].expand(3, -1, -1), x[0, :, :1].expand(-1, 50)):
        assert_same_bits(k_major(view), view)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 4, 4)])
def test_k_major_of_nothing(device, shape):
    assert k_major(random_bytes(*shape).to(device)).shape == shape


@pytest.mark.parametrize("rows", [144, 131])
@pytest.mark.parametrize("block_k", [32, 128])
@pytest.mark.parametrize(
    ("layout", "prefix_sums", "spans"),
    [
        ([128, 0, 256, 128], False, [(0, 128), (128, 384), (384, 512)]),
        ([5, 130, 0, 33], False, [(0, 5), (5, 135), (135, 168)]),
        ([-7, 100, INT_MAX, INT_MAX, 9], False, [(0, 100), (100, 512)]),
        ([0, 0], False, []),
        ([], False, []),
        ([5, 5, 300, 400], True, [(0, 5), (128, 300), (384, 400)]),
        ([-3, 200, 100, 250, 300, INT_MAX], True, [(0, 200), (256, 300), (384, 512)]),
    ],
)
def test_groups(device, rows, block_k, layout, prefix_sums, spans):
    x = random_bytes(512, rows)
    needed = sum(ceil_div(end - start, block_k) for start, end in spans)
    for scale_rows in (needed, needed + 2, needed // 2):
        out = k_major_groups(laid_out(x.to(device)), indices(layout, device), block_k, 128, prefix_sums, scale_rows)
        assert_same_bits(out.cpu(), spread([x[start:end].T for start, end in spans], rows, block_k, scale_rows))


@pytest.mark.parametrize("prefix_sums", [False, True])
def test_a_thousand_groups(device, prefix_sums):
    sizes = torch.zeros(1024, dtype=torch.int32)
    sizes[[0, 31, 32, 33, 500, 1023]] = indices([3, 129, 40, 256, 1, 200])
    x = random_bytes(int(sizes.sum()), 16)
    layout = sizes.cumsum(0).int() if prefix_sums else sizes
    out = k_major_groups(x.to(device), layout.to(device), 128, 1, prefix_sums, 10)
    assert_same_bits(out.cpu(), spread(x.T.split(sizes.tolist(), dim=1), 16, 128, 10))


def test_one_kernel_serves_every_source():
    x, layout = random_bytes(300, 130), indices([100, 300])
    with fake_hopper() as driver:
        out = k_major(x.view(3, 100, 130).mT)
        k_major_groups(x, layout, 32, 64, True, 11)
        k_major(x[:0])
        assert driver.loads == ["repack_fp8"]
        batched, groups = driver.launches

    def fields(launch, *paths):
        assert launch.stream == STREAM
        return launch.grid[0], *(launch[path] for path in paths)

    strides = "batch_stride", "source.row_stride", "source.column_stride", "destination.pitch"
    assert fields(batched, *strides, "destination.address") == (6, 13000, 1, 130, 128, out.data_ptr())
    grouping = "groups.layout.kind", "groups.layout.limit", "groups.block_k"
    assert fields(groups, *grouping) == (22, LayoutKind.ENDS, 300, 32)


@pytest.mark.gpu
def test_a_replayed_graph_reads_new_sizes():
    x, layout, results = random_bytes(300, 48).cuda(), indices([300, 0], "cuda"), []
    k_major_groups(x, layout, 128, 1, False, 4)
    graph = captured(lambda: results.append(k_major_groups(x, layout, 128, 1, False, 4)))
    layout.copy_(indices([10, 290]))
    graph.replay()
    assert_same_bits(results[0].cpu(), spread(x.cpu().T.split([10, 290], dim=1), 48, 128, 4))


@pytest.mark.gpu
@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    x = torch.randint(2**62, (2**16 + 16, 2**12), device="cuda").view(FP8)
    for view in (x.T, x[:, 1:]):
        assert torch.equal(bits(k_major(view)), bits(view))
