"""Tensors of more than 2^31 elements, where a 32-bit offset would wrap. The products are checked on samples of rows."""

import pytest
import torch

from tests.support.cases import Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_matches, product
from tests.support.tensors import bits

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


@pytest.fixture(autouse=True)
def _enough_memory():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def samples(rows, width):
    """128 rows at the start, on either side of element 2^31, and at the end of a matrix."""
    assert rows * width > 2**31
    middle = 2**31 // width // 128 * 128
    return [slice(start, start + 128) for start in (0, middle - 128, middle, (rows - 1) // 128 * 128)]


def assert_all_written(d):
    assert not d.isnan().any()


@pytest.mark.parametrize(
    ("n", "k", "a"),
    [(32768, 128, "row_major"), (32767, 128, "row_major"), (128, 32768, "row_major"), (128, 32768, "column_major")],
    ids=["d", "unaligned_d", "a", "transposed_a"],
)
def test_dense_with_many_rows(n, k, a):
    case = Dense("cuda", 66000, n, k).lay_out(a=a)
    case.launch()
    assert_all_written(case.d)
    for rows in samples(66000, max(n, k)):
        assert_matches(case.d[rows], product(case.a[rows], case.scale_a[rows], *case.rhs))


@pytest.mark.parametrize("m", [4, 200])
def test_dense_weight(m):
    case = Dense("cuda", m, 132000, 16384)
    case.launch()
    assert_all_written(case.d)
    for rows in samples(132000, 16384):
        assert_matches(case.d[:, rows], product(*case.lhs, case.b[rows], case.scale_b[rows.start // 128][None]))


@pytest.mark.parametrize("form", ["row_ids", "masked"])
def test_expert_weights(form):
    sizes = [3] + [0] * 62 + [5, 130, 0, 9]  # Group 64 starts at element 2^31.
    shape = 4096, 8192
    case = Masked("cuda", sizes, 130, *shape) if form == "masked" else Contiguous("cuda", form, sizes, *shape)
    case.run()


@pytest.mark.parametrize("form", ["row_ids", "prefix_sums", "ragged"])
def test_contiguous_output(form):
    case = Contiguous("cuda", form, [65408, 600], 32768, 128)
    case.launch()
    assert_all_written(case.d)
    for group, rows in [(0, slice(128)), (0, slice(65280, 65408)), (1, slice(65408, 66008))]:
        assert_matches(case.d[rows], product(case.a[rows], case.scale_a[rows], case.b[group], case.scale_b[group]))
    assert not case.d[66008:].any()


def test_masked_output():
    sizes = [3, 0, 0, 0, 130]  # The last group starts at element 2^31.
    case = Masked("cuda", sizes, 16384, 32768, 128)
    case.launch()
    for group, rows in case.spans:
        assert_matches(case.d[rows], product(case.a[rows], case.scale_a[rows], case.b[group], case.scale_b[group]))
    for d, size in zip(case.d, sizes, strict=True):
        assert bits(d[size:]).eq(-1).all()


def test_k_grouped_output():
    case = KGrouped("cuda", "tn", [128] * 33, 8192, 8192, dtype=torch.bfloat16, c=None)  # Group 32 starts at 2^31.
    case.launch()
    assert_all_written(case.d)
    for group in (0, 31, 32):
        ks = slice(128 * group, 128 * (group + 1))
        lhs, rhs = ((data[ks].T, scales[group, :, None]) for data, scales in (case.lhs, case.rhs))
        assert_matches(case.d[group], product(*lhs, *rhs, block_n=1))


def test_k_grouped_slabs():
    m, sizes = 16384, [8192] * 16 + [128]  # The last slab of `a` starts at element 2^31.
    case = KGrouped("cuda", "nt", sizes, m, 128, c=None)
    case.launch()
    assert_all_written(case.d)
    lhs = case.a[-m * 128 :].view(m, 128), case.scale_a[:, -1:]
    rhs = case.b[-128 * 128 :].view(128, 128), case.scale_b[:, -1:]
    assert_matches(case.d[-1], product(*lhs, *rhs, block_n=1))
