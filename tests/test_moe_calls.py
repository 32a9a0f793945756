"""What the expert layer refuses, and what it launches."""

import math

import pytest
import torch

import deep_gemm
from deep_gemm import InputError, fp8_moe, jit
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.configs import catalog
from deep_gemm.runtime import plan
from tests.stub_driver import STREAM, fake_hopper
from tests.support import moe
from tests.support.moe import layer
from tests.support.tensors import bits, blank, laid_out

BF16, FP16 = torch.bfloat16, torch.float16
every_path = pytest.mark.parametrize("tokens", [1, 13, 37, 200, 700])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def launches_of(call):
    with fake_hopper() as driver:
        fp8_moe(**call)
    return driver.launches


def gemms_of(call):
    return [launch for launch in launches_of(call) if "gemm" in launch.name]


def addresses(launches):
    return {getattr(value, "address", value) for launch in launches for value in launch.values.values()}


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.float(), "`x` has dtype torch.float32"),
        ("x", lambda x: x[None], "`x` .* must have 2 dimensions"),
        ("w_gate_up", lambda w: (w[0][..., :128], w[1][..., :1]), r"`w_gate_up` has shape .* needs \(5, 256, 256\)"),
        ("w_gate_up", lambda w: (w[0][:, :160], w[1]), r"`w_gate_up` has 160 rows, but needs 2 \* inner"),
        ("w_gate_up", lambda w: (w[0][:, :0], w[1][:, :0]), "`w_gate_up` has 0 rows"),
        ("w_gate_up", lambda w: (w[0], w[1][:, :1]), r"the scales of `w_gate_up` .*\(5, 256, 1\).*\(5, 2, 2\)"),
        ("w_gate_up", lambda w: (w[0][:, :128], w[1][:, :1]), "the scales of `w_gate_up` .* each start a block"),
        ("w_gate_up", lambda w: (w[0][:0], w[1][:0]), "`w_gate_up` has 0 groups"),
        ("w_down", lambda w: (w[0].mT, w[1].mT), r"`w_down` has shape .* needs \(5, 256, 128\)"),
        ("w_down", lambda w: (w[0], w[1].mT), "the scales of `w_down` have shape"),
        ("w_down", lambda w: (w[0], w[1].double()), "the scales of `w_down` have dtype"),
        ("activation", lambda _: ReLU2(), r"`w_down` has shape .* with this activation needs \(5, 256, 256\)"),
        ("topk_ids", lambda ids: ids[:5], r"`topk_ids` has shape \(5, 3\), .* needs \(37, 3\)"),
        ("topk_ids", lambda ids: ids.short(), "`topk_ids` has dtype torch.int16"),
        ("topk_ids", lambda ids: ids.to("meta"), "`topk_ids` is on meta"),
        ("topk_weights", lambda weights: weights.double(), "`topk_weights` has dtype torch.float64"),
        ("topk_weights", lambda weights: weights[:, :2], "`topk_weights` has shape"),
        ("bias_gate_up", lambda bias: bias[:, :128], r"`bias_gate_up` has shape .* needs \(5, 256\)"),
        ("bias_down", lambda bias: bias[0], "`bias_down` .* must have 2 dimensions"),
        ("bias_down", lambda bias: bias.double(), "`bias_down` has dtype"),
        ("first_expert", lambda _: -1, "`first_expert` is -1"),
        ("first_expert", lambda _: 2**40, "`first_expert` is 1099511627776"),
        ("total_experts", lambda _: 0, "`total_experts` is 0"),
        ("total_experts", lambda _: 2**40, "`total_experts` is 1099511627776"),
        ("expert_map", lambda _: torch.arange(5), "`expert_map` has dtype torch.int64"),
        ("expert_map", lambda _: ints(), "`expert_map` is empty"),
        ("out", lambda out: out.half(), "`out` has dtype torch.float16"),
        ("out", lambda out: out[1:], "`out` has shape"),
        ("out", lambda out: out[:1].expand(37, -1), "`out` has strides"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(name, spoil, message):
    call = layer("cpu", biases=BF16, out=blank((37, 256), BF16, "cpu"))
    with pytest.raises(InputError, match=f"fp8_moe: {message}"):
        fp8_moe(**call | {name: spoil(call.get(name))})
    assert (bits(call["out"]) == -1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 1025}, "at most 1024 ids a token"),
        ({"experts": 1025, "hidden": 32, "inner": 32}, "`w_gate_up` has 1025 groups"),
        ({"hidden": 48}, "`x` has 48 columns"),
        ({"inner": 48, "activation": ReLU2()}, "`w_gate_up` has 48 rows, but needs inner"),
        ({"expert_map": ints(0, 1), "first_expert": 1}, "both `expert_map` and `first_expert`"),
        ({"expert_map": ints(0, 1), "total_experts": 3}, r"`expert_map` has shape \(2,\), but `total_experts` needs"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fp8_moe(**layer("cpu", **options))


def test_widths_have_a_limit():
    call, wide = layer("cpu", 1), 2**20 + 128
    with pytest.raises(InputError, match=f"`x` has {wide} columns, .* up to 1048576"):
        fp8_moe(**call | {"x": torch.zeros(1, wide, dtype=BF16)})
    data, scales = (part[:, :1] for part in call["w_gate_up"])
    with pytest.raises(InputError, match="inner must be positive and at most 1048576"):
        fp8_moe(**call | {"w_gate_up": (data.expand(-1, 2 * wide, -1), scales.expand(-1, wide // 64, -1))})


@pytest.mark.parametrize(
    "name", [*moe.POSITIONAL, "bias_gate_up", "bias_down", "first_expert", "total_experts", "expert_map", "out"]
)
def test_a_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"`{name}` is str"):
        fp8_moe(**layer("cpu") | {name: "text"})


class Custom(SwiGLU):
    """The kernels would not run a formula of its own."""


@pytest.mark.parametrize("value", [None, "silu", SwiGLU, torch.nn.functional.silu, Custom()])
def test_only_the_four_activations_are_taken(value):
    with pytest.raises(TypeError, match="`activation` is .* but must be a value of deep_gemm.activation"):
        fp8_moe(**layer("cpu"), activation=value)


def test_four_launches_hand_their_buffers_on():
    call = layer("cpu", 301, first_expert=2, out=blank((301, 256), BF16, "cpu"))
    dispatch, first, second, combine = launches = launches_of(call)
    assert all(launch.pdl and launch.stream == STREAM for launch in launches)
    sizes = {"choices.first_expert": 2, "choices.experts": 5, "choices.tokens": 301, "choices.top_k": 3, "hidden": 256}
    assert sizes.items() <= dispatch.values.items()
    assert (dispatch["x.data"], dispatch["choices.ids"]) == (call["x"].data_ptr(), call["topk_ids"].data_ptr())
    assert {dispatch["data"], dispatch["scales.data"]} <= addresses([first])
    assert {first["epilogue.d.data"], first["epilogue.scales.data"]} <= addresses([second])
    assert dispatch["ends"] == first["scheduler.layout.values"] == second["scheduler.layout.values"]
    assert (combine["outputs"], combine["rows"]) == (second["epilogue.output.d.data"], dispatch["rows"])
    assert (combine["weights.data"], combine["y.data"]) == (call["topk_weights"].data_ptr(), call["out"].data_ptr())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_calls_that_share_a_plan_each_get_their_own_output(dtype):
    call, counts = layer("cpu", 301), (301, 300, 301)
    call["x"] = torch.zeros(301, 512, dtype=dtype)[:, :256]
    with fake_hopper() as driver:
        outs = [fp8_moe(**call | {name: call[name][:n] for name in ("x", "topk_ids", "topk_weights")}) for n in counts]
        assert len(plan.cache) == 1
    assert [(out.shape, out.stride(), out.dtype) for out in outs] == [((n, 256), (256, 1), dtype) for n in counts]
    written = [(combine["y.data"], combine["y.row_bytes"]) for combine in driver.launches[3::4]]
    assert written == [(out.data_ptr(), 256 * out.itemsize) for out in outs]
    assert len(set(written)) == 3


def test_few_tokens_take_two_launches_except_in_the_deterministic_mode():
    call = layer("cpu", 1)
    with fake_hopper() as driver:
        fp8_moe(**call)
        first, second = driver.launches
        assert first["epilogue.d.data"] == second["scales.a.data"]
        deep_gemm.use_deterministic_algorithms(True)
        fp8_moe(**call)
        assert len(driver.launches) == 2 + 4


@every_path
@pytest.mark.parametrize("row_scales", [False, True])
@pytest.mark.parametrize("activation", [SwiGLU(), ReLU2()], ids=repr)
@pytest.mark.parametrize(("top_k", "on_input"), [(3, False), (3, True), (1, True)])
def test_every_tensor_is_read_in_place_by_a_known_kernel(tokens, row_scales, activation, top_k, on_input):
    options = {"row_scales": row_scales, "activation": activation, "weights_on_input": on_input}
    call = layer("cpu", tokens, top_k, 5, 160, 96, dtype=FP16, biases=FP16, expert_map=ints(4, 3, 2, 1, 0), **options)
    launches = launches_of(call | {"out": call["x"]})
    tensors = [*call["w_gate_up"], *call["w_down"], *filter(torch.is_tensor, call.values())]
    assert {tensor.data_ptr() for tensor in tensors} <= addresses(launches)
    assert call["x"].data_ptr() in addresses(launches[:1]) & addresses(launches[-1:])
    assert {launch.spec for launch in launches} <= {*catalog.FAMILIES["experts"]}


@pytest.mark.parametrize("tokens", [1, 37, 700])
@pytest.mark.parametrize(
    ("activation", "constants"),
    [
        (SwiGLU(7, 1.702, 1), {"gate_limit": 7, "up_limit": 7, "alpha": 1.702, "beta": 1}),
        (SwiGLU(3, limit_after=True), {"up_limit": 3, "output_limit": 3}),
        (SoftCappedGLU(4, 25), {"gate_limit": 4, "up_limit": 25, "soft_caps": 1}),
        (GeGLU(), {"alpha": 1.5957691, "cubic": 0.0713548}),
    ],
    ids=repr,
)
def test_an_activation_changes_constants_and_not_the_kernel(tokens, activation, constants):
    call = layer("cpu", tokens)
    with fake_hopper() as driver:
        fp8_moe(**call)
        fp8_moe(**call, activation=activation)
    plain, _, first, _ = (launch for launch in driver.launches if "gemm" in launch.name)
    expected = dict.fromkeys(("gate_limit", "up_limit", "output_limit"), math.inf)
    expected |= {"alpha": 1, "cubic": 0, "beta": 0, "soft_caps": 0} | constants
    assert {name: first[f"epilogue.activation.{name}"] for name in expected} == pytest.approx(expected)
    assert first.spec == plain.spec


def test_tiles_are_chosen_for_the_rows_that_stay_here():
    call = layer("cpu", 700)
    table = torch.full((320,), -1, dtype=torch.int32)
    whole, hinted, mapped = (
        gemms_of(call | more)[0].name for more in ({}, {"total_experts": 320}, {"expert_map": table})
    )
    assert whole != hinted == mapped


def test_a_plan_serves_a_range_of_tokens():
    weights, plans = moe.weights("cpu", 5, 256, 128), []
    with fake_hopper() as driver:
        for tokens in range(1, 34):
            fp8_moe(**weights | moe.inputs("cpu", tokens, 3, 5, 256), activation=SwiGLU(7))
            first = driver.launches[0].values
            assert first.get("choices.tokens", first.get("scheduler.choices.tokens")) == tokens
            plans.append(len(plan.cache))
            driver.clear()
    assert plans == [1, 2, 3, 4, *[5] * 4, *[6] * 8, *[7] * 16, 8]


@pytest.mark.parametrize("name", ["x", "out", "topk_ids", "bias_gate_up", "bias_down"])
def test_a_tensor_that_the_kernels_cannot_use_is_copied_on_every_call(name):
    call = layer("cpu", 37, biases=BF16, out=blank((37, 256), BF16, "cpu"))
    call[name] = laid_out(call[name], "column_major")
    with fake_hopper() as driver:
        fp8_moe(**call)
        fp8_moe(**call)
    assert len(driver.launches) == 8
    assert call[name].data_ptr() not in addresses(driver.launches)


def test_a_first_call_starts_on_the_kernels_of_other_token_counts(monkeypatch):
    weights, started = moe.weights("cpu", 5, 256, 128), []
    monkeypatch.setattr(deep_gemm.ops.gemm.planning, "_seen", {})
    with fake_hopper() as driver, monkeypatch.context() as patch:
        patch.setattr(jit, "compile_in_background", started.append)
        for tokens in (1, 13, 30, 50, 100, 300, 3000):
            fp8_moe(**weights | moe.inputs("cpu", tokens, 3, 5, 256))
    assert {launch.spec for launch in driver.launches} <= {*started[0]()}


def test_print_configs_names_only_the_kernels_of_the_call(monkeypatch, caplog):
    monkeypatch.setenv("DG_PRINT_CONFIGS", "1")
    monkeypatch.setattr(deep_gemm.ops.gemm.planning, "_seen", {})
    with fake_hopper() as driver, monkeypatch.context() as patch:
        patch.setattr(jit, "compile_in_background", lambda specs: specs())
        fp8_moe(**layer("cpu", 1))
    (message,) = caplog.messages
    assert [launch.name in message for launch in driver.launches] == [True, True]
