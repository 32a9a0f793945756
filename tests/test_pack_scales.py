"""The helpers that pack FP32 scales as UE8M0. Expected words are assembled from the exponents by shifts."""

from itertools import accumulate

import pytest
import torch

from deep_gemm import get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor as pack_k_groups
from deep_gemm import get_mn_major_tma_aligned_packed_ue8m0_tensor as pack_rows
from deep_gemm import get_mn_major_tma_aligned_tensor
from deep_gemm.errors import InputError
from tests.support.gpu import launches
from tests.support.settings import group_alignment
from tests.support.tensors import align, ceil_div, laid_out

MANY_SIZES = [(37 * group) % 700 * (group % 5 > 0) for group in range(70)]  # More groups than a warp has lanes.


def exponents(*shape):
    return torch.randint(1, 255, shape, generator=torch.Generator().manual_seed(0))


def scales_of(exponents, device):
    return (exponents.int() << 23).view(torch.float32).to(device)


def words_of(exponents):
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    return sum(padded[..., byte::4] << 8 * byte for byte in range(4)).int()


def ends_of(sizes, alignment):
    return list(accumulate(sizes, lambda end, size: align(end, alignment) + size))


def layout(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("order", ["row_major", "column_major", "scattered"])
@pytest.mark.parametrize("shape", [(1, 1), (130, 56), (257, 35), (3, 131, 37), (0, 4), (4, 0)], ids=str)
def test_rows(device, shape, order):
    given = exponents(*shape)
    packed = pack_rows(laid_out(scales_of(given, device), order))
    pitch = align(shape[-2], 4)
    assert packed.stride() == (ceil_div(shape[-1], 4) * pitch, 1, pitch)[-len(shape) :]
    assert torch.equal(packed.cpu(), words_of(given))


@pytest.mark.parametrize("alignment", [16, 128])
def test_rows_in_no_group_become_zeros(device, alignment):
    ends = ends_of(MANY_SIZES, alignment)
    given, live = exponents(ends[-1] + 300, 6), torch.zeros(ends[-1] + 300, 1, dtype=torch.bool)
    for end, size in zip(ends, MANY_SIZES, strict=True):
        live[end - size : end] = True
    with group_alignment(alignment):
        packed = pack_rows(scales_of(given, device), psum_layout=layout(ends, device))
    assert torch.equal(packed.cpu(), words_of(given) * live)


@pytest.mark.parametrize("host_sizes", [True, False])
@pytest.mark.parametrize("prefix_sums", [False, True])
@pytest.mark.parametrize("gran_k", [32, 128])
def test_k_groups(device, gran_k, prefix_sums, host_sizes):
    aligned = [align(size, 160) for size in MANY_SIZES]
    blocks = [ceil_div(size, gran_k) for size in (MANY_SIZES if prefix_sums else aligned)]
    given = exponents(sum(blocks), 133)
    groups = layout(ends_of(MANY_SIZES, 160) if prefix_sums else aligned, device)
    packed = pack_k_groups(scales_of(given, device), groups, aligned if host_sizes else None, gran_k, 160, prefix_sums)

    expected = torch.cat([words_of(group.T).T for group in given.split(blocks)])
    rows = sum(ceil_div(size, 4 * gran_k) for size in aligned) if host_sizes else (len(given) + 3 * len(blocks)) // 4
    assert packed.shape == (rows, 133) and packed.is_contiguous()
    assert torch.equal(packed[: len(expected)].cpu(), expected)
    assert not packed[len(expected) :].any()


def test_k_groups_end_where_the_scales_do(device):
    given = exponents(6, 8)
    scales = laid_out(scales_of(given, device))
    packed = pack_k_groups(scales, layout([128, -5, 2**31 - 1, 128], device), [], 128, 128)
    expected = torch.cat([words_of(given[:1].T).T, words_of(given[1:].T).T, torch.zeros(1, 8, dtype=torch.int32)])
    assert torch.equal(packed.cpu(), expected)


@pytest.mark.gpu
def test_each_layout_helper_is_one_launch_that_does_not_wait():
    scales, sizes = scales_of(exponents(6, 130), "cuda"), layout([256, 512], "cuda")
    for call in (
        lambda: get_mn_major_tma_aligned_tensor(scales),
        lambda: pack_rows(scales, sizes),
        lambda: pack_k_groups(scales, sizes, [256, 512], 128, 128),
    ):
        call()
        assert len(launches(call)) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda sf: pack_rows([sf]), TypeError, "`sf` is list"),
        (lambda sf: pack_rows(sf[0]), InputError, "must have 2 dimensions"),
        (lambda sf: pack_rows(sf.half()), InputError, "`sf` has dtype torch.float16"),
        (lambda sf: pack_rows(sf, layout([3]).long()), InputError, "`psum_layout` has dtype torch.int64"),
        (lambda sf: pack_k_groups(sf, layout([128]), [128], 128, 128), InputError, r"needs \(1, 8\)"),
        (lambda sf: pack_k_groups(sf, layout([384]), [128, 256], 128, 128), InputError, "`grouped_layout` has shape"),
        (lambda sf: pack_k_groups(sf, layout([384]), [-1], 128, 128), InputError, "not negative"),
        (lambda sf: pack_k_groups(sf, layout([384]), [384], 0, 128), InputError, "`gran_k` is 0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 8))
