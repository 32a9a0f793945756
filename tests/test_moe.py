"""The expert layer."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import deep_gemm
from deep_gemm import jit
from deep_gemm.configs import experts as kernels
from deep_gemm.ops import moe
from deep_gemm.ops.gemm.swiglu import m_grouped_fp8_gemm_nt_ragged_swiglu
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.reference.quantize import cast_to_fp8
from tests.stub_driver import STREAM, fake_hopper
from tests.support import gpu
from tests.support.checks import assert_same_bits, dequantized
from tests.support.settings import sm_budget
from tests.support.tensors import FP8, Source, bits, laid_out

STRAY_IDS = {
    torch.int32: [-1, -2, 5000, 2**31 - 1, -(2**31)],
    torch.int64: [-1, 2**32, 2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)],
}


def layer(device, tokens=37, top_k=3, experts=5, hidden=256, inner=128, ids=torch.int64, weights=torch.float32):
    """The keywords of a call. Products are about as large as `x`, and a token may name an expert twice."""
    source, options = Source(device), {"device": device, "generator": torch.Generator(device).manual_seed(tokens)}

    def matrices(rows, k):
        return source.data(experts, rows, k), source.scales(experts, rows // 128, k // 128) / k**0.5

    return {
        "x": torch.randn(tokens, hidden, **options).bfloat16(),
        "w_gate_up": matrices(2 * inner, hidden),
        "w_down": matrices(hidden, inner),
        "topk_ids": torch.randint(experts, (tokens, top_k), dtype=ids, **options),
        "topk_weights": (torch.rand(tokens, top_k, **options) + 0.1).to(weights),
    }


def add_stray_ids(ids):
    """Makes every third id one that no expert has."""
    strays, targets = ids.new_tensor(STRAY_IDS[ids.dtype]), ids.view(-1)[1::3]
    targets.copy_(strays[torch.arange(len(targets), device=ids.device) % len(strays)])


def sorted_pairs(ids, experts):
    """The live pairs in the order of their rows, and each expert's end row."""
    keys = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten()
    ends = keys.bincount(minlength=experts)[:experts].cumsum(0, dtype=torch.int32)
    return keys.argsort(stable=True)[: ends[-1]], ends


def in_fp64(x, w_gate_up, w_down, topk_ids, topk_weights):
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w_down[0])):
        first, second = (dequantized(data[expert], scales[expert], 128) for data, scales in (w_gate_up, w_down))
        gate, up = (x.double() @ first.T).chunk(2, dim=1)
        y += (topk_weights.double() * (topk_ids == expert)).sum(1, keepdim=True) * (F.silu(gate) * up @ second.T)
    return y


def step_by_step(x, w_gate_up, w_down, topk_ids, topk_weights):
    """The same two GEMMs, with the rest in plain PyTorch."""
    (experts, hidden, inner), top_k = w_down[0].shape, topk_ids.shape[1]
    pairs, ends = sorted_pairs(topk_ids, experts)
    scales = x.new_empty(len(pairs), inner // 128, dtype=torch.float32)
    activations, outputs = (x.new_empty(len(pairs), inner, dtype=FP8), scales), x.new_empty(len(pairs), hidden)
    m_grouped_fp8_gemm_nt_ragged_swiglu(cast_to_fp8(x[pairs // top_k], 1, 128, False), w_gate_up, activations, ends)
    deep_gemm.m_grouped_fp8_gemm_nt_ragged(activations, w_down, outputs, ends)
    terms = x.new_zeros(topk_ids.numel(), hidden, dtype=torch.float32)
    terms[pairs] = topk_weights.flatten()[pairs, None].float() * outputs
    return sum(terms.view(-1, top_k, hidden).unbind(1)).bfloat16()


@pytest.mark.parametrize("tokens", [1, 150])
def test_every_token_is_close_to_an_fp64_layer(device, tokens):
    call = layer(device, tokens, hidden=384, inner=256)
    y, expected = fp8_moe(**call), in_fp64(**call)
    assert (y.dtype, y.shape) == (torch.bfloat16, expected.shape)
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.09


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "ids", "weights"),
    [
        (1, 8, 128, 256, torch.int64, torch.float32),
        (33, 1, 1, 128, torch.int32, torch.bfloat16),
        (7, 19, 40, 1152, torch.int64, torch.bfloat16),
        (401, 6, 9, 384, torch.int32, torch.float32),
    ],
)
def test_the_layer_has_the_bits_of_its_steps(device, tokens, top_k, experts, hidden, ids, weights):
    call = layer(device, tokens, top_k, experts, hidden, ids=ids, weights=weights)
    add_stray_ids(call["topk_ids"])
    call["topk_weights"].view(-1)[1::3] = torch.nan
    assert_same_bits(fp8_moe(**call), step_by_step(**call))


def test_a_rank_computes_its_own_experts(device):
    call = layer(device, experts=8)
    local = {name: [tensor[3:7] for tensor in call[name]] for name in ("w_gate_up", "w_down")}
    others_skipped = call["topk_ids"].masked_fill((call["topk_ids"] < 3) | (call["topk_ids"] >= 7), -1)
    assert_same_bits(fp8_moe(**call | local, first_expert=3), fp8_moe(**call | {"topk_ids": others_skipped}))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 3), (4, 0), (4, 3)])
def test_no_live_pair_gives_zeros(device, tokens, top_k):
    call = layer(device, tokens, top_k)
    assert_same_bits(fp8_moe(**call, first_expert=5), torch.zeros_like(call["x"]))


def test_a_token_depends_on_no_other(device):
    call = layer(device, 300)
    call["x"][100, 7], call["x"][101, 200] = torch.nan, torch.inf
    y = fp8_moe(**call)
    assert y[100:102].isnan().all()
    few = {name: call[name][102:105] for name in ("x", "topk_ids", "topk_weights")}
    assert_same_bits(fp8_moe(**call | few), y[102:105])


@pytest.mark.parametrize("layout", ["row_slice", "row_odd_pitch", "row_odd_base", "column_major"])
def test_strides_do_not_matter(device, layout):
    call = layer(device)
    moved = {name: laid_out(call[name], layout) for name in ("x", "topk_ids", "topk_weights")}
    moved |= {name: [laid_out(tensor, layout) for tensor in call[name]] for name in ("w_gate_up", "w_down")}
    assert_same_bits(fp8_moe(**moved), fp8_moe(**call))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.half(), "`x` has dtype torch.float16"),
        ("x", lambda x: x[None], "`x` .* must have 2 dimensions"),
        ("x", lambda x: x[:, :200], "`x` has 200 columns"),
        ("x", lambda x: x[:, :128], r"`w_gate_up` has shape .* needs \(5, 256, 128\)"),
        ("x", lambda x: x[:5], r"`topk_ids` has shape \(37, 3\), .* needs \(5, 3\)"),
        ("w_gate_up", lambda w: (w[0][:, :128], w[1][:, :1]), "`w_gate_up` has 128 rows an expert"),
        ("w_gate_up", lambda w: (w[0], w[1][:, :1]), "the scales of `w_gate_up` have shape"),
        ("w_gate_up", lambda w: (w[0][:0], w[1][:0]), "`w_gate_up` has 0 groups"),
        ("w_down", lambda w: (w[0].mT, w[1].mT), r"`w_down` has shape .* needs \(5, 256, 128\)"),
        ("w_down", lambda w: (w[0], w[1].mT), "the scales of `w_down` have shape"),
        ("topk_ids", lambda ids: ids.short(), "`topk_ids` has dtype torch.int16"),
        ("topk_ids", lambda ids: ids.to("meta"), "`topk_ids` is on meta"),
        ("topk_weights", lambda weights: weights.double(), "`topk_weights` has dtype torch.float64"),
        ("topk_weights", lambda weights: weights[:, :2], "`topk_weights` has shape"),
        ("first_expert", lambda _: -1, "`first_expert` is -1"),
        ("first_expert", lambda _: 2**40, "`first_expert` is 1099511627776"),
    ],
)
def test_bad_input_is_named(name, spoil, message):
    call = layer("cpu")
    with pytest.raises(deep_gemm.InputError, match=f"fp8_moe: {message}"):
        fp8_moe(**call | {name: spoil(call.get(name))})


def test_too_many_ids_are_refused():
    with pytest.raises(deep_gemm.InputError, match="at most 1024 ids a token"):
        fp8_moe(**layer("cpu", top_k=1025))


@pytest.mark.parametrize("name", ["x", "w_gate_up", "w_down", "topk_ids", "topk_weights", "first_expert"])
def test_a_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"`{name}` is NoneType"):
        fp8_moe(**layer("cpu") | {name: None})


def test_four_launches_hand_their_buffers_on():
    call = layer("cpu", 301)
    with fake_hopper() as driver:
        y = fp8_moe(**call, first_expert=2)
    dispatch, first, second, combine = launches = driver.launches
    assert all(launch.pdl and launch.stream == STREAM for launch in launches)
    assert (dispatch.grid, combine.grid) == ((101, 1, 1), (301, 1, 1))
    sizes = {"choices.first_expert": 2, "choices.experts": 5, "choices.tokens": 301, "choices.top_k": 3}
    sizes |= {"x_stride": 256, "hidden": 256, "scale_stride": 912, "tokens_per_cta": 3}
    assert sizes.items() <= dispatch.values.items()
    assert (dispatch["x"], dispatch["choices.ids"]) == (call["x"].data_ptr(), call["topk_ids"].data_ptr())
    assert (dispatch["data"], dispatch["scales"]) == (first["loader.a"].address, first["scales.a.data"])
    assert dispatch["ends"] == first["scheduler.layout.values"] == second["scheduler.layout.values"]
    assert combine.values == {
        "outputs": second["epilogue.output.d.data"],
        "rows": dispatch["rows"],
        "weights": call["topk_weights"].data_ptr(),
        "y": y.data_ptr(),
        "vectors": 32,
        "top_k": 3,
    }


@pytest.mark.heavy
@pytest.mark.parametrize("spec", kernels.all_specs(), ids=lambda spec: spec.name)
def test_kernels_compile_without_spills(spec):
    assert " 0 bytes stack frame, 0 bytes spill stores" in jit.compile_spec(spec).log


@pytest.mark.heavy
def test_the_example_agrees_with_bf16(device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "moe.py"), run_name="__main__")
    whole, split = (float(word[:-1]) for word in capsys.readouterr().out.split() if word.endswith("%"))
    assert whole < 8
    assert split < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", STRAY_IDS, ids=str)
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "sms"),
    [(1, 8, 128, 2048, 0), (4096, 8, 128, 256, 0), (1500, 7, 1024, 128, 3), (900, 3, 1, 384, 1), (5, 1024, 33, 128, 2)],
)
def test_the_dispatch_is_a_stable_sort_and_a_cast(dtype, tokens, top_k, experts, hidden, sms):
    """With few SMs, each CTA takes several batches of tokens."""
    torch.manual_seed(tokens)
    x = torch.randn(tokens, hidden, device="cuda").mul(torch.randn(tokens, 1, device="cuda").mul(5).exp()).bfloat16()
    ids = torch.randint(experts, (tokens, top_k), dtype=dtype, device="cuda")
    add_stray_ids(ids)
    with sm_budget(sms):
        operand, rows, ends = moe._dispatch(x, ids, 0, experts)

    pairs, expected_ends = sorted_pairs(ids, experts)
    expected_rows = torch.full_like(rows, -1)
    expected_rows.view(-1)[pairs] = torch.arange(len(pairs), dtype=torch.int32, device="cuda")
    assert_same_bits(ends, expected_ends)
    assert_same_bits(rows, expected_rows)
    for got, expected in zip(operand, cast_to_fp8(x[pairs // top_k], 1, 128, False), strict=True):
        assert_same_bits(got[: len(pairs)], expected)


@pytest.mark.gpu
def test_a_graph_of_chained_layers_follows_new_ids():
    call = layer("cuda", 200, experts=16)
    y = torch.empty_like(call["x"])

    def twice(function):
        return function(**call | {"x": function(**call)})

    twice(fp8_moe)
    assert len(gpu.launches(lambda: fp8_moe(**call))) == 4
    graph = gpu.captured(lambda: y.copy_(twice(fp8_moe)))
    for experts in 16, 2, 40:
        call["topk_ids"].random_(experts)
        bits(y).fill_(-1)
        graph.replay()
        assert_same_bits(y, twice(step_by_step))


@pytest.mark.gpu
def test_scratch_does_not_grow_with_the_experts():
    call = layer("cuda", 64, 4, experts=1024, hidden=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fp8_moe(**call)
    assert torch.cuda.max_memory_allocated() - before < 64 * 4 * (3 * 128 + 128) + 8192
