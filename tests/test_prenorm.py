"""The hyper-connection GEMM, against FP64 sums that share no code with it."""

import itertools
import re
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deep_gemm import jit
from deep_gemm.configs import prenorm as kernels
from deep_gemm.configs.launch import Limits
from deep_gemm.configs.params import SHARED_BYTES
from deep_gemm.errors import InputError
from deep_gemm.ops.prenorm import tf32_hc_prenorm_gemm
from deep_gemm.runtime import plan, settings
from deep_gemm.testing import calc_diff
from tests.stub_driver import STREAM, fake_hopper, restored_settings
from tests.support.checks import assert_guards_intact, assert_same_bits
from tests.support.gpu import captured, launches, stall
from tests.support.tensors import blank, laid_out

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")


@pytest.fixture(autouse=True)
def _settings():
    with restored_settings():
        yield


def operands(m, n, k, device, kind="gaussian"):
    generator = torch.Generator(device).manual_seed(m + n + k)
    a, b = (torch.randn(rows, k, device=device, generator=generator) for rows in (m, n))
    if kind == "integer":
        a, b = (2 * a).round(), (2 * b).round()
    elif kind == "positive":
        a, b = a.abs(), b.abs()
    return laid_out(a.bfloat16(), "row_slice"), laid_out(b, "row_slice")


def outputs(a, b, splits):
    rows = (len(a),) if splits is None else (splits, len(a))
    return blank((*rows, len(b)), torch.float32, a.device, "row_slice"), blank(
        rows, torch.float32, a.device, "scattered"
    )


def run(a, b, splits=None):
    d, sqr_sum = outputs(a, b, splits)
    assert tf32_hc_prenorm_gemm(a, b, d, sqr_sum, splits) is None
    return d, sqr_sum


def tf32(x):
    """Adding and taking away 1.5 * 2^(e + 42) leaves 10 bits of fraction in FP64, rounded to even."""
    power = (x.double().view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return (x.double() + 1.5 * 2**42 * power) - 1.5 * 2**42 * power


def check(a, b, splits=None, tolerance=2e-6):
    """The tolerance is relative to the sum of the terms' magnitudes."""
    d, sqr_sum = run(a, b, splits)
    x, y = a.double(), tf32(b)
    lengths = [64 * len(blocks) for blocks in torch.arange(-(-a.shape[1] // 64)).tensor_split(splits or 1)]
    runs = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    product, size = (torch.stack([p[:, ks] @ q[:, ks].T for ks in runs]) for p, q in ((x, y), (x.abs(), y.abs())))
    squares = torch.stack([x[:, ks].square().sum(1) for ks in runs])
    for name, got, expected, scale in ("d", d, product, size), ("sqr_sum", sqr_sum, squares, squares):
        wrong = ~((got - expected).abs() <= tolerance * scale)
        assert not wrong.any(), f"{name} is wrong in {int(wrong.sum())} places, from {wrong.nonzero()[:8].tolist()}"
        assert_guards_intact(got)


@pytest.mark.parametrize("splits", [None, 1, 3, 16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 24, 64), (13, 8, 7168), (137, 24, 7680), (70, 32, 1000), (300, 50, 333)])
def test_small_integers_are_exact(device, m, n, k, splits):
    check(*operands(m, n, k, device, "integer"), splits, tolerance=0)


@pytest.mark.parametrize("kind", ["gaussian", "positive"])
@pytest.mark.parametrize("splits", [None, 16])
def test_a_long_k_has_no_bias(device, kind, splits):
    settings.set_num_sms(1)  # One CTA then adds up all of K.
    check(*operands(33, 24, 28672, device, kind), splits, tolerance=5e-6)


def test_b_is_rounded_to_nearest(device):
    step = 2.0**-10
    given_and_rounded = [(0.25, 0), (0.5, 0), (0.75, 1), (1.5, 2), (1.4999, 1), (1023.75, 1024)]
    b, expected = (1 + step * torch.tensor(values, device=device) for values in zip(*given_and_rounded, strict=True))
    b, expected = (torch.cat([x, -x, x.new_tensor([torch.inf, torch.nan])]) for x in (b, expected))
    d, _ = run(torch.ones(1, 1, dtype=torch.bfloat16, device=device), laid_out(b[:, None], "row_slice"))
    torch.testing.assert_close(d[0], expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_stays_in_its_row_and_split(device):
    a, b = operands(40, 24, 512, device)
    a[17, 300] = torch.nan
    d, sqr_sum = run(a, b, 4)
    assert sqr_sum.isnan().nonzero().tolist() == [[2, 17]]
    assert torch.equal(d.isnan(), sqr_sum.isnan()[..., None].expand_as(d))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 64), (5, 0, 64), (5, 24, 0)])
def test_empty_operands(device, m, n, k):
    a, b = torch.ones(m, k, dtype=torch.bfloat16, device=device), torch.ones(n, k, device=device)
    d, sqr_sum = torch.ones(m, n, device=device), torch.ones(m, device=device)
    tf32_hc_prenorm_gemm(a, b, d, sqr_sum)
    assert (d == k).all()
    assert (sqr_sum == k).all()


def test_it_is_a_registered_operator():
    a, b = operands(5, 24, 256, "cpu")
    d, sqr_sum = torch.empty(2, 5, 24), torch.empty(2, 5)
    torch.compile(tf32_hc_prenorm_gemm, backend="aot_eager", fullgraph=True)(a, b, d, sqr_sum, 2)
    for got, expected in zip((d, sqr_sum), run(a, b, 2), strict=True):
        assert_same_bits(got, expected)


def arguments(**changes):
    a = torch.ones(4, 64, dtype=torch.bfloat16)
    return {"a": a, "b": torch.ones(24, 64), "d": torch.zeros(4, 24), "sqr_sum": torch.zeros(4)} | changes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": None}, TypeError, "`a` is NoneType"),
        ({"num_splits": 2.0}, TypeError, "`num_splits` is float"),
        ({"num_splits": 0}, InputError, "`num_splits` is 0"),
        ({"num_splits": 1}, InputError, "`d` has shape (4, 24), but M=4, N=24 and `num_splits`=1 need (1, 4, 24)"),
        ({"a": torch.ones(4, 64)}, InputError, "`a` has dtype torch.float32"),
        ({"b": torch.ones(24, 128)}, InputError, "`b` has shape (24, 128)"),
        ({"b": torch.ones(24, 64, device="meta")}, InputError, "`b` is on meta"),
        ({"b": torch.ones(3, 64), "d": torch.zeros(4, 3)}, InputError, "`b` has 3 rows"),
        ({"b": torch.ones(64, 24).T}, InputError, "`b` has strides (1, 24)"),
        ({"b": torch.ones(24, 65)[:, 1:]}, InputError, "`b` has strides (65, 1)"),
        ({"d": torch.zeros(4, 24).double()}, InputError, "`d` has dtype torch.float64"),
        ({"d": torch.zeros(4, 25)[:, :24]}, InputError, "`d` has strides (25, 1)"),
        ({"d": torch.zeros(24).expand(4, 24)}, InputError, "`d` has strides (0, 1)"),
        ({"sqr_sum": torch.zeros(5)}, InputError, "`sqr_sum` has shape (5,)"),
        ({"sqr_sum": torch.zeros(1).expand(4)}, InputError, "`sqr_sum` has strides (0,)"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(changes, error, message):
    call = arguments(**changes)
    with pytest.raises(error, match=re.escape(message)):
        tf32_hc_prenorm_gemm(**call)
    assert not call["d"].any()
    assert not call["sqr_sum"].any()


@given(st.integers(1, 10**6), st.integers(1, 40), st.integers(1, 40000), st.integers(1, 200), st.integers(1, 132))
def test_every_choice_can_be_launched(m, half_n, k, splits, sms):
    tuning = kernels.choose(kernels.covering_rows(m), 2 * half_n, k, splits, Limits(sms))
    config, parts, stages = tuning.config, tuning.parts, tuning.stages
    assert config.spec in kernels.all_specs()
    assert config.shared_bytes(stages, parts) <= SHARED_BYTES // config.ctas_per_sm
    assert 2 <= stages <= kernels.MAX_STAGES
    assert stages % config.turns == 0
    assert parts == 1 or config.tiles(m, 2 * half_n, splits) * parts <= sms


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_multiplying_divides_exactly(value, x):
    _, shift, multiplier = kernels.divisor("divisor", value).values()
    assert multiplier < 2**32
    assert x * multiplier >> shift == x // value


@pytest.mark.parametrize("budget", [0, 1, 5, 129])
@pytest.mark.parametrize(("m", "splits"), [(1, None), (100, 16), (3000, None), (3000, 16)])
def test_one_launch_within_the_sm_budget(m, splits, budget):
    a, b = torch.empty(m, 4096, dtype=torch.bfloat16), torch.empty(24, 4096)
    with fake_hopper() as driver:
        settings.set_num_sms(budget)
        d, sqr_sum = run(a, b, splits)
    (launch,) = driver.launches
    assert "tf32_hc_prenorm_gemm" in launch.name
    assert (launch.stream, launch.pdl) == (STREAM, budget == 0)
    assert launch.grid[0] <= (budget or 132)
    assert launch.cluster == 1 or launch.grid[0] == launch.cluster * launch["problem.tiles"]
    assert (launch["problem.a"].sizes, launch["problem.b"].sizes) == ((4096, m, 1), (4096, 24, 1))
    assert (launch["problem.d"], launch["problem.d_row_stride"]) == (d.data_ptr(), d.stride(-2))
    assert launch["problem.squares_row_stride"] == sqr_sum.stride(-1)


def only_the_tightest_is_quick(spec):
    return pytest.param(spec, id=spec.name, marks=() if spec.name.endswith("128x24") else pytest.mark.slow)


@pytest.mark.parametrize("spec", [only_the_tightest_is_quick(spec) for spec in kernels.all_specs()])
def test_kernels_compile_without_spills(spec):
    log = jit.compile_spec(spec).log
    assert " 0 bytes stack frame, 0 bytes spill stores" in log
    assert "C75" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [1, 2, 8])
@pytest.mark.parametrize("config", kernels.CONFIGS, ids=lambda config: config.spec.name)
def test_every_kernel(config, parts):
    """With one part, five CTAs walk over many tiles. With eight, some get no block. The shortest ring laps often."""
    tuning = kernels.PrenormTuning(config, parts, stages=max(2, config.turns))
    settings.set_num_sms(5 if parts == 1 else 0)
    plan.cache.clear()
    try:
        with mock.patch.object(kernels, "choose", return_value=tuning):
            for k in 64 * 7, 64 * 131:
                check(*operands(2 * config.rows - 3, config.columns + 2, k, "cuda", "integer"), 3, tolerance=0)
    finally:
        plan.cache.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 16])
@pytest.mark.parametrize("m", [13, 137, 4096])
def test_bits_repeat_and_agree_with_torch(m, splits, monkeypatch):
    a, b = operands(m, 24, 7168, "cuda")
    first = run(a, b, splits)
    again = outputs(a, b, splits)
    graph = captured(lambda: [tf32_hc_prenorm_gemm(a, b, *again, splits) for _ in range(3)])
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, again, first))
    assert len(launches(lambda: tf32_hc_prenorm_gemm(a, b, *again, splits))) == 1

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    d, sqr_sum = (x.sum(0) if splits else x for x in first)
    assert calc_diff(d, a.float() @ b.contiguous().T) < 1e-8
    assert calc_diff(sqr_sum, a.float().square().sum(1)) < 1e-8


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 16])
def test_batch_invariant_rows_depend_on_nothing_else(splits):
    settings.use_deterministic_algorithms(True)
    a, b = operands(3000, 24, 4096, "cuda")
    d, sqr_sum = run(a, b, splits)
    for m, budget in (1, 0), (17, 0), (200, 0), (200, 3):
        settings.set_num_sms(budget)
        few_d, few_sums = run(a[-m:], b, splits)
        assert_same_bits(few_d, d[..., -m:, :])
        assert_same_bits(few_sums, sqr_sum[..., -m:])


@pytest.mark.gpu
def test_a_call_waits_for_the_previous_one():
    """The first call lets the second start at once, and takes long to write that one's `b`."""
    settings.set_num_sms(2)
    slow = operands(24, 64, 16384, "cuda", "integer")
    a, b = operands(20, 24, 64, "cuda", "integer")
    squares = torch.empty(24, device="cuda")
    tf32_hc_prenorm_gemm(*slow, b, squares)
    expected, got = run(a, b), outputs(a, b, None)
    b.zero_()
    stall()
    tf32_hc_prenorm_gemm(*slow, b, squares)
    tf32_hc_prenorm_gemm(a, b, *got)
    assert all(map(torch.equal, got, expected))
