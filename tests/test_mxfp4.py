"""Prepared MXFP4 weights in the GEMMs and the expert layer."""

import pytest
import torch
import torch.nn.functional as F

import deep_gemm
from deep_gemm import InputError, prepare_mxfp4
from deep_gemm.activation import ReLU2, SwiGLU
from tests.stub_driver import fake_hopper
from tests.support.cases import Contiguous, Dense, Masked, PerHead, SkipHeadMid
from tests.support.checks import assert_same_bits
from tests.support.gpu import captured
from tests.support.mxfp4 import assert_same_values, awkward_checkpoint, checkpoint, decoded, packed
from tests.support.mxfp4_cases import Activated, Experts, assert_rows_close
from tests.support.tensors import FP8

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

CASES = {
    "few_rows": lambda device: Dense(device, 3, 203, 2880, values="integer"),
    "short_k": lambda device: Dense(device, 9, 1, 32, dtype=torch.float32),
    "many_rows": lambda device: Dense(device, 300, 264, 352, values="integer"),
    "epilogue": lambda device: Dense(device, 130, 256, 96, c="separate", alpha=0.5, bias=torch.bfloat16),
    "transposed_a": lambda device: Dense(device, 72, 100, 160, form="tt").lay_out(a="column_major"),
    "row_ids": lambda device: Contiguous(device, "row_ids", [150, 0, 20], 200, 416),
    "prefix_sums": lambda device: Contiguous(device, "prefix_sums", [150, 0, 20], 256, 384),
    "ragged": lambda device: Contiguous(device, "ragged", [5, 0, 21], 201, 96),
    "masked": lambda device: Masked(device, [150, 0, 20], 192, 256, 384),
}


@pytest.mark.parametrize("name", CASES)
def test_gemms(device, name):
    CASES[name](device).in_mxfp4().run()


@pytest.mark.parametrize("name", CASES)
def test_one_launch_reads_the_weights_in_place(name):
    case = CASES[name]("cpu").in_mxfp4()
    with fake_hopper() as driver:
        case.launch()
        (launch,) = (launch for launch in driver.launches if launch.spec.name != "repack_fp8")
    units, row_scales = case.prepared._units, case.prepared._row_scales
    assert "mxfp4" in launch.spec.name
    assert launch["loader.l2_prefetch.b"] == units.data_ptr()
    assert launch["loader.l2_prefetch.row_stride"] == units.stride(-3)
    assert launch["loader.l2_prefetch.batch_stride"] == (units.stride(0) if units.dim() == 4 else 0)
    assert launch["scales.b.data"] == row_scales.data_ptr()
    assert launch["geometry.n"] == case.b.shape[-2]


def through_the_gemm(w, rows):
    """The weights as products with rows of an identity matrix, `rows` of them at a time."""
    n, k = w.shape
    a = torch.eye(k, device=w.device).repeat(max(rows // k, 1), 1).to(FP8)
    scales, d = torch.ones(len(a), -(-k // 128), device=w.device), torch.empty(len(a), n, device=w.device)
    for start in range(0, len(a), rows):
        part = slice(start, start + rows)
        deep_gemm.fp8_gemm_nt((a[part], scales[part]), w, d[part])
    return d[-k:].T


@pytest.mark.parametrize("rows", [16, 768])
def test_every_code_under_every_exponent(device, rows):
    """Each top exponent has a row, and each row has every code at every distance that is exact."""
    tops = torch.arange(255)[:, None]
    scales = (tops - torch.arange(12)).clamp(min=0).to(torch.uint8)
    codes = packed((tops + torch.arange(12 * 32)) % 16)
    codes[253:, :32] &= 0x99  # Larger codes would be infinite in FP32.
    w = prepare_mxfp4(codes.to(device), scales.to(device))
    assert_same_values(w.dequantize(), decoded(codes, scales))
    assert_same_values(through_the_gemm(w, rows), decoded(codes, scales))


@pytest.mark.parametrize("rows", [16, 768])
def test_wide_rows_groups_of_zeros_and_nans(device, rows):
    codes, scales = awkward_checkpoint(45, 384)
    for row, span in enumerate((11, 12, 30)):
        codes[row], scales[row] = torch.arange(192), 140 - span * (torch.arange(12) % 2)
    w = prepare_mxfp4(codes.to(device), scales.to(device))
    got, exact = through_the_gemm(w, rows).cpu(), decoded(codes, scales)
    assert_same_values(got, w.dequantize())
    assert_same_values(got[0], exact[0])
    assert 0 < (got[1:3] - exact[1:3]).abs().max() <= 2**-13 * 2.0 ** (140 - 127)
    assert torch.equal(got.isnan(), (scales == 255).any(1, keepdim=True).expand_as(got))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("form", ["dense", "ragged", "masked"])
def test_gemms_with_an_activation(device, form, gated):
    Activated(device, form, [70, 0, 9], 160, 288, gated).run()


def test_experts_need_not_be_neighbours(device):
    case = Masked(device, [5, 3], 8, 48, 160).in_mxfp4()
    case.prepared = deep_gemm.Mxfp4Weight.empty((4, 80, 160), device)[::2, 16:64].copy_(case.prepared)
    case.run()


def test_the_overlap_signal(device):
    case = Masked(device, [70, 0, 5], 128, 384, 256).in_mxfp4()
    signal = torch.zeros(6, dtype=torch.int32, device=device)
    assert case.launch(enable_overlap=True, signal=signal) == (64, 3)
    case.check()
    assert signal.tolist() == [3, 3, 0, 0, 3, 0]
    with pytest.raises(InputError, match="`max_block_n`"):
        case.launch(enable_overlap=True, signal=signal, max_block_n=64)


def test_refusals(device):
    case = Dense(device, 4, 64, 96).in_mxfp4()
    case.run()
    for shape, message in ((64, 128), "K = 128"), ((63, 96), "`d` has shape"), ((1, 64, 96), "2 dimensions"):
        with pytest.raises(InputError, match=message):
            deep_gemm.fp8_gemm_nt(case.lhs, prepare_mxfp4(*checkpoint(device, *shape)), case.d)
    with pytest.raises(InputError, match="`recipe`"):
        case.launch(recipe_a=(1, 128), recipe_b=(32, 32))
    for call in [
        lambda: deep_gemm.fp8_gemm_nt(case.prepared, case.prepared, case.d),
        lambda: deep_gemm.fp8_gemm_nn(case.lhs, case.prepared, case.d),
        lambda: deep_gemm.bf16_gemm_nt(case.a.bfloat16(), case.prepared, case.d),
        PerHead(device, "bhr,hdr->bhd", 4, 2, 64, 128, operands="fp8").in_mxfp4().launch,
        SkipHeadMid(device, 4, 1, (64, 64, 64), 128).in_mxfp4().launch,
    ]:
        with pytest.raises(TypeError, match="is Mxfp4Weight"):
            call()


def routed(x, ids, weights, expert):
    """The FP64 sum of what each token's experts make of it."""
    y = torch.zeros_like(x, dtype=torch.float64)
    for index in ids.unique().tolist():
        y += (weights * (ids == index)).sum(1, keepdim=True) * expert(index, x.double())
    return y


def routing(device, tokens, hidden):
    generator = torch.Generator().manual_seed(tokens)
    weights, ids = torch.rand(tokens, 4, generator=generator).to(device).topk(2)
    return torch.randn(tokens, hidden, generator=generator).bfloat16().to(device), ids, weights


@pytest.mark.parametrize("tokens", [2, 40, 300])
def test_a_layer_of_gpt_oss(device, tokens):
    size = 2880 if device == "cuda" else 320
    top = 121 if device == "cuda" else 123
    gate_up, down = (checkpoint(device, 4, n, size, exponents=(top - 3, top), seed=n) for n in (2 * size, size))
    blocks = [(codes.unflatten(-1, (-1, 16)), scales) for codes, scales in (gate_up, down)]
    bias_gate_up, bias_down = (torch.randn(4, n, device=device).bfloat16() for n in (2 * size, size))
    x, ids, weights = routing(device, tokens, size)

    def expert(index, x):
        product = x @ decoded(*(part[index] for part in gate_up)).T + bias_gate_up[index]
        gate, up = product[:, 0::2].clamp(max=7), product[:, 1::2].clamp(-7, 7)
        inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        return inner @ decoded(*(part[index] for part in down)).T + bias_down[index]

    def gates_first(x):
        return torch.cat([x[:, 0::2], x[:, 1::2]], dim=1)

    prepared = prepare_mxfp4(*map(gates_first, blocks[0])), prepare_mxfp4(*blocks[1])
    options = {"bias_gate_up": gates_first(bias_gate_up), "bias_down": bias_down}
    y = deep_gemm.fp8_moe(x, *prepared, ids, weights, activation=SwiGLU(7.0, 1.702, 1.0), **options)
    assert_rows_close(y, routed(x, ids, weights, expert), 0.09)


@pytest.mark.parametrize("tokens", [2, 40, 300])
def test_a_layer_of_deepseek_v4(device, tokens):
    (hidden, inner), top = ((4096, 2048), 122) if device == "cuda" else ((512, 256), 124)
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    w1, w3, w2 = (checkpoint(device, 4, *x, exponents=(top - 3, top), seed=i) for i, x in enumerate(shapes))
    gate_up, down = (deep_gemm.Mxfp4Weight.empty((4, *x), device) for x in ((2 * inner, hidden), shapes[2]))
    e8m0 = getattr(torch, "float8_e8m0fnu", torch.uint8)
    for i in range(4):
        for (codes, scales), out in (w1, gate_up[i, :inner]), (w3, gate_up[i, inner:]), (w2, down[i]):
            prepare_mxfp4(codes[i].view(torch.int8), scales[i].view(e8m0), out=out)
    x, ids, weights = routing(device, tokens, hidden)

    def expert(index, x):
        gate, up, down = (decoded(codes[index], scales[index]).T for codes, scales in (w1, w3, w2))
        return (F.silu((x @ gate).clamp(max=10)) * (x @ up).clamp(-10, 10)) @ down

    y = deep_gemm.fp8_moe(x, gate_up, down, ids, weights, activation=SwiGLU(10.0))
    assert_rows_close(y, routed(x, ids, weights, expert), 0.09)


@pytest.mark.parametrize("tokens", [3, 90])
@pytest.mark.parametrize("in_fp8", [(), ("gate_up",), ("down",)])
def test_either_weight_of_a_layer_with_every_option(device, tokens, in_fp8):
    layer = Experts(device, tokens, in_fp8=in_fp8)
    layer.run()
    table = torch.tensor([2, -1, 0, 1], dtype=torch.int32, device=device)
    layer.run(expert_map=table, weights_on_input=True, bias_gate_up=layer.bias_gate_up, bias_down=layer.bias_down)
    Experts(device, tokens, gated=False, in_fp8=in_fp8).run(activation=ReLU2(), first_expert=1, total_experts=8)


def test_a_layer_asks_for_prepared_weights():
    layer = Experts("cpu", 2)
    codes, scales = layer.down.to_checkpoint()
    layer.down = codes.view(torch.int8), scales
    with pytest.raises(NotImplementedError, match="prepare_mxfp4"):
        layer.launch()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 90])
def test_a_graph_sees_weights_that_were_reloaded_in_place(tokens):
    layer = Experts("cuda", tokens)
    before, out = layer.launch(), torch.empty_like(layer.x)
    stored = layer.gate_up.to_checkpoint()

    def step():
        prepare_mxfp4(*stored, out=layer.gate_up)
        layer.launch(out=out)

    graph = captured(step)
    stored[0].bitwise_xor_(0x11)
    layer.down.copy_(prepare_mxfp4(*checkpoint("cuda", *layer.down.shape, exponents=(120, 123), seed=9)))
    graph.replay()
    assert not torch.equal(out, before)
    assert_same_bits(out, layer.run())


def test_torch_compile(device):
    case, layer = Dense(device, 5, 40, 96).in_mxfp4(), Experts(device, 3)
    expected, (codes, scales) = (case.run(), layer.launch()), layer.down.to_checkpoint()
    layer.down._units.zero_()

    def step(codes, scales):
        deep_gemm.fp8_gemm_nt(case.lhs, prepare_mxfp4(*case.checkpoint), case.d)
        for expert in range(len(codes)):
            prepare_mxfp4(codes[expert], scales[expert], out=layer.down[expert])
        return layer.launch()

    case.reset()
    y = torch.compile(step, fullgraph=True, backend="aot_eager")(codes, scales)
    assert_same_bits(case.d, expected[0])
    assert_same_bits(y, expected[1])


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("sizes", [(20, 128, 129, 185), (0, 184, 256 + 64, 66)])
def test_experts_with_tails_of_every_kind(device, sizes, gated):
    """Only a tail, no tail, the shortest and the longest, and one too long for the swap-AB kernel."""
    experts = Experts(device, sum(sizes) // 2, gated=gated)
    experts.ids = torch.arange(4).repeat_interleave(torch.tensor(sizes)).view(2, -1).T.contiguous().to(device)
    experts.run()
