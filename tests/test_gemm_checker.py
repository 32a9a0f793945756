"""The checker behind the GEMM tests notices small faults, and says where they are."""

import pytest
import torch

from tests.support.cases import Dense, Masked
from tests.support.tensors import bits


def solved(case):
    value = case.expected().value
    case.d.copy_(value)
    bits(case.d)[value.isnan()] = -1
    case.check()
    return case


def test_zeroed_tile():
    case = solved(Dense("cpu", 256, 512, 256, values="positive"))
    case.d[128:, 256:384] = 0
    with pytest.raises(AssertionError, match=r"zero: 16384\nrows: 128\.\.255\ncolumns: 256\.\.383\n"):
        case.check()


def test_one_misplaced_scale_in_a_long_k():
    case = solved(Dense("cpu", 16, 256, 7168))
    case.scale_a[9, 30] *= 2
    with pytest.raises(AssertionError, match="rows: 9\n"):
        case.check()


def test_last_bit_of_an_integer_result():
    case = solved(Dense("cpu", 16, 64, 256, dtype=torch.float32, values="integer"))
    bits(case.d)[3, 5] += 1
    with pytest.raises(AssertionError, match=r"worst at \(3, 5\)"):
        case.check()


def test_element_never_written():
    case = solved(Dense("cpu", 16, 64, 256))
    bits(case.d)[15, 63] = -1
    with pytest.raises(AssertionError, match="never written: 1"):
        case.check()


@pytest.mark.parametrize("value", [0, torch.nan])
def test_store_past_a_count(value):
    case = solved(Masked("cpu", [3, 8], 8, 64, 128))
    case.d[0, 3] = value
    with pytest.raises(AssertionError, match="should be untouched: 64\n(.*\n)?groups: 0\nrows: 3\n"):
        case.check()


@pytest.mark.parametrize("offset", [-1, 64, 16 * 88])
def test_store_outside_the_output(offset):
    case = solved(Dense("cpu", 16, 64, 128).lay_out(d="row_slice"))
    case.d.as_strided((1,), (1,), case.d.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match=f"outside d .*: {offset}$"):
        case.check()
