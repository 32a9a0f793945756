"""`prepare_mxfp4` and the weight that it returns."""

import copy
import io
import pickle

import pytest
import torch

from deep_gemm import InputError, Mxfp4Weight, prepare_mxfp4
from tests.stub_driver import fake_hopper
from tests.support.checks import assert_same_bits
from tests.support.mxfp4 import E2M1, assert_same_values, awkward_checkpoint, checkpoint, decoded, factors, packed
from tests.support.tensors import LAYOUTS, laid_out

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

SHAPES = [(1, 32), (37, 96), (3, 19, 2880), (2, 64, 7168 + 128), (2, 2, 8, 160)]


def assert_same_weight(got, expected):
    assert got.shape == expected.shape
    assert torch.equal(got._units.cpu(), expected._units.cpu())
    assert torch.equal(got._row_scales.cpu().view(torch.int32), expected._row_scales.cpu().view(torch.int32))


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_that_span_11_exponents_are_exact(device, shape):
    codes, scales = checkpoint(device, *shape, exponents=(120, 131))
    w = prepare_mxfp4(codes, scales)
    assert (w.shape, w.device) == (shape, codes.device)
    assert_same_values(w.dequantize(), decoded(codes, scales))
    assert all(map(torch.equal, w.to_checkpoint(), (codes, scales)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_gives_the_bits_of_the_reference(shape):
    codes, scales = awkward_checkpoint(*shape)
    expected = prepare_mxfp4(codes, scales)
    for given in (scales, factors(scales).float()):
        out = Mxfp4Weight.empty(shape, "cuda")
        out._units.fill_(255)
        assert_same_weight(prepare_mxfp4(codes.cuda(), given.cuda(), out=out), expected)


def test_the_layout_is_the_one_that_the_kernels_read():
    codes, scales = checkpoint("cpu", 16, 256, exponents=(120, 131))
    units = prepare_mxfp4(codes, scales)._units
    words, nibbles = units.view(torch.int32).tolist(), torch.stack([codes % 16, codes // 16], -1).flatten(1).tolist()
    for n in range(16):
        for k in range(256):
            step, half, t, j = k // 32 % 4, k // 16 % 2, k // 4 % 4, k % 4
            word = words[n // 8][k // 128][4 * (8 * step + n % 8) + t]
            assert (word >> 16 * half + 4 * j & 7) + 8 * (word >> 8 * j + 7 - 4 * half & 1) == nibbles[n][k]
        distances = scales[n].max() - scales[n]
        assert torch.equal(units[n // 8, :, 512:].view(2, 8, 4)[:, n % 8].flatten(), 8 * (12 - distances))


@pytest.mark.parametrize("span", [12, 13, 14, 15, 16, 30])
def test_groups_far_below_the_top_round_to_nearest(device, span):
    codes = packed(torch.arange(16).repeat(1, 4))
    scales = torch.tensor([[127 + 11, 127 + 11 - span]], dtype=torch.uint8)
    got, exact = prepare_mxfp4(codes.to(device), scales.to(device)).dequantize().cpu(), decoded(codes, scales)
    assert_same_values(got[:, :32], exact[:, :32])
    nearest = [min(range(16), key=lambda code: (abs(E2M1[code] - x), code % 2)) for x in exact[0, 32:].tolist()]
    assert got[0, 32:].tolist() == [E2M1[code] for code in nearest]
    assert (got - exact).abs().max() <= 2**-13 * 2**11


def test_groups_of_zeros_do_not_count(device):
    codes, scales = checkpoint(device, 4, 256, exponents=(100, 111))
    codes[:, 16:32], scales[:, 1], codes[:, 48:64], scales[:, 3], codes[3] = 0x80, 254, 0, 0, 0x08
    assert_same_values(prepare_mxfp4(codes, scales).dequantize(), decoded(codes, scales))


def test_a_nan_scale_makes_its_row_nan_even_on_zeros(device):
    codes, scales = checkpoint(device, 4, 128)
    scales[1, 2], scales[2, 0], codes[2, :16] = 255, 255, 0
    expected = decoded(codes, scales)
    expected[1:3] = torch.nan
    assert_same_values(prepare_mxfp4(codes, scales).dequantize(), expected)


@pytest.mark.parametrize("scale", [1.5, 1 + 2**-23, -2.0, 0.0, 2.0**-128, 3 * 2.0**-128, torch.inf, torch.nan])
def test_an_fp32_scale_that_e8m0_cannot_hold_is_nan(device, scale):
    codes, scales = checkpoint(device, 2, 64)
    given = factors(scales).float()
    given[1, 1] = scale
    values = prepare_mxfp4(codes, given).dequantize()
    assert_same_values(values[0], decoded(codes, scales)[0])
    assert values[1].isnan().all()


def test_every_form_of_the_inputs(device):
    codes, scales = (x.to(device) for x in awkward_checkpoint(2, 21, 160))
    expected = prepare_mxfp4(codes, scales)
    forms = [(codes.view(torch.int8), factors(scales).float()), (codes.unflatten(-1, (5, 16)), scales)]
    forms += [(laid_out(codes, layout), laid_out(scales, layout)) for layout in LAYOUTS]
    if hasattr(torch, "float4_e2m1fn_x2"):
        forms.append((codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)))
    for form in forms:
        assert_same_weight(prepare_mxfp4(*form), expected)


def test_parts_are_prepared_in_place(device):
    """As gpt-oss needs, whose even rows are gates."""
    codes, scales = checkpoint(device, 3, 64, 96)
    blocks, w = codes.unflatten(-1, (3, 16)), Mxfp4Weight.empty((3, 64, 96), device)
    prepare_mxfp4(blocks[:, 0::2], scales[:, 0::2], out=w[:, :32])
    for expert in range(3):
        prepare_mxfp4(blocks[expert, 1::2], scales[expert, 1::2], out=w[expert, 32:])
    assert_same_weight(w, prepare_mxfp4(*(torch.cat([x[:, 0::2], x[:, 1::2]], 1) for x in (codes, scales))))


def test_indexing_moving_and_copying(device):
    w = prepare_mxfp4(*checkpoint(device, 4, 37, 64))
    values = w.dequantize()
    for index in (1, -1, slice(1, None, 2), [3, 0], (2, slice(16, None)), (slice(None), slice(16, 32))):
        assert_same_values(w[index].dequantize(), values[index])
    assert len(list(w)) == len(w) == 4
    assert w.to(device) is w
    assert_same_weight(w.cpu().to(device), w)
    assert w.to("meta").shape == w.shape
    clone = copy.deepcopy(w)
    w[0].copy_(w[3].cpu())
    assert_same_values(w.dequantize(), values[[3, 1, 2, 3]])
    assert_same_values(clone.dequantize(), values)
    for index in ((0, 1), (0, slice(8)), (0, slice(None, None, 2)), (0, slice(None), 0), ..., None):
        with pytest.raises(InputError, match="cannot take the index"):
            w[index]
    with pytest.raises(InputError, match="`source` has shape"):
        w.copy_(w[0])
    with pytest.raises(TypeError, match="must be a device"):
        w.to(torch.bfloat16)


def test_what_is_saved_is_a_checkpoint(device):
    w = prepare_mxfp4(*(x.to(device) for x in awkward_checkpoint(2, 21, 160)))
    codes, scales = w.to_checkpoint()
    exported = decoded(codes, scales)
    assert_same_values(exported, w.dequantize())
    saved = [x for x in w.__reduce__()[1] if isinstance(x, torch.Tensor)]
    for got, expected in zip(saved, (codes, scales), strict=True):
        assert_same_bits(got, expected)
    file = io.BytesIO()
    torch.save({"w": w}, file)
    file.seek(0)
    for loaded in (torch.load(file, "cpu", weights_only=True)["w"], pickle.loads(pickle.dumps(w))):
        assert_same_values(loaded.dequantize(), exported)


def test_tensors_that_are_not_yet_loaded_are_not_prepared():
    restore, (codes, scales, checksum) = prepare_mxfp4(*checkpoint("cpu", 8, 64)).__reduce__()
    with pytest.raises(InputError, match="damaged"):
        restore(torch.zeros_like(codes), scales, checksum)


@pytest.mark.parametrize("shape", [(0, 8, 64), (2, 0, 64), (0, 32)])
def test_empty_weights(device, shape):
    assert prepare_mxfp4(*checkpoint(device, *shape)).dequantize().shape == shape


def test_bad_input():
    codes, scales = checkpoint("cpu", 2, 8, 64)
    for arguments, message in [
        ((codes.float(), scales), "`codes` has dtype"),
        ((codes, scales.half()), "`scales` has dtype"),
        ((codes[..., :24], scales), "`codes` has shape"),
        ((codes[0], scales), "`codes` has shape"),
        ((codes[0, 0], scales[0, 0]), "`scales` has shape"),
        ((codes[..., :0], scales[..., :0]), "positive multiple of 32"),
        ((codes, scales.to("meta")), "`scales` is on meta"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare_mxfp4(*arguments)
    with pytest.raises(InputError, match="`out` has shape"):
        prepare_mxfp4(codes, scales, out=Mxfp4Weight.empty((2, 8, 96)))
    with pytest.raises(TypeError, match="`out` is Tensor"):
        prepare_mxfp4(codes, scales, out=codes)


def test_strided_rows_take_one_launch():
    codes, scales = checkpoint("cpu", 3, 80, 96)
    with fake_hopper() as driver:
        w = prepare_mxfp4(codes.unflatten(-1, (3, 16))[:, 1::2], scales[:, 1::2])
        (launch,) = driver.launches
    assert launch.grid[0] == 3 * 6
    rows = {
        name: [launch[f"{name}.{field}"] for field in ("data", "row_bytes", "batch_bytes")]
        for name in ("codes", "scales", "units", "row_scales")
    }
    assert rows == {
        "codes": [codes.data_ptr() + 48, 96, 80 * 48],
        "scales": [scales.data_ptr() + 3, 6, 80 * 3],
        "units": [w._units.data_ptr(), 544, 6 * 544],
        "row_scales": [w._row_scales.data_ptr(), 4, 160],
    }
    assert [launch[name] for name in ("scale_bytes", "float_scales", "n", "groups", "unit_rows")] == [1, 0, 40, 3, 6]
