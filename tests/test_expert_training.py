"""`fp8_experts` and `fp8_grouped_linear`, beside FP32 layers with PyTorch's own gradients."""

import functools
import itertools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import deep_gemm
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.nn import fp8_experts, fp8_grouped_linear
from deep_gemm.nn.training import weights
from deep_gemm.testing import assert_bitwise_equal
from tests.stub_driver import fake_hopper
from tests.support import gpu
from tests.support.training import LEAVES, assert_near, error, plain_experts, problem, step

OPTIONS = {
    "plain": {},
    "few_tokens": {"tokens": 24},
    "many_tokens": {"tokens": 700, "hidden": 384, "inner": 256},
    "odd_sizes": {"hidden": 160, "inner": 96, "biases": True},
    "limit": {"activation": SwiGLU(7, 1.702, 1), "biases": True, "interleaved": True, "inner": 160},
    "limit_after": {"activation": SwiGLU(10, limit_after=True)},
    "soft_caps": {"activation": SoftCappedGLU(4, 25)},
    "gelu": {"activation": GeGLU()},
    "no_gate": {"activation": ReLU2(), "biases": True, "inner": 160},
    "share": {"first_expert": 2, "total_experts": 8, "top_k": 4, "biases": True},
    "on_input": {"weights_on_input": True, "biases": True},
    "on_input_top_1": {"weights_on_input": True, "top_k": 1, "tokens": 300},
    "fp16": {"dtype": torch.float16, "biases": True},
    "fp32": {"dtype": torch.float32, "biases": True},
}


def grouped_first_product(x, gate_up, **_):
    """The last rows belong to no group."""
    return fp8_grouped_linear(x, gate_up, torch.tensor([2, 2, 5, len(x) - 2], dtype=torch.int32, device=x.device))


LAYERS = {"fp8_experts": fp8_experts, "fp8_grouped_linear": grouped_first_product}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        assert_bitwise_equal(got[name].contiguous(), expected[name].contiguous(), name)


@pytest.mark.parametrize("options", OPTIONS)
def test_results_and_gradients_are_near_and_repeat(device, options):
    call = problem(device, **OPTIONS[options])
    got = step(call)
    assert_near(got, step(call, plain_experts))
    assert all(got[name].dtype == call[name if name != "y" else "x"].dtype for name in got)
    assert not got["gate_up"][1].any() and not got["down"][1].any()
    assert_same(step(call), got)


def test_an_expert_map_and_any_ids(device):
    call = problem(device, total_experts=6, biases=True)
    call["expert_map"] = torch.tensor([3, 1, -1, 0, 2, 99], dtype=torch.int32, device=device)
    call["topk_ids"][5:9, 0] = torch.tensor([2**40, -(2**63), 6, 2**32])
    call["topk_ids"][9] = 3
    assert_near(step(call), step(call, plain_experts))


@pytest.mark.parametrize("on_input", [False, True])
def test_nothing_of_a_skipped_pair_is_read(device, on_input):
    call = problem(device, weights_on_input=on_input, biases=True)
    expected = step(call)
    call["topk_weights"].data[0, 0] = torch.nan
    assert_same(step(call), expected)
    assert expected["topk_weights"][0, 0] == 0


@pytest.mark.parametrize("options", [{"tokens": 0}, {"first_expert": 100}], ids=["no_tokens", "all_skipped"])
def test_no_work_gives_zeros(device, options):
    call = problem(device, options.get("tokens", 9), biases=True) | {"first_expert": options.get("first_expert", 0)}
    got = step(call)
    assert len(got) == 7 and not any(x.any() for x in got.values())


@pytest.mark.parametrize("name", LEAVES)
def test_each_gradient_alone_has_the_same_bits(device, name):
    call = problem(device, 40, biases=True)
    expected = step(call)
    got = step(call | {other: call[other].detach() for other in LEAVES if other != name})
    assert_same(got, {"y": expected["y"], name: expected[name]})


def test_any_strides_give_the_same_bits(device):
    call = problem(device, 40, biases=True)
    expected = step(call)
    assert_same(step(call | {name: call[name].mT.contiguous().mT for name in (*LEAVES, "topk_ids")}), expected)
    (gradient,) = torch.autograd.grad(fp8_experts(**call).sum(), call["x"])  # Its `grad` has strides of 0.
    assert_bitwise_equal(gradient, torch.autograd.grad(fp8_experts(**call), call["x"], torch.ones_like(gradient))[0])


def test_autocast_sets_the_dtype_of_the_result_alone(device):
    call = problem(device, 40, dtype=torch.float32, biases=True)
    expected = step(call)
    got = step(call, torch.autocast(device, torch.bfloat16)(fp8_experts))
    assert_same(got, expected | {"y": expected["y"].bfloat16()})


def frozen(w, kind, parts):
    """A frozen weight that is near `w`, and its values."""
    if kind == "mxfp4":
        codes = torch.randint(256, (*w.shape[:2], w.shape[2] // 2), dtype=torch.uint8, device=w.device)
        prepared = deep_gemm.prepare_mxfp4(codes, codes[..., ::16] % 3 + 120)
        return prepared, prepared.dequantize()
    if kind == "blocks":
        return weights.cast(w, None, "", parts, False, False, "test"), w
    scales = w.abs().amax(dim=2, keepdim=True).float() / 448
    return ((w / scales).to(torch.float8_e4m3fn), scales), w


@pytest.mark.parametrize("kind", ["blocks", "rows", "mxfp4"])
@pytest.mark.parametrize("inner", [128, 160])
def test_gradients_pass_through_frozen_weights(device, kind, inner):
    torch.manual_seed(0)
    call = problem(device, inner=inner, biases=True)
    (gate_up, first), (down, second) = frozen(call["gate_up"].detach(), kind, 2), frozen(call["down"].detach(), kind, 1)
    got = step(call | {"gate_up": gate_up, "down": down})
    assert_near(got, step(call | {"gate_up": first, "down": second}, plain_experts))
    biases = {name: call[name].detach() for name in ("bias_gate_up", "bias_down")}
    served = deep_gemm.fp8_moe(
        call["x"].detach(), gate_up, down, call["topk_ids"], call["topk_weights"].detach(), **biases
    )
    assert error(got["y"], served) < 0.04


def test_tiny_gradients_keep_their_accuracy_and_a_nan_reaches_its_expert_alone(device):
    call = problem(device)
    leaves, y = [call["x"], call["gate_up"], call["down"]], fp8_experts(**call)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    for got, wanted in zip(torch.autograd.grad(y, leaves, grad * 2**-70, retain_graph=True), expected, strict=True):
        assert_bitwise_equal(got * 2.0**70, wanted)
    grad[0, 0] = torch.nan
    for got in torch.autograd.grad(y, leaves, grad):
        assert got[0].isnan().any() and got[1:].isfinite().all()


def test_only_the_tokens_the_routing_and_the_pre_activations_are_kept(device):
    call, saved = problem(device, 512), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fp8_experts(**call)
    given = {x.data_ptr() for x in call.values()}
    pre_activations = 512 * 2 * 256 * 2
    assert pre_activations < sum(x.nbytes for x in saved if x.data_ptr() not in given) < 1.03 * pre_activations


def test_the_tokens_are_not_kept_for_a_frozen_first_weight(device):
    call = problem(device, 40)
    call["gate_up"] = call["gate_up"].detach()

    def in_place(x, **others):
        hidden = x.clone()
        return hidden.add_(fp8_experts(hidden, **others))

    assert_same(step(call, in_place), step(call, lambda x, **others: x + fp8_experts(x, **others)))


@pytest.mark.parametrize("name", LAYERS)
def test_no_kernel_takes_a_saved_tensor_for_contiguous_if_it_comes_back_strided(name):
    call, strided = problem("cpu", 40), []
    given = {x.data_ptr() for x in call.values()}

    def unpack(x):
        if x.data_ptr() in given:
            return x
        strided.append(torch.stack([x, x], dim=-1)[..., 0])
        return strided[-1]

    call["topk_weights"] = call["topk_weights"].detach()  # Its gradient would index by rows that no kernel wrote.
    with fake_hopper() as driver, torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        y = LAYERS[name](**call)
        driver.clear()
        torch.autograd.grad(y, [call["x"], call["gate_up"]], torch.ones_like(y))
    read = {value for launch in driver.launches for value in launch.values.values()}
    assert strided and call["x"].data_ptr() in read and not read & {x.data_ptr() for x in strided}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    call = problem(device, 40)
    names = "x", "gate_up", "down", "topk_ids", "topk_weights"
    grad, leaves = torch.randn_like(call["x"]), [call[name] for name in names if name in LEAVES]
    expected = torch.autograd.grad(fp8_experts(**call), leaves, grad)
    checkpoint(fp8_experts, *(call[name] for name in names), use_reentrant=reentrant).backward(grad)
    for leaf, wanted in zip(leaves, expected, strict=True):
        assert_bitwise_equal(leaf.grad, wanted)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("saved", ["experts_product", "experts_"])
def test_selective_checkpointing_may_save_any_of_our_operators(device, name, saved):
    def policy(context, operator, *args, **keywords):
        return CheckpointPolicy.MUST_SAVE if saved in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    def block(x, gate_up):
        return LAYERS[name](**call | {"x": x, "gate_up": gate_up}).square()  # Its backward pass reads the result.

    def checkpointed(x, gate_up):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(block, x, gate_up, use_reentrant=False, context_fn=contexts)

    call = problem(device, 40, inner=160)
    leaves = {name: call[name] for name in ("x", "gate_up")}
    assert_same(step(leaves, checkpointed), step(leaves, block))


@pytest.mark.parametrize("name", LAYERS)
def test_a_second_derivative_raises(name):
    call = problem("cpu", 8)
    x, layer = call["x"], LAYERS[name]
    with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
        torch.autograd.functional.vhp(lambda x: (x + layer(**call | {"x": x})).square().sum(), x, torch.ones_like(x))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("where", "backend", "options"),
    [
        ("cpu", "aot_eager", "plain"),
        ("cpu", "inductor", "limit"),
        pytest.param("cuda", "aot_eager", "limit", marks=pytest.mark.gpu),
    ],
)
def test_one_compiled_graph_serves_any_token_count(where, backend, options):
    torch.compiler.reset()
    compiled = torch.compile(fp8_experts, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 37, 300:
            call = problem(where, tokens, **OPTIONS[options])
            for name in "x", "topk_ids", "topk_weights":
                torch._dynamo.mark_dynamic(call[name], 0)
            assert_near(step(call, compiled), step(call), 0.005)


@pytest.mark.gpu
def test_a_step_needs_no_synchronisation():
    stream, results = torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        call = problem("cuda", biases=True)
        grad, leaves = torch.randn_like(call["x"]), [call[name] for name in LEAVES]
        expected = torch.autograd.grad(fp8_experts(**call), leaves, grad)
    graph = gpu.captured(lambda: results.extend(torch.autograd.grad(fp8_experts(**call), leaves, grad)))
    graph.replay()
    for got, wanted in zip(results, expected, strict=True):
        assert_bitwise_equal(got, wanted)


def plain_grouped_linear(x, weight, offsets):
    spans = itertools.pairwise([0, *offsets.clamp(0, len(x)).cummax(0).values.tolist()])
    y = torch.cat([x[start:end].float() @ own.float().T for own, (start, end) in zip(weight, spans, strict=True)])
    return torch.nn.functional.pad(y, (0, 0, 0, len(x) - len(y)))


@pytest.mark.parametrize("offsets", [[130, 130, 131, 400], [100, 200, 300, 333], [-9, 200, 100, 10**9]])
@pytest.mark.parametrize(("n", "k", "dtype"), [(256, 128, torch.bfloat16), (136, 200, torch.float32)])
def test_grouped_linear(device, offsets, n, k, dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((400, k), (4, n, k)))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    got, expected = (
        step({"x": x, "down": weight}, lambda x, down, f=f: f(x, down, offsets))
        for f in (fp8_grouped_linear, plain_grouped_linear)
    )
    assert_near(got, expected, 0.05)
    assert got["y"].dtype == dtype and not got["y"][offsets[-1] :].any() and not got["x"][offsets[-1] :].any()


def test_meta_tensors_give_shapes():
    call = {
        name: x.detach().to("meta").requires_grad_(name in LEAVES) for name, x in problem("cpu", biases=True).items()
    }
    assert all(x.shape == call[name if name != "y" else "x"].shape for name, x in step(call).items())


@pytest.mark.parametrize("options", ["plain", "few_tokens", "limit", "no_gate", "fp32"])
def test_a_step_launches_through_the_stub_driver(options):
    call = problem("cpu", **OPTIONS[options])
    call = {name: x for name, x in call.items() if name != "bias_down"} | {
        "topk_weights": call["topk_weights"].detach()
    }
    with fake_hopper() as driver:
        got = step(call)
    assert not driver.refusals
    gradients = [launch for launch in driver.launches if "k_grouped" in launch.name]
    assert {got["gate_up"].data_ptr(), got["down"].data_ptr()} <= {x["epilogue.output.d.data"] for x in gradients}
    if options == "plain":
        assert len(driver.launches) == 19
        sort, divide, gather = driver.launches[:3]
        assert sort["choices.ids"] == call["topk_ids"].data_ptr() and sort["ends"] == divide["layout.values"]
        assert (gather["x"], gather["sources"]) == (call["x"].data_ptr(), sort["sources"])
        assert gather["tiling.blocks"] == divide["blocks"] and gather.grid == (2 * divide["count"], 1, 1)


def test_frozen_weights_and_groups_launch_through_the_stub_driver():
    call = problem("cpu", inner=160)
    call["topk_weights"] = call["topk_weights"].detach()
    kinds = {kind: frozen(call["gate_up"].detach(), kind, 2)[0] for kind in ("blocks", "rows", "mxfp4")}
    with fake_hopper() as driver:
        for kind, weight in kinds.items():
            step(call | {"gate_up": weight})
            cast = [launch for launch in driver.launches if "_weights" in launch.name][-1]
            assert cast.name == f"experts_cast_{'mxfp4' if kind == 'mxfp4' else 'fp8'}_weights"
            assert (cast["block_scales.data"] == 0, cast["row_scales.data"] == 0) == (
                kind != "blocks",
                kind == "blocks",
            )
        fp8_grouped_linear(call["x"], call["gate_up"], torch.zeros(4, dtype=torch.int32)).sum().backward()
    assert not driver.refusals
    assert sum(launch.name == "experts_zero_tail" for launch in driver.launches) == 2


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("x", lambda x: x[None], r"`x` has shape \(1, 8, 256\), but must have 2"),
        ("x", lambda x: x.double(), "`x` has dtype torch.float64"),
        ("x", lambda x: x[:, :200], "`x` has 200 columns, but needs a positive multiple of 32"),
        ("gate_up", lambda w: w[..., :128], r"`gate_up` has shape \(4, 256, 128\), but the width of `x` needs"),
        ("gate_up", lambda w: w[:, :200], "`gate_up` has 200 rows"),
        ("gate_up", lambda w: w.to(torch.float8_e4m3fn), "`gate_up` has dtype torch.float8_e4m3fn"),
        ("gate_up", lambda w: w.to("meta"), "`gate_up` is on meta"),
        ("down", lambda w: w[:3], r"`down` has shape \(3, 256, 128\)"),
        (
            "down",
            lambda w: (w.detach().to(torch.float8_e4m3fn), torch.ones(4, 1, 1)),
            "the scales of `down` have shape",
        ),
        ("down", lambda w: (w.to(torch.float8_e4m3fn), torch.ones(4, 2, 1)), "a quantised `down` has no gradient"),
        ("bias_down", lambda b: b[:, :8], r"`bias_down` has shape \(4, 8\)"),
        ("topk_ids", lambda ids: ids.float(), "`topk_ids` has dtype"),
        ("topk_weights", lambda w: w[:4], r"`topk_weights` has shape \(4, 2\)"),
        ("expert_map", lambda _: torch.zeros(4), "`expert_map` has dtype"),
        ("first_expert", lambda _: -1, "`first_expert` is -1"),
    ],
)
def test_bad_input_is_refused_before_any_launch(name, change, words):
    call = problem("cpu", 8, biases=True)
    with fake_hopper() as driver, pytest.raises(deep_gemm.InputError, match=f"fp8_experts: {words}"):
        fp8_experts(**call | {name: change(call.get(name))})
    assert not driver.launches


@pytest.mark.parametrize(
    ("n", "offsets", "words"),
    [
        (12, torch.zeros(2).int(), "has 12 rows"),
        (8, torch.zeros(2), "dtype"),
        (8, torch.zeros(3).int(), r"shape \(3,\)"),
    ],
)
def test_grouped_linear_refuses_bad_input(n, offsets, words):
    with pytest.raises(deep_gemm.InputError, match=f"fp8_grouped_linear: .*{words}"):
        fp8_grouped_linear(torch.zeros(4, 16), torch.zeros(2, n, 16), offsets)
