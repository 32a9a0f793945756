"""The expert layer's results."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import deep_gemm
from deep_gemm import fp8_moe
from deep_gemm.activation import SoftCappedGLU, SwiGLU
from deep_gemm.reference.quantize import cast_to_fp8
from tests.support import gpu, moe
from tests.support.checks import assert_guards_intact, assert_same_bits
from tests.support.moe import STRAY_IDS, add_stray_ids, layer
from tests.support.settings import INVARIANCE_SWITCHES, pdl, sm_budget
from tests.support.tensors import FP8, bits, blank, laid_out

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
deterministic = INVARIANCE_SWITCHES["deep_gemm"]
# With 3 of 5 experts: two launches at both heights, then four with few rows an expert and with many.
every_path = pytest.mark.parametrize("tokens", [3, 13, 37, 200])


def step_by_step(x, w_gate_up, w_down, topk_ids, topk_weights):
    """The two ragged GEMMs, with the rest in plain PyTorch."""
    (experts, hidden, inner), top_k = w_down[0].shape, topk_ids.shape[1]
    keys = torch.where((topk_ids >= 0) & (topk_ids < experts), topk_ids, experts).flatten()
    ends = keys.bincount(minlength=experts)[:experts].cumsum(0, dtype=torch.int32)
    pairs = keys.argsort(stable=True)[: ends[-1]]
    scales = x.new_empty(len(pairs), inner // 128, dtype=FP32)
    activations, outputs = (x.new_empty(len(pairs), inner, dtype=FP8), scales), x.new_empty(len(pairs), hidden)
    rows = cast_to_fp8(x[pairs // top_k], 1, 128, False)
    deep_gemm.m_grouped_fp8_gemm_nt_ragged_swiglu(rows, w_gate_up, activations, ends)
    deep_gemm.m_grouped_fp8_gemm_nt_ragged(activations, w_down, outputs, ends)
    terms = x.new_zeros(topk_ids.numel(), hidden, dtype=FP32)
    terms[pairs] = topk_weights.flatten()[pairs, None].float() * outputs
    return sum(terms.view(-1, top_k, hidden).unbind(1)).bfloat16()


def gaussian(call):
    """The call with tokens that the cast must round, and whose sizes vary."""
    x, generator = call["x"], torch.Generator().manual_seed(0)
    values = torch.randn(x.shape, generator=generator) * torch.rand(len(x), 1, generator=generator).add(0.5)
    return call | {"x": values.to(x)}


def only(call, tokens):
    return call | {name: call[name][tokens] for name in ("x", "topk_ids", "topk_weights")}


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "ids", "factors", "sms"),
    [
        (1, 8, 128, 256, torch.int64, FP32, 0),
        (33, 1, 1, 128, torch.int32, BF16, 0),
        (7, 19, 40, 1152, torch.int64, FP16, 0),
        (401, 6, 9, 384, torch.int32, FP32, 0),
        # With few SMs, each CTA of the dispatch takes several batches of tokens.
        (900, 3, 1, 384, torch.int64, FP32, 1),
        (5, 1024, 33, 128, torch.int32, FP32, 2),
        (300, 7, 1024, 128, torch.int64, BF16, 2),
    ],
)
def test_four_launches_have_the_bits_of_their_steps(device, tokens, top_k, experts, hidden, ids, factors, sms):
    call = gaussian(layer(device, tokens, top_k, experts, hidden, ids=ids, factors=factors))
    add_stray_ids(call)
    with deterministic(), sm_budget(sms):
        assert_same_bits(fp8_moe(**call), step_by_step(**call))


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_kernels_agree_with_the_reference(tokens, dtype):
    """Both are about 0.04 from the FP32 layer. Here they differ in which way some activations round."""
    call = gaussian(layer("cpu", tokens, hidden=416, inner=288, dtype=dtype, biases=dtype, activation=SwiGLU(2)))
    expected = fp8_moe(**call).float()
    y = fp8_moe(**tree_map_only(torch.Tensor, torch.Tensor.cuda, call)).cpu()
    assert (y - expected).norm() < (0.03 if tokens <= 16 else 0.02) * expected.norm()


@every_path
@pytest.mark.parametrize(("hidden", "inner"), [(32, 96), (96, 32), (1312, 160), (224, 1120)])
def test_sizes_are_multiples_of_32(device, tokens, hidden, inner):
    moe.run(layer(device, tokens, hidden=hidden, inner=inner, biases=FP16))


@every_path
@pytest.mark.parametrize("top_k", [1, 3])
def test_weights_on_the_input_leave_the_biases_alone(device, tokens, top_k):
    call = layer(device, tokens, top_k, biases=BF16, weights_on_input=True, factors=BF16)
    call["topk_weights"][::2] *= -1
    moe.run(call)


@every_path
@pytest.mark.parametrize("routing", ["one_hot_expert", "same_id_in_every_slot", "two_of_many", "skewed"])
def test_uneven_routing(device, tokens, routing):
    call = layer(device, tokens, 4, 24, biases=BF16)
    ids = call["topk_ids"]
    call["topk_ids"] = {
        "one_hot_expert": torch.full_like(ids, 17),
        "same_id_in_every_slot": ids[:, :1].repeat(1, 4),
        "two_of_many": ids % 2 * 23,
        "skewed": ids**4 // 23**3,
    }[routing]
    moe.run(call)


@every_path
@pytest.mark.parametrize("ids", STRAY_IDS, ids=str)
@pytest.mark.parametrize("local", ["all", "range", "map"])
def test_other_ids_are_skipped_with_their_weights(device, tokens, ids, local):
    table = torch.tensor([4, -1, 0, 5, 2, 2**31 - 1, 2, -(2**31), 1, 65536], dtype=torch.int32, device=device)
    keywords = {"all": {}, "range": {"first_expert": 3, "total_experts": 10}, "map": {"expert_map": table}}[local]
    call = layer(device, tokens, 4, 5, total=12, ids=ids, biases=BF16, **keywords)
    add_stray_ids(call)
    moe.run(call)


@pytest.mark.parametrize("hint", [1, 5, 4096])
def test_a_wrong_total_changes_no_result(device, hint):
    moe.run(layer(device, 200, total_experts=hint))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 3), (4, 0), (4, 3), (50, 3)])
def test_no_live_pair_gives_zeros(device, tokens, top_k):
    call = layer(device, tokens, top_k, biases=BF16, first_expert=5)
    assert_same_bits(fp8_moe(**call, out=blank((tokens, 256), BF16, device)), torch.zeros_like(call["x"]))


@every_path
@pytest.mark.parametrize("activation", [SwiGLU(2), SoftCappedGLU(1, 3)], ids=repr)
def test_a_token_that_is_not_finite_spoils_no_other(device, tokens, activation):
    call = layer(device, tokens, activation=activation)
    clean = fp8_moe(**call)
    call["x"][0, 7], call["x"][1, 200] = torch.nan, torch.inf
    y = fp8_moe(**call)
    assert y[:2].isnan().all()
    assert_same_bits(y[2:], clean[2:])


@every_path
def test_an_expert_of_nans_spoils_only_its_tokens(device, tokens):
    call = layer(device, tokens, biases=BF16)
    call["topk_ids"][:2] = call["topk_ids"].new_tensor([[2, 0, 1], [0, 1, 3]])
    clean, chose = fp8_moe(**call), (call["topk_ids"] == 2).any(1)
    for tensor in (*call["w_gate_up"], *call["w_down"], call["bias_gate_up"], call["bias_down"]):
        bits(tensor)[2] = -1
    y = fp8_moe(**call)
    assert y[chose].isnan().all()
    assert_same_bits(y[~chose], clean[~chose])


@pytest.mark.parametrize("switch", INVARIANCE_SWITCHES)
def test_in_the_deterministic_mode_a_token_depends_on_no_other(device, switch):
    call = gaussian(layer(device, 500, hidden=416, inner=160, biases=BF16, activation=SwiGLU(2, 1.702, 1)))
    with INVARIANCE_SWITCHES[switch]():
        y = fp8_moe(**call)
        for tokens in (1, 3, 13, 30, 50, 100, 220):
            assert_same_bits(fp8_moe(**only(call, slice(-tokens, None))), y[-tokens:], f"at {tokens} tokens")


@pytest.mark.parametrize("tokens", [1, 13, 200])
@pytest.mark.parametrize("layout", ["row_slice", "row_odd_pitch", "row_odd_base", "column_major"])
def test_strides_do_not_matter(device, tokens, layout):
    table = torch.tensor([4, 9, 3, 9, 2, 9, 1, 9, 0], dtype=torch.int32, device=device)[::2]
    call = layer(device, tokens, biases=BF16)
    moved = tree_map_only(torch.Tensor, lambda tensor: laid_out(tensor, layout), call)
    out = blank(call["x"].shape, BF16, device, layout)
    assert fp8_moe(**moved, expert_map=table, out=out) is out
    assert_same_bits(out, fp8_moe(**call, expert_map=table.contiguous()))
    assert_guards_intact(out)


@every_path
@pytest.mark.parametrize("shift", [0, 1], ids=["same", "overlapping"])
def test_out_may_be_x(device, tokens, shift):
    call = layer(device, tokens, total=8)
    expected, memory = fp8_moe(**call), torch.cat([call["x"], call["x"][:1]])
    assert_same_bits(fp8_moe(**call | {"x": memory[:tokens]}, out=memory[shift : tokens + shift]), expected)


@pytest.mark.parametrize("name", ["x", "topk_weights", "bias_gate_up", "bias_down"])
def test_a_gradient_is_refused_in_the_backward_pass(device, name):
    call = layer(device, 3, biases=BF16)
    expected = fp8_moe(**call)
    call[name].requires_grad_()
    y = fp8_moe(**call)
    assert_same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match="fp8_moe has no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("in_place", [False, True])
def test_every_option_under_torch_compile(device, in_place):
    def forward(call, limit):
        x = call["x"].clone()
        y = fp8_moe(**{**call, "x": x}, activation=SwiGLU(limit, 1.702, 1), out=x if in_place else None)
        return x if in_place else y

    torch._dynamo.reset()
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    table = torch.tensor([4, -1, 0, 3, 2, 1], dtype=torch.int32, device=device)
    for tokens, limit in (3, 2.0), (37, 1.0):
        options = {"expert_map": table, "total_experts": 6, "weights_on_input": in_place}
        call = layer(device, tokens, inner=96, total=6, biases=BF16, **options)
        assert_same_bits(compiled(call, limit), forward(call, limit))


@pytest.mark.heavy
def test_the_example_agrees_with_bf16(device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "moe.py"), run_name="__main__")
    whole, split = (float(word[:-1]) for word in capsys.readouterr().out.split() if word.endswith("%"))
    assert whole < 8
    assert split < 0.5


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize("sms", [1, 4, 9, 40])
def test_an_sm_budget_holds_the_gemms(tokens, sms):
    call = layer("cuda", tokens, inner=416)
    with sm_budget(sms):
        moe.run(call)
        assert max(gpu.launches(lambda: fp8_moe(**call))[:3]) <= sms


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize("overlap", [True, False], ids=["pdl", "no_pdl"])
def test_layers_back_to_back_have_the_bits_of_layers_one_at_a_time(tokens, overlap):
    """Each is given the scratch memory of the last, and overwrites its input."""
    call = layer("cuda", tokens, experts=16, hidden=512, inner=256, activation=SwiGLU(2), biases=BF16)
    routings = [(call["topk_ids"] * step + 1) % 18 for step in range(1, 7)]

    def chain(between):
        x = call["x"].clone()
        gpu.stall()
        for ids in routings:
            fp8_moe(**call | {"x": x, "topk_ids": ids}, out=x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any()
    with pdl(overlap):
        for _ in range(5):
            assert_same_bits(chain(lambda: None), expected)


@pytest.mark.gpu
@every_path
def test_a_graph_follows_new_routing(tokens):
    table = torch.arange(16, dtype=torch.int32, device="cuda")
    call = layer("cuda", tokens, experts=16, expert_map=table)
    y = fp8_moe(**call)
    graph = gpu.captured(lambda: fp8_moe(**call, out=y))
    for experts in 16, 2, 40:
        call |= {name: call[name].copy_(new) for name, new in moe.inputs("cuda", tokens, 3, experts, 256).items()}
        table.copy_(table.roll(5))
        bits(y).fill_(-1)
        graph.replay()
        moe.check(y, call)


@pytest.mark.gpu
def test_scratch_does_not_grow_with_the_experts():
    call = layer("cuda", 64, 4, experts=1024, hidden=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fp8_moe(**call)
    assert torch.cuda.max_memory_allocated() - before < 64 * 4 * (3 * 128 + 128) + 8192
