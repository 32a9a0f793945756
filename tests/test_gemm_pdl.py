"""With programmatic dependent launch a GEMM starts before the previous kernel ends, and must still see all its work.

Torch's kernels let the next one start only as they exit. Ours do so early, which makes them the sharper test.
"""

import pytest
import torch

import deep_gemm
from deep_gemm.runtime import device as runtime_device
from tests.support.cases import FAMILIES, Masked
from tests.support.checks import assert_same_bits
from tests.support.gpu import captured, stall
from tests.support.settings import pdl, sm_budget
from tests.support.tensors import FP8, bits, laid_out, storage_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", FAMILIES)]


def late_copy(source, target, dtype):
    """A call that copies bytes at the end of a long GEMM of ours, as `target = 0 @ 0 + source`, leaving most SMs free.

    The bytes pass through float arithmetic as `dtype`, which changes only a zero's sign and a NaN's payload. So data
    must not share a word with poison: its rows must be whole words.
    """
    c, d = (memory.view(dtype).view(-1, 256) for memory in (source, target))
    k = 8192
    a = torch.zeros(len(d), k, dtype=torch.uint8, device="cuda").view(FP8), torch.ones(len(d), k // 128, device="cuda")
    b = torch.zeros(256, k, dtype=torch.uint8, device="cuda").view(FP8), torch.ones(2, k // 128, device="cuda")
    return lambda: deep_gemm.fp8_gemm_nt(a, b, d, c)


def writer(kind, source, target, dtype):
    if kind == "torch":
        return lambda: torch.bitwise_or(source, 0, out=target)
    # Small integers are subnormal as floats. As pairs of FP16 they are normal in the kernel's FP32, and so survive.
    copy = late_copy(source, target, torch.float16 if dtype == torch.int32 else torch.float32)
    if kind == "gemm":
        return copy
    idle = Masked("cuda", [0, 0], 64, 128, 128)
    return lambda: (copy(), idle.launch())


@pytest.mark.parametrize("kind", ["torch", "gemm", "gemm_then_one_with_no_work"])
def test_input_written_by_the_previous_kernel(family, kind):
    """A kernel with no work must wait too: if it ends at once, the next one no longer waits for the one before."""
    case = FAMILIES[family]("cuda")
    expected = case.run()
    for name in case.input_names:
        original = getattr(case, name)
        setattr(case, name, laid_out(original, "row_major" if original.stride(-1) == 1 else "column_aligned"))
        case.output()
        case.reset()
        memory = storage_bytes(getattr(case, name))
        write = writer(kind, memory.clone(), memory, original.dtype)
        write()  # Planning takes longer than the stall.
        memory.zero_()

        with pdl(True):
            stall()
            write()
            case.launch()

        assert_same_bits(case.d, expected, f"when {name} was written just before")
        setattr(case, name, original)


def test_output_still_read_by_the_previous_kernel(family):
    case = FAMILIES[family]("cuda")
    case.run()
    case.reset()
    memory = storage_bytes(case.d)
    seen = torch.empty_like(memory)
    read = late_copy(memory, seen, torch.float32)
    read()
    expected = seen.clone()

    with pdl(True):
        stall()
        read()
        case.launch()

    assert_same_bits(seen.view(torch.float32), expected.view(torch.float32))
    case.check()


def test_scratch_still_read_by_the_previous_call(family, monkeypatch):
    """Torch hands the second call the scratch memory that the first, slow on its two SMs, has only just freed."""
    first, second = FAMILIES[family]("cuda"), FAMILIES[family]("cuda")
    if second.routing is not None:
        second.route(second.sizes[::-1])
    bits(second.b).bitwise_xor_(torch.iinfo(bits(second.b).dtype).min)  # Flips the signs.

    limits = runtime_device.limits  # A budget alone would turn PDL off.
    monkeypatch.setattr(runtime_device, "limits", lambda *where: limits(*where)._replace(pdl=True))
    with sm_budget(2):
        for case in (first, second):
            case.run()
            case.reset()
        stall()
        first.launch()
        second.launch()

    first.check()
    second.check()


def test_dependent_gemms_in_a_graph(family):
    case = FAMILIES[family]("cuda")
    case.lay_out(**{case.factor_name: "row_major"})
    expected = case.run()
    memory = storage_bytes(getattr(case, case.factor_name))
    write = late_copy(memory.clone(), memory, torch.float32)
    with pdl(True):
        graph = captured(lambda: (write(), case.launch()))
    for repeat in range(3):
        memory.zero_()
        case.reset()
        graph.replay()
        assert_same_bits(case.d, expected, f"in replay {repeat}")


def test_turning_it_off_changes_no_bits(family):
    case = FAMILIES[family]("cuda")
    expected = case.run()
    with pdl(False):
        assert_same_bits(case.output(), expected)
