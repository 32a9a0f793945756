"""Each kernel of a training step on its own, beside the reference on the CPU; and the reference beside autograd."""

import pytest
import torch

import deep_gemm
from deep_gemm.activation import GeGLU, ReLU2, SoftCappedGLU, SwiGLU
from deep_gemm.nn.training import casts, products, routing, weights
from deep_gemm.ops import activations
from deep_gemm.ops.gemm import operands
from deep_gemm.reference import training as reference
from deep_gemm.testing import assert_bitwise_equal
from tests.support.training import error

OP = "test"
SIZES = [130, 0, 1, 128, 300, 77]  # Of the experts. Then come rows that belong to none.
LIVE, ROWS, LIVE_BLOCKS = sum(SIZES), sum(SIZES) + 9, 8
ACTIVATIONS = [SwiGLU(), SwiGLU(1.5, 1.702, 1), SwiGLU(1, limit_after=True), SoftCappedGLU(2, 3), GeGLU(), ReLU2()]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def both(operation, *args):
    """The kernel's results, on the CPU, and the reference's."""
    got = operation(*(x.cuda() if isinstance(x, torch.Tensor) else x for x in args))
    return [x.cpu() for x in got], operation(*args)


def layout():
    return routing.divide(torch.tensor(SIZES).cumsum(0).int(), ROWS, OP)


def uneven(*shape):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    rows, columns = (torch.empty(size).uniform_(-3, 3).exp2() for size in shape[-2:])
    return torch.randn(shape) * rows[:, None] * columns


def live_rows(data, scales):
    return data[:LIVE], scales[:LIVE]


def live_blocks(data, scales):
    return data[:, : 128 * LIVE_BLOCKS], scales[:, :LIVE_BLOCKS]


def assert_same(got, expected):
    for index, (x, y) in enumerate(zip(got, expected, strict=True)):
        assert_bitwise_equal(x.contiguous(), y.contiguous(), f"result {index}")


def assert_close_casts(got, expected):
    """The kernels' sigmoid and tanh are approximate, which moves a few values to a neighbour."""

    def values(data, scales):
        return data.float() * scales.repeat_interleave(len(data) // len(scales), 0).repeat_interleave(128, 1)

    torch.testing.assert_close(got[1], expected[1], rtol=0.03, atol=1e-4)
    assert error(values(*got), values(*expected)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 3), (1, 1, 1), (777, 3, 40), (20000, 8, 1024)])
@pytest.mark.parametrize(("dtype", "mapped"), [(torch.int64, False), (torch.int32, True)])
def test_sort(tokens, top_k, experts, dtype, mapped):
    ids, factors = torch.randint(-2, experts + 5, (tokens, top_k), dtype=dtype), torch.rand(top_k, tokens).bfloat16().T
    ids[1::50] = torch.iinfo(dtype).max
    table = torch.randint(-3, experts + 3, (experts + 2,), dtype=torch.int32) if mapped else None
    got, expected = both(routing.sort, ids, factors, table, experts, 0 if mapped else 2)
    live = int(expected[3][-1])
    assert_same(*([rows, sources[:live], factors[:live], ends] for rows, sources, factors, ends in (got, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("offsets", [[0], [500], [128, 128, 257, 900], [-5, 300, 100, 2**31 - 1, 7], range(0, 700, 7)])
def test_divide(offsets):
    assert_same(*both(routing.divide, torch.tensor(list(offsets), dtype=torch.int32), 1000, OP))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("tokens", "top_k", "parts"), [(0, 2, 1), (1, 1, 1), (333, 3, 7)])
def test_routing_gradient(tokens, top_k, parts, dtype):
    rows = torch.randperm(tokens * top_k, dtype=torch.int32).view(tokens, top_k)
    dots = torch.randn(tokens * top_k, parts)
    dots[rows[1::4].flatten()], rows[1::4] = torch.nan, -1
    assert_same(*both(lambda *args: [routing.gradient(*args)], dots, rows, dtype))


@pytest.mark.parametrize("end", [0, 299, 700])
def test_zero_tail(device, end):
    d = torch.ones(700, 264, dtype=torch.bfloat16, device=device)
    routing.zero_tail(d, torch.tensor([0, end], dtype=torch.int32, device=device))
    assert d[:end].all() and not d[end:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("weighted", [False, True])
def test_combine(weighted):
    rows, factors = torch.randint(-1, 90, (40, 3), dtype=torch.int32), torch.rand(40, 3) if weighted else None
    assert_same(*both(lambda *args: [routing.combine(*args)], torch.randn(90, 288).bfloat16(), rows, factors, 1.0))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 256, 416])
@pytest.mark.parametrize(("gathers", "weighs"), [(1, 1), (1, 0), (0, 0)])
def test_gather(width, gathers, weighs):
    x, sources = uneven(50 if gathers else ROWS, width).bfloat16(), torch.randint(50, (ROWS,), dtype=torch.int32)
    x[7, 3] = torch.inf if width == 416 else 0
    options = sources if gathers else None, torch.rand(ROWS) if weighs else None, True, True, OP
    results = both(casts.gather, x, layout()[1], *options)
    assert_same(*([*live_rows(*each[:2]), *live_blocks(*each[2:])] for each in results))


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [32, 288])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activate(activation, inner):
    pre = (2 * torch.randn(ROWS, inner * (1 + activation.gated))).bfloat16()
    got, expected = both(casts.activate, pre, layout()[1], activations.pack(OP, activation))
    assert_close_casts(live_rows(*got), live_rows(*expected))


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [32, 288])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activate_backward(activation, inner):
    pre, grad = (2 * torch.randn(ROWS, inner * (1 + activation.gated))).bfloat16(), torch.randn(ROWS, inner).bfloat16()
    options = layout()[1], torch.rand(ROWS), activations.pack(OP, activation), True, True, True
    got, expected = both(casts.activate_backward, pre, grad, *options)
    assert error(got[6][:LIVE], expected[6][:LIVE]) < 2e-3
    for first, live in (0, live_rows), (2, live_blocks), (4, live_blocks):
        assert_close_casts(live(*got[first : first + 2]), live(*expected[first : first + 2]))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_the_slopes_are_those_of_autograd(activation):
    pre = (8 * torch.randn(64, 64, dtype=torch.float64)).round().div(4).requires_grad_()  # Some lie on a limit.
    (expected,) = torch.autograd.grad(activation(*pre.chunk(1 + activation.gated, dim=1)).sum(), pre)
    slopes = reference.slopes(pre.detach(), activations.unpack(activations.pack(OP, activation)))
    torch.testing.assert_close(torch.cat(slopes, dim=1), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n", "k", "parts"), [(512, 256, 2), (320, 416, 2), (136, 8, 1)])
def test_cast_weights(dtype, transposed, n, k, parts):
    w = uneven(3, n, k).to(dtype)
    for source in w, w.mT.contiguous().mT:
        for interleaved in {False, parts == 2}:
            assert_same(*both(weights.cast, source, None, "", parts, interleaved, transposed, OP))


@pytest.mark.parametrize("kind", ["blocks", "rows", "mxfp4"])
@pytest.mark.parametrize(("n", "k", "parts"), [(256, 256, 1), (320, 416, 2)])
def test_transpose_frozen_weights(device, kind, n, k, parts):
    if kind == "mxfp4":
        codes, exponents = torch.randint(256, (3, n, k // 2)), torch.randint(120, 126, (3, n, k // 32))
        prepared = deep_gemm.prepare_mxfp4(codes.byte(), exponents.byte())
        operand, values = operands.weights(OP, "w", prepared), prepared.dequantize()
    else:
        data, scales = weights.cast(uneven(3, n, k), None, "", parts, False, False, OP)
        scales = (scales if kind == "blocks" else torch.rand(3, n, 1) + 0.5).bfloat16()
        operand, values = (data, scales, "e4m3"), data.float() * _spread(scales.float(), n, k, parts)
    expected = weights.cast(*operand, parts, False, True, OP)
    got = weights.cast(*(x.to(device) for x in operand[:2]), operand[2], parts, False, True, OP)
    assert_same([x.cpu() for x in got], expected)

    padded = expected[0].float() * _spread(expected[1], *expected[0].shape[1:], 1)
    again = padded.mT.unflatten(1, (parts, -1))[:, :, : n // parts].flatten(1, 2)
    assert error(again, values) < 0.03 if kind == "rows" else torch.equal(again, values)


def _spread(scales, n, k, parts):
    if scales.shape[1] == n:
        return scales
    each = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :k]
    return each.unflatten(1, (parts, -1))[:, :, : n // parts].flatten(1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(512, 256), (160, 416), (256, 8)])
def test_weight_gradient(dtype, n, k):
    def gradient(grad, x, ends, blocks):
        a, b = (casts.gather(each, blocks, None, None, False, True, OP)[2:] for each in (grad, x))
        d = grad.new_full((len(SIZES), n, k), torch.nan, dtype=dtype)
        products.weight_gradient(a[0][:n], a[1][:n], b[0][:k], b[1][:k], ends, d, OP)
        return d

    got, expected = both(gradient, uneven(ROWS, n).bfloat16(), uneven(ROWS, k).bfloat16(), *layout())
    for own, wanted, size in zip(got, expected, SIZES, strict=True):
        assert error(own, wanted) < 5e-3 if size else not own.any()
