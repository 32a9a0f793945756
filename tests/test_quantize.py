"""The FP8 casts. The reference is checked against the formula, and every other path against the reference's bits."""

import math
import struct

import pytest
import torch

from deep_gemm.errors import InputError
from deep_gemm.ops.library import NAMESPACE
from deep_gemm.ops.quantize import (
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_channel_cast_to_fp8,
    per_token_cast_to_fp8,
    per_token_cast_to_fp8_and_transpose,
)
from deep_gemm.reference import quantize as reference
from deep_gemm.runtime.device import ReferenceWarning
from tests.stub_driver import STREAM, fake_hopper
from tests.support.checks import assert_same_bits
from tests.support.gpu import captured, launches
from tests.support.tensors import LAYOUTS, align, bits, laid_out

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CASTS = [per_token_cast_to_fp8, per_channel_cast_to_fp8, per_block_cast_to_fp8]
PAIR_CASTS = [per_token_cast_to_fp8_and_transpose, per_block_cast_to_fp8_and_transpose]


def matrix(rows, columns, dtype=torch.bfloat16):
    """Magnitudes differ from row to row and from column to column, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows + columns)
    exponents = torch.rand(rows, 1, generator=generator) + torch.rand(1, columns, generator=generator)
    return (torch.randn(rows, columns, generator=generator) * torch.exp2(6 * exponents - 6)).to(dtype)


def assert_quantized(result, x, block_rows, block_columns, use_ue8m0=False):
    expected = reference.cast_to_fp8(x, block_rows, block_columns, use_ue8m0)
    for name, got, wanted in zip(("data", "scales"), result, expected, strict=True):
        assert_same_bits(got.to(x.device), wanted, f"in the {name} of {block_rows}x{block_columns} blocks")


def check_casts(x, placed, use_ue8m0=False, gran_k=128):
    """`placed` holds the values of `x` on the device under test. `x` is on the CPU, so devices must agree."""
    assert_quantized(per_token_cast_to_fp8(placed, use_ue8m0, gran_k), x, 1, gran_k, use_ue8m0)
    assert_quantized(per_block_cast_to_fp8(placed, use_ue8m0, gran_k), x, gran_k, gran_k, use_ue8m0)
    whole = len(x) // gran_k * gran_k
    assert_quantized(per_channel_cast_to_fp8(placed[:whole], use_ue8m0, gran_k), x[:whole], gran_k, 1, use_ue8m0)
    if gran_k == 128:
        for cast, block_rows in zip(PAIR_CASTS, (1, 128), strict=True):
            straight, transposed = cast(placed, use_ue8m0)
            assert_quantized(straight, x, block_rows, 128, use_ue8m0)
            assert_quantized(transposed, x.T, block_rows, 128, use_ue8m0)


def single(value):
    """Rounds to FP32. After one FP64 operation on FP32 values, that gives the FP32 operation's result."""
    return struct.unpack("f", struct.pack("f", value))[0]


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("block", [(1, 4), (4, 1), (4, 4)])
def test_reference_follows_the_formula(block, use_ue8m0):
    x = matrix(10, 11, torch.float32)
    x[:4, :4] *= 1e-6
    x[4:8, 4:8] *= 1e-38
    data, scales = reference.cast_to_fp8(x, *block, use_ue8m0)
    assert scales.shape == (math.ceil(10 / block[0]), math.ceil(11 / block[1]))
    for i, band in enumerate(x.split(block[0])):
        for j, values in enumerate(band.split(block[1], dim=1)):
            scale = max(single(values.abs().max().item() / 448), 2.0**-126)
            scale = 2.0 ** math.ceil(math.log2(scale)) if use_ue8m0 else scale
            assert scales[i, j].item() == scale
            expected = (values * single(1 / scale)).to(torch.float8_e4m3fn)
            assert_same_bits(data.split(block[0])[i].split(block[1], dim=1)[j], expected)


def test_ue8m0_rounds_up_clamps_and_packs():
    x = torch.tensor([[0.0, 1e-45, 0.75, -1.0, 1.0000001, 3.0, 3e38, math.inf]])
    powers = reference.ceil_to_ue8m0(x)
    assert powers.tolist() == [[2.0**-126, 2.0**-126, 1.0, 1.0, 2.0, 4.0, 2.0**127, 2.0**127]]
    packed = reference.pack_ue8m0_to_int(powers)
    assert packed.tolist() == [[0x7F7F0101, 0xFEFE8180 - 2**32]]
    assert torch.equal(reference.unpack_ue8m0_from_int(packed), powers)
    with pytest.raises(AssertionError, match="multiple of 4"):
        reference.pack_ue8m0_to_int(powers[:, :3])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 384), (256, 256), (130, 7), (137, 264), (259, 131), (0, 5), (5, 0)])
def test_any_shape(device, dtype, shape):
    x = matrix(*shape, dtype)
    check_casts(x, x.to(device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_alignment(device, dtype, layout):
    x = matrix(136, 200, dtype)
    check_casts(x, laid_out(x.to(device), layout))


def test_broadcast_input(device):
    row = matrix(1, 200)
    check_casts(row.expand(130, 200), row.to(device).expand(130, 200))
    check_casts(row.T.expand(200, 130), row.to(device).T.expand(200, 130))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("gran_k", [8, 16, 32, 64])
def test_shorter_blocks(device, dtype, gran_k):
    x = matrix(197, 171, dtype)
    for layout in ("row_major", "column_aligned"):
        check_casts(x, laid_out(x.to(device), layout), gran_k=gran_k)


@pytest.mark.parametrize("gran_k", [1, 96, 256])
def test_blocks_without_a_kernel(device, gran_k):
    x = matrix(300, 300)
    check_casts(x, x.to(device), gran_k=gran_k)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_whole_range_of_finite_values(device, dtype, use_ue8m0):
    """Every 16-bit value, or a sweep of FP32's, in order: blocks of zeros, denormals, ties and the largest values."""
    patterns = torch.arange(-(2**15), 2**15).view(256, 256)
    x = (patterns * 65535).int().view(dtype) if dtype == torch.float32 else patterns.short().view(dtype)
    x = x.nan_to_num(0.0)
    check_casts(x, x.to(device), use_ue8m0)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_inf_poison_their_blocks_only(device, dtype, use_ue8m0):
    x = matrix(256, 264, dtype)
    x[0, 0], x[77, 131], x[130, 263], x[255, 6] = math.nan, math.inf, -math.inf, -math.nan
    check_casts(x, x.to(device), use_ue8m0)

    data, scales = per_token_cast_to_fp8(x.to(device), use_ue8m0)
    assert scales.isnan().nonzero().tolist() == [[0, 0], [77, 1], [130, 2], [255, 0]]
    assert torch.equal(data.float().isnan(), scales.isnan().repeat_interleave(128, dim=1)[:, :264])


@pytest.mark.parametrize("layout", ["row_major", "column_major"])
@pytest.mark.parametrize("column_major_scales", [False, True])
@pytest.mark.parametrize(("k", "gran_k"), [(100, 128), (520, 128), (192, 32), (200, 32), (256, 32)])
def test_packed_scales(device, layout, column_major_scales, k, gran_k):
    x = matrix(131, k)
    placed = laid_out(x.to(device), layout)
    data, packed = per_token_cast_to_fp8(placed, True, gran_k, True, column_major_scales=column_major_scales)
    scales, blocks = reference.unpack_ue8m0_from_int(packed), math.ceil(k / gran_k)
    assert scales.shape[1] == align(blocks, 4)
    assert_quantized((data, scales[:, :blocks]), x, 1, gran_k, use_ue8m0=True)
    assert (scales[:, blocks:] == 1).all()


@pytest.mark.parametrize("layout", ["row_major", "column_major"])
def test_layout_of_the_results(device, layout):
    x = laid_out(matrix(130, 300).to(device), layout)

    def strides(*tensors):
        return [tensor.stride() for tensor in tensors]

    assert strides(*per_token_cast_to_fp8(x)) == [(300, 1), (3, 1)]
    assert strides(*per_token_cast_to_fp8(x, column_major_scales=True)) == [(300, 1), (1, 132)]
    assert strides(*per_channel_cast_to_fp8(x[:128])) == [(300, 1), (300, 1)]
    assert strides(*sum(per_token_cast_to_fp8_and_transpose(x), ())) == [(300, 1), (1, 132), (144, 1), (1, 300)]
    assert strides(*sum(per_block_cast_to_fp8_and_transpose(x), ())) == [(300, 1), (3, 1), (144, 1), (2, 1)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: per_token_cast_to_fp8(torch.ones(2, 3, 4)), r"`x` has shape \(2, 3, 4\)"),
        (lambda: per_block_cast_to_fp8_and_transpose(torch.ones(4)), r"`w` has shape \(4,\)"),
        (lambda: per_block_cast_to_fp8(torch.ones(2, 2, dtype=torch.int32)), "`x` is torch.int32"),
        (lambda: per_channel_cast_to_fp8(torch.ones(100, 4)), "100 rows"),
        (lambda: per_token_cast_to_fp8(torch.ones(2, 2), False, 0), "`gran_k` is 0"),
        (lambda: per_token_cast_to_fp8(torch.ones(2, 2), False, 128, True), "needs `use_ue8m0=True`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(AssertionError, match=message) as caught:
        call()
    assert isinstance(caught.value, InputError)


def test_wrong_python_types():
    with pytest.raises(TypeError, match="`x` is list"):
        per_token_cast_to_fp8([[1.0]])
    with pytest.raises(TypeError, match="`gran_k` is float"):
        per_token_cast_to_fp8(torch.ones(2, 2), False, 128.0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cast_to_fp8", (True, 1, 32, True, True)),
        ("cast_to_fp8", (False, 128, 1, False, False)),
        ("cast_to_fp8_and_transpose", (False, False, True)),
        ("cast_to_fp8_and_transpose", (False, True, False)),
    ],
)
def test_operators_pass_opcheck(name, arguments):
    x = matrix(130, 200)
    checks = ("test_autograd_registration", "test_faketensor")  # The others cannot compare FP8 tensors.
    torch.library.opcheck(getattr(getattr(torch.ops, NAMESPACE), name), (x, *arguments), test_utils=checks)
    assert_same_bits(x, matrix(130, 200))


def test_one_graph_serves_many_row_counts():
    """torch specialises on dimensions of size 1, so up to 128 rows, which have one scale, would take a second graph."""

    def casts(x):
        straight, transposed = per_token_cast_to_fp8_and_transpose(x)
        return *straight, *transposed, *per_token_cast_to_fp8(x), *per_block_cast_to_fp8(x)

    compiled = torch.compile(casts, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (130, 256, 131, 144, 1000):
            x = matrix(rows, 256)
            torch._dynamo.mark_dynamic(x, 0)
            for got, expected in zip(compiled(x), casts(x), strict=True):
                assert_same_bits(got, expected)


def test_one_kernel_serves_every_cast_and_shape():
    with fake_hopper() as driver:
        for cast in CASTS + PAIR_CASTS:
            for rows in (0, 128, 384):
                cast(matrix(rows, 130))
        assert driver.loads == ["cast_bf16_to_fp8"]
        assert [(launch.grid, launch.stream) for launch in driver.launches] == [
            ((2, 1, 1), STREAM),
            ((6, 1, 1), STREAM),
        ] * 5


def test_a_column_major_input_is_read_along_its_columns():
    x = matrix(200, 130, torch.float32).T
    with fake_hopper() as driver:
        (data, scales), (data_t, _) = per_token_cast_to_fp8_and_transpose(x)
        (launch,) = driver.launches
    expected = {
        "source.address": x.data_ptr(),
        "source.rows": 200,
        "source.row_stride": 130 * 4,
        "source.column_stride": 4,
        "straight.data.address": data_t.data_ptr(),
        "straight.data.pitch": 144,
        "straight.scales.along_rows": 1,
        "transposed.data.address": data.data_ptr(),
        "transposed.data.pitch": 200,
        "transposed.scales.address": scales.data_ptr(),
        "transposed.scales.along_rows": 0,
        "transposed.scales.line_stride": 1,
        "transposed.scales.segment_stride": 132,
    }
    assert {path: launch[path] for path in expected} == expected


def test_blocks_without_a_kernel_warn():
    with fake_hopper() as driver, pytest.warns(ReferenceWarning, match="256 runs as slow plain PyTorch"):
        per_token_cast_to_fp8(matrix(4, 512), False, 256)
    assert driver.launches == []


@pytest.mark.gpu
@pytest.mark.parametrize("cast", CASTS + PAIR_CASTS)
def test_each_cast_is_one_kernel(cast):
    x = matrix(256, 384).cuda()
    cast(x)
    assert launches(lambda: cast(x)) == [6]


@pytest.mark.gpu
def test_a_replayed_graph_reads_new_values():
    x, results = torch.zeros(130, 256, dtype=torch.bfloat16, device="cuda"), []
    per_token_cast_to_fp8(x)
    graph = captured(lambda: results.extend(per_token_cast_to_fp8(x)))
    x.copy_(matrix(130, 256))
    graph.replay()
    assert_quantized(results, x.cpu(), 1, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_many_waves_of_tiles(dtype):
    """Also shows that the reference gives the kernels' bits when it runs on the GPU itself."""
    x = torch.randn(4500, 4104, dtype=dtype, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    check_casts(x, x)


@pytest.mark.gpu
@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**16 + 130, 2**15, dtype=torch.bfloat16, device="cuda")
    tail = x[2**16 :].normal_()
    (data, scales), (data_t, scales_t) = per_token_cast_to_fp8_and_transpose(x)
    assert_quantized((data[2**16 :], scales[2**16 :]), tail, 1, 128)
    assert_quantized((data_t[:, 2**16 :], scales_t[:, 2**16 // 128 :]), tail.T, 1, 128)
    assert not bits(data[: 2**16]).any()
