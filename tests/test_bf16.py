"""The BF16 GEMMs. They share schedulers and epilogues with FP8, so this tests what the operand type changes."""

import pytest
import torch

import deep_gemm
from deep_gemm.epilogue import Alpha, Identity
from deep_gemm.errors import InputError
from deep_gemm.testing import calc_diff
from tests.support.cases import Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_same_bits
from tests.support.gpu import launches
from tests.support.tensors import DATA_LAYOUTS, bits, blank
from tests.test_gemm_errors import assert_mentions, refusal

MAJORS = [(a, b) for a in ("row_major", "column_major") for b in ("row_major", "column_major")]
SIZES = [150, 0, 1, 128, 21]


@pytest.mark.parametrize("m", [8, 200])
@pytest.mark.parametrize(("a", "b"), MAJORS)
def test_every_form_reads_either_major_order_in_place(device, a, b, m):
    for form in ("nt", "nn", "tn", "tt"):
        case = Dense(device, m, 264, 200, form=form, operands="bf16", values="integer").lay_out(a=a, b=b)
        case.run()
    if device == "cuda":
        assert len(launches(case.launch)) == 1


@pytest.mark.parametrize("layout", DATA_LAYOUTS)
@pytest.mark.parametrize("name", ["a", "b"])
def test_any_pitch_and_base(device, name, layout):
    Dense(device, 37, 100, 77, operands="bf16").lay_out(**{name: layout}).run()


@pytest.mark.parametrize("shape", [(1, 8, 16), (1, 1, 1), (129, 257, 65), (0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str)
@pytest.mark.parametrize("major", ["row_major", "column_aligned"])
def test_edges(device, major, shape):
    Dense(device, *shape, c="separate", operands="bf16").lay_out(a=major, b=major).run()


@pytest.mark.parametrize("c", [None, "separate", "in_place"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_outputs(device, dtype, c):
    for m, major in ((7, "row_major"), (136, "row_major"), (136, "column_major")):
        case = Dense(device, m, 136, 128, dtype=dtype, c=c, alpha=-0.5, bias=torch.float32, operands="bf16")
        case.lay_out(a=major, b=major, d="row_slice").run()


@pytest.mark.parametrize("values", ["gaussian", "positive"])
@pytest.mark.parametrize("m", [1, 130])
def test_long_k_is_within_deepgemms_bound(device, m, values):
    case = Dense(device, m, 136, 16384 if device == "cuda" else 1024, operands="bf16", values=values)
    assert calc_diff(case.run(), case.expected().value.bfloat16()) < 1e-5


@pytest.mark.parametrize("b", ["row_major", "column_major"])
def test_row_depends_on_neither_m_nor_its_position_with_no_flag_set(device, b):
    """A narrow N and a long K invite a split, and FP32 output shows any change in the order of a sum."""
    m, k = (4200, 4096) if device == "cuda" else (600, 128)
    case = Dense(device, m, 264, k, dtype=torch.float32, operands="bf16").lay_out(b=b)
    whole = case.run()
    for first, count in [(0, 1), (77, 1), (3, 7), (9, 16), (100, 33), (1, 64), (200, 129), (50, 512), (5, m // 2)]:
        rows, d = slice(first, first + count), blank((count, 264), torch.float32, device)
        deep_gemm.bf16_gemm_nn(case.a[rows], case.b.T, d)
        assert_same_bits(d, whole[rows], f"for {count} rows from {first}")


@pytest.mark.parametrize("form", ["row_ids", "prefix_sums", "ragged", "masked"])
def test_token_does_not_depend_on_the_routing_of_others_with_no_flag_set(device, form):
    n, k, tokens = (512, 4096, 5) if device == "cuda" else (64, 128, 5)
    shared, results = Dense(device, tokens, n, k, operands="bf16"), []
    for sizes in ([0, 5], [3, 40], [130, 100], [1, 700]):
        if form == "masked":
            case = Masked(device, sizes, max(sizes), n, k, operands="bf16")
        else:
            case = Contiguous(device, form, sizes, n, k, operands="bf16")
        _, rows = case.spans[-1]
        case.a[rows][:tokens], case.b[1] = shared.a, shared.b
        results.append(case.run()[rows][:tokens])
        assert_same_bits(results[-1], results[0], f"with sizes {sizes}")


@pytest.mark.parametrize("b", ["row_major", "column_major"])
@pytest.mark.parametrize("form", ["row_ids", "prefix_sums", "ragged"])
def test_contiguous(device, form, b):
    Contiguous(device, form, SIZES, 264, 200, m=900, operands="bf16", values="integer").lay_out(b=b).run()
    Contiguous(device, form, [3, 0, 9], 100, 72, alignment=16, zero_padding=False, operands="bf16").lay_out(b=b).run()


@pytest.mark.parametrize("b", ["row_major", "column_major"])
@pytest.mark.parametrize("form", ["row_ids", "prefix_sums"])
def test_contiguous_nn(device, form, b):
    case = Contiguous(device, form, SIZES, 136, 128, operands="bf16").lay_out(b=b)
    deep_gemm.m_grouped_bf16_gemm_nn_contiguous(case.a, case.b.mT, case.d, case.routing, "nk", form == "prefix_sums")
    case.check()


@pytest.mark.parametrize(("sizes", "capacity"), [(SIZES, 160), ([8, 0, 3, 8], 8), ([0, 0], 64)], ids=str)
def test_masked(device, sizes, capacity):
    case = Masked(device, sizes, capacity, 264, 200, operands="bf16", values="integer")
    for expected_m in (1, 1000):
        case.run(expected_m=expected_m)


@pytest.mark.parametrize(
    ("form", "sizes"), [("tn", [256, 0, 128]), ("tn", [0, 0]), ("tn", [5, 70, 0, 64]), ("prefix_sums", SIZES)], ids=str
)
@pytest.mark.parametrize(("dtype", "c"), [(torch.float32, "in_place"), (torch.bfloat16, None)], ids=str)
def test_k_grouped(device, dtype, c, form, sizes):
    for m, n in ((192, 264), (7, 100)):
        KGrouped(device, form, sizes, m, n, dtype=dtype, c=c, operands="bf16", values="integer").run()


@pytest.mark.parametrize("ks_cpu", [None, []], ids=str)
def test_k_grouped_with_sizes_only_on_the_device(device, ks_cpu):
    case = KGrouped(device, "prefix_sums", SIZES, 128, 64, alignment=32, operands="bf16")
    case.ks_cpu = ks_cpu
    case.run()


def test_k_group_is_blind_to_its_neighbours(device):
    case = KGrouped(device, "tn", [40, 100, 40], 64, 64, operands="bf16")
    expected = case.run()
    for data in (case.a, case.b):
        bits(data)[:40] = bits(data)[140:] = -1
    assert_same_bits(case.output()[1], expected[1])


def test_megatron_layer(device):
    """Its experts: the forward pass on row ids, and the weight gradient with a `c` of its own."""
    forward = Contiguous(device, "row_ids", [128, 0, 256], 128, 192, operands="bf16")
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(forward.a, forward.b, forward.d, grouped_layout=forward.routing)
    forward.check()
    backward = KGrouped(device, "tn", [128, 0, 256], 128, 192, c="separate", operands="bf16")
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(
        backward.a, backward.b, backward.d, ks=backward.sizes, grouped_layout=backward.routing, c=backward.c
    )
    backward.check()


SMALL = {
    "dense": lambda device: Dense(device, 40, 64, 64, operands="bf16", values="integer"),
    "row_ids": lambda device: Contiguous(device, "row_ids", [40, 9], 64, 64, operands="bf16", values="integer"),
    "masked": lambda device: Masked(device, [40, 40], 40, 64, 64, operands="bf16", values="integer"),
    "k_grouped": lambda device: KGrouped(device, "tn", [128, 0], 40, 64, c=None, operands="bf16", values="integer"),
}


@pytest.mark.parametrize("family", SMALL)
def test_epilogues(device, family):
    case = SMALL[family](device)
    expected = case.run(epilogue=Identity())
    assert_same_bits(case.output(epilogue=Alpha(0.25)), expected / 4)


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        ("a", lambda a: (a, a), TypeError, ["`a`", "tuple"]),
        ("a", torch.Tensor.half, InputError, ["`a`", "float16", "bfloat16"]),
        ("b", lambda b: b.to(torch.float8_e4m3fn), InputError, ["`b`", "float8_e4m3fn", "bfloat16"]),
        ("b", lambda b: b[..., :48], InputError, ["`b`", "48", "64"]),
    ],
    ids=["pair", "fp16", "fp8", "short"],
)
@pytest.mark.parametrize("family", SMALL)
def test_bad_operands(device, family, name, change, error, words):
    assert_mentions(refusal(SMALL[family](device), error, {name: change}), "bf16_gemm", *words)
