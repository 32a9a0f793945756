"""The same call always gives the same bits, and on request so does the same row in any batch."""

import pytest
import torch

import deep_gemm
from tests.support.cases import FAMILIES, Contiguous, Dense, Masked
from tests.support.checks import assert_same_bits
from tests.support.settings import INVARIANCE_SWITCHES, sm_budget
from tests.support.tensors import bits, blank


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_repeats(device, family):
    case = FAMILIES[family](device)
    expected = case.run()
    for repeat in range(10 if device == "cuda" else 1):
        assert_same_bits(case.output(), expected, f"in repeat {repeat}")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 128, 512])
def test_split_k_repeats(m):
    """A narrow N and a long K invite a split, and FP32 output shows any change in the order of its sum."""
    case = Dense("cuda", m, 256, 8192, dtype=torch.float32)
    expected = case.run()
    for repeat in range(20):
        assert_same_bits(case.output(), expected, f"in repeat {repeat}")


@pytest.mark.parametrize(("block_n", "block_k"), [(128, 128), (1, 128), (32, 32)])
@pytest.mark.parametrize("switch", INVARIANCE_SWITCHES)
def test_row_depends_on_neither_m_nor_its_position(device, switch, block_n, block_k):
    m, k = (4200, 4096) if device == "cuda" else (600, 512)
    case = Dense(
        device, m, 264, k, dtype=torch.float32, block_n=block_n, block_k=block_k, alpha=0.3, bias=torch.float32
    )
    windows = [(0, 1), (77, 1), (3, 7), (9, 16), (100, 33), (1, 64), (200, 129), (50, 512), (5, m // 2)]

    def multiply(first, count):
        rows, d = slice(first, first + count), blank((count, 264), torch.float32, device)
        options = {"recipe": (1, block_n, block_k), "alpha": case.alpha, "bias": case.bias}
        deep_gemm.fp8_gemm_nt((case.a[rows], case.scale_a[rows]), case.rhs, d, **options)
        return d

    for window in windows:
        multiply(*window)  # Plans made before the switch must not be used after it.
    with INVARIANCE_SWITCHES[switch]():
        case.launch()
        parts = [multiply(*window) for window in windows]

    case.check()
    for (first, count), part in zip(windows, parts, strict=True):
        assert_same_bits(part, case.d[first : first + count], f"for {count} rows from {first}")


@pytest.mark.gpu
@pytest.mark.parametrize("a", ["row_major", "column_aligned"])
@pytest.mark.parametrize("k", [2048, 2120, 7168])
def test_a_narrow_bf16_weight_is_summed_alike_by_a_cluster_and_by_one_cta(a, k):
    case = Dense("cuda", 1000, 576, k, operands="bf16", dtype=torch.float32).lay_out(a=a)
    whole = case.run()
    for sms in (0, 3):
        for first, count in [(0, 1), (77, 1), (8, 16), (3, 31), (64, 64), (200, 128), (8, 300)]:
            rows, d = slice(first, first + count), blank((count, 576), torch.float32, "cuda")
            with sm_budget(sms):
                deep_gemm.bf16_gemm_nt(case.a[rows], case.b, d)
            assert_same_bits(d, whole[rows], f"for {count} rows from {first} on {sms or 'all'} SMs")


@pytest.mark.parametrize("form", ["row_ids", "prefix_sums", "ragged", "masked"])
@pytest.mark.parametrize("switch", INVARIANCE_SWITCHES)
def test_token_does_not_depend_on_the_routing_of_others(device, switch, form):
    """The last group's first rows hold the same tokens, whatever the sizes of the groups and so of the tiles."""
    n, k, tokens = 512, 4096 if device == "cuda" else 256, 5
    shared = Dense(device, tokens, n, k)
    results = []
    for sizes in ([0, 5], [3, 40], [130, 100], [1, 700]):
        case = Masked(device, sizes, max(sizes), n, k) if form == "masked" else Contiguous(device, form, sizes, n, k)
        _, rows = case.spans[-1]
        bits(case.a)[rows][:tokens], case.scale_a[rows][:tokens] = bits(shared.a), shared.scale_a
        bits(case.b)[1], case.scale_b[1] = bits(shared.b), shared.scale_b
        with INVARIANCE_SWITCHES[switch]():
            results.append(case.output()[rows][:tokens])
        case.check()
        assert_same_bits(results[-1], results[0], f"with sizes {sizes}")
