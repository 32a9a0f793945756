"""`einsum`, `fp8_einsum` and `fp8_gemm_nt_skip_head_mid`."""

import pytest
import torch

import deep_gemm
from deep_gemm.epilogue import Alpha
from deep_gemm.testing import calc_diff
from tests.support.cases import BatchSum, KGrouped, PerHead, SkipHeadMid
from tests.support.checks import assert_same_bits
from tests.support.gpu import launches
from tests.support.tensors import bits, blank, laid_out
from tests.test_gemm_errors import assert_mentions, refusal

FORWARD, BACKWARD = "bhr,hdr->bhd", "bhd,hdr->bhr"
both_operands = pytest.mark.parametrize("operands", ["bf16", "fp8"])
both_exprs = pytest.mark.parametrize("expr", [FORWARD, BACKWARD])


def heads_first(x, layout="row_major"):
    """The same [tokens, heads, ...] tensor, as a view of one whose heads are outermost."""
    return laid_out(x.transpose(0, 1), layout).transpose(0, 1)


@pytest.mark.parametrize("shape", [(1, 3, 128, 256), (20, 5, 72, 200), (200, 2, 264, 128), (0, 2, 8, 16)], ids=str)
@both_exprs
@both_operands
def test_per_head(device, operands, expr, shape):
    PerHead(device, expr, *shape, operands=operands, values="integer").run()


@pytest.mark.parametrize("tokens", [5, 130])
@both_exprs
@both_operands
def test_views_as_vllm_passes_them(device, operands, expr, tokens):
    case = PerHead(device, expr, tokens, 3, 128, 256, operands=operands)
    case.a, case.d = heads_first(case.a), heads_first(case.d, "row_slice")
    if operands == "fp8":
        case.scale_a = heads_first(case.scale_a, "column_aligned")
    case.lay_out(b="row_slice" if expr == FORWARD else "column_aligned").run()
    if device == "cuda" and (operands == "bf16" or expr == FORWARD):
        assert len(launches(case.launch)) == 1


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [4, 32, 128, 4096])
@pytest.mark.parametrize(("heads", "rank", "width"), [(128, 512, 128), (8, 4096, 1024)])
@both_exprs
def test_per_head_is_within_deepgemms_bound_of_torch(expr, heads, rank, width, tokens):
    """The bound is so tight that the sums must run in the order of torch's own."""
    generator = torch.Generator("cuda").manual_seed(0)
    k = rank if expr == FORWARD else width
    a, wide = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda", generator=generator)
        for shape in ((tokens, heads, k), (heads, width, rank + 128))
    )
    expected = torch.einsum(expr, a, wide[..., :rank])
    d = blank(expected.shape, expected.dtype, "cuda")
    deep_gemm.einsum(expr, a, wide[..., :rank], d)
    assert calc_diff(d, expected) < 1e-10


@pytest.mark.parametrize("tokens", [100, 384])
@both_operands
def test_weight_gradient_of_heads(device, operands, tokens):
    """This is a K-grouped product whose groups are the heads, each with every token."""
    case = KGrouped(device, "tn", [tokens] * 3, 72, 136, operands=operands, values="integer")
    a, scale_a, b, scale_b = (
        None if x is None else x.unflatten(0, (3, -1)).transpose(0, 1).contiguous()
        for x in (case.a, case.scale_a, case.b, case.scale_b)
    )
    case.reset()
    if operands == "fp8":
        deep_gemm.fp8_einsum("bhd,bhr->hdr", (a, scale_a), (b, scale_b), case.d, case.d, recipe=(1, 1, 128))
    else:
        deep_gemm.einsum("bhd,bhr->hdr", a, b, case.d, case.d)
    case.check()


@pytest.mark.parametrize("shape", [(129, 64, 128, 64), (1, 192, 64, 128), (3, 7, 100, 20), (0, 8, 8, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sum_over_the_batch(device, dtype, shape):
    BatchSum(device, *shape, dtype=dtype, values="integer").run()


def test_through_cublaslt(device):
    for expr in (FORWARD, BACKWARD):
        PerHead(device, expr, 20, 3, 72, 128, values="integer").run(use_cublaslt=True)
    for dtype in (torch.float32, torch.bfloat16):
        BatchSum(device, 3, 64, 64, 64, dtype=dtype, values="integer").run(use_cublaslt=True)


@both_operands
def test_alpha(device, operands):
    case = PerHead(device, FORWARD, 20, 2, 64, 128, operands=operands)
    assert_same_bits(case.output(epilogue=Alpha(0.25)), case.run() / 4)


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("splits", [(128, 64, 128), (64, 8, 0), (192, 0, 64), (0, 16, 64), (24, 3, 9)], ids=str)
def test_skip_head_mid(device, splits, m):
    case = SkipHeadMid(device, m, 3, splits, 256, values="integer").lay_out(scale_a="column_aligned")
    case.run(disable_ue8m0_cast=True)
    if device == "cuda" and splits == (128, 64, 128):
        assert len(launches(case.launch)) == 1


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"block_n": 1}], ids=["fp32", "per_column"])
def test_skip_head_mid_with_other_types(device, options):
    case = SkipHeadMid(device, 70, 2, (128, 64, 128), 128, **options).lay_out(d="row_slice")
    case.run(recipe=(1, case.block_n, 128))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("expr", lambda _: "bhr, hdr -> bhd", ["`expr`", FORWARD]),
        ("a", lambda a: a[0], ["`a`", "3 dimensions"]),
        ("a", lambda a: a.half(), ["`a`", "float16"]),
        ("b", lambda b: b[:1], ["`b`"]),
        ("b", lambda b: b[..., :112], ["`b`", "112", "128"]),
        ("d", lambda d: d[:-1], ["`d`", "19", "20"]),
    ],
    ids=["spaces", "a_is_2d", "a_is_fp16", "b_lacks_a_head", "k_differs", "d_lacks_a_token"],
)
@pytest.mark.parametrize(("operands", "options"), [("bf16", {}), ("bf16", {"use_cublaslt": True}), ("fp8", {})])
def test_bad_einsum(device, operands, options, name, change, words):
    case = PerHead(device, FORWARD, 20, 2, 64, 128, operands=operands)
    assert_mentions(refusal(case, changes={name: change}, **options), "einsum", *words)


def test_fp8_output_is_refused(device):
    case = PerHead(device, FORWARD, 20, 2, 64, 128, operands="fp8")
    assert_mentions(refusal(case, NotImplementedError, {"d": lambda d: (d, bits(d))}), "`d`")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("splits", lambda _: (128, 64, 64), ["`head_splits`", "512"]),
        ("splits", lambda _: (128, -64, 128), ["`head_splits`", "-64"]),
        ("d", lambda d: d[:, :512], ["`d`", "512", "640"]),
    ],
    ids=["do_not_divide_n", "negative", "d_has_no_gaps"],
)
def test_bad_head_splits(device, name, change, words):
    case = SkipHeadMid(device, 5, 2, (128, 64, 128), 128)
    assert_mentions(refusal(case, changes={name: change}), "fp8_gemm_nt_skip_head_mid", *words)
