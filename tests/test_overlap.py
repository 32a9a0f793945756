"""An input in an output's memory is copied, outputs that overlap are refused, and disjoint slices are used as is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deep_gemm
from deep_gemm.errors import InputError
from tests.stub_driver import fake_hopper
from tests.support.cases import Dense
from tests.support.operations import EXAMPLES, every_machine, machine


def integers(device, *shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def addresses(driver):
    return {getattr(value, "address", value) for launch in driver.launches for value in launch.values.values()}


def test_a_product_written_over_its_own_operand(device):
    size = 4096 if device == "cuda" else 64
    x, w = integers(device, size, size), integers(device, size + 1, size)[1:]
    deep_gemm.bf16_gemm_nt(x, w, expected := torch.empty_like(x))
    deep_gemm.bf16_gemm_nt(x, w, x)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("addend", [lambda rows: rows[:-1], lambda rows: rows[1:].T], ids=["shifted", "transposed"])
def test_a_c_that_overlaps_d(device, addend):
    size = 4096 if device == "cuda" else 64
    x, rows = integers(device, size, 64), integers(device, size + 1, size)
    deep_gemm.bf16_gemm_nt(x, x, expected := torch.empty_like(rows[1:]), addend(rows).contiguous().clone())
    deep_gemm.bf16_gemm_nt(x, x, rows[1:], addend(rows))
    assert torch.equal(rows[1:], expected)


def test_a_warm_plan_reads_a_copy_of_an_input_that_overlaps():
    x, w, rows = integers("cpu", 64, 64), integers("cpu", 64, 64), integers("cpu", 65, 64)
    with fake_hopper() as driver:
        deep_gemm.bf16_gemm_nt(x, w, torch.empty_like(x), rows[:-1])
        driver.clear()
        deep_gemm.bf16_gemm_nt(x, w, rows[1:], rows[:-1])
        assert rows[1:].data_ptr() in addresses(driver)
        assert rows.data_ptr() not in addresses(driver)


SLICES = {
    "columns": lambda buffer: (buffer[:64, :64], buffer[:64, 64:]),
    "interleaved_rows": lambda buffer: (buffer[0::2, :64], buffer[1::2, :64]),
    "shifted_columns": lambda buffer: (buffer[3:67, 64:], buffer[:64, :64]),
    "neighbouring_rows": lambda buffer: (buffer[:64, :64], buffer[64:, :64]),
}


@every_machine
@pytest.mark.parametrize("kind", SLICES)
def test_disjoint_slices_of_one_buffer_are_used_in_place(where, kind):
    with machine(where) as it:
        (x, d), w = SLICES[kind](integers(it.device, 128, 128)), integers(it.device, 64, 64)
        expected = (x.float() @ w.float().T + d).bfloat16()
        deep_gemm.bf16_gemm_nt(x, w, d, d)
        assert {x.data_ptr(), d.data_ptr()} <= addresses(it.driver) if it.driver else torch.equal(d, expected)


@every_machine
def test_outputs_that_overlap_are_refused(where):
    with machine(where) as it:
        example, buffer = EXAMPLES["prenorm"](it.device), torch.zeros(5, 10, device=it.device)
        example(d=buffer[:, :8], sqr_sum=buffer[:, 8])
        buffer.zero_()
        with pytest.raises(InputError, match="`sqr_sum` is in the memory of `d`"):
            example(d=buffer[:, :8], sqr_sum=buffer[:, 7])
        assert not buffer.any()


@every_machine
def test_rows_that_overlap_only_for_a_larger_m_of_the_same_plan(where):
    with machine(where) as it:
        buffer = torch.zeros(2, 128, dtype=torch.bfloat16, device=it.device)
        for m in (1, 2):
            case = Dense(it.device, m, 128, 128)
            case.d = buffer.as_strided((m, 128), (64, 1))
            if m == 1:
                case.launch()
        with pytest.raises(InputError, match=r"`d` has strides \(64, 1\)"):
            case.launch()


views = st.tuples(st.integers(0, 60), st.integers(0, 24), st.integers(1, 6))


@given(views, views, st.integers(1, 4))
@settings(max_examples=300, deadline=None)
def test_no_overlap_goes_unseen(of_d, of_sum, m):
    """The indices of the elements say exactly which calls must be refused."""
    (d_start, d_stride, _), (sum_start, _, sum_stride) = of_d, of_sum
    buffer, indices = torch.zeros(400), torch.arange(400)
    shapes = ((m, 2), (2 * d_stride, 1), 2 * d_start), ((m,), (sum_stride,), 2 * d_start + sum_start)
    used = torch.cat([indices.as_strided(*shape).flatten() for shape in shapes])
    a, b = torch.ones(m, 64, dtype=torch.bfloat16), torch.ones(2, 64)
    try:
        deep_gemm.tf32_hc_prenorm_gemm(a, b, *(buffer.as_strided(*shape) for shape in shapes))
    except InputError:
        assert not buffer.any()
    else:
        assert len(used.unique()) == len(used) == int((buffer == 64).sum())
