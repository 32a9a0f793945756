"""Every family's checks, choice of kernel and launch, from the public function to the stub driver.

Nothing here knows a kernel's parameters by name, or more of its own name than profilers' users look for.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytest
import torch

import deep_gemm
from deep_gemm.configs import catalog
from tests.stub_driver import STREAM, fake_hopper
from tests.support import logits
from tests.support.cases import BatchSum, Contiguous, Dense, KGrouped, Masked, PerHead, SkipHeadMid, operand
from tests.support.experts import Layer, SwiGlu
from tests.support.tensors import Source, blank

FP8_GEMM, BF16_GEMM = "gemm_", "bf16_gemm"
HELPER = None  # A kernel that copies or sorts. Its name is free, except that it must not pass for a GEMM's.
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass
class Call:
    run: Callable  # Returns the tensors that the call allocates, if any.
    kernels: Sequence  # A part of each launch's name, in order.
    tensors: dict  # Those that the kernels use in place.
    mapped: Sequence = ()  # The names of those that TMA must read.
    budgeted: bool = True  # Whether the named kernels size their grids by the SMs, and not by the input.


def gemm(case, helpers=0, copied="", mapped="ab", name=None, **options):
    """The operands in `copied` reach the GEMM through a copy that torch makes, and no kernel of ours."""
    tensors = {name: getattr(case, name) for name in (*case.input_names, "d") if name not in set(copied)}
    tensors |= {name: value for name, value in options.items() if isinstance(value, torch.Tensor)}
    kernels = [HELPER] * helpers + [name or (FP8_GEMM if case.operands == "fp8" else BF16_GEMM)]

    def run():
        case.launch(**options)

    return Call(run, kernels, tensors, mapped)


def dense(*shape, **options):
    return gemm(Dense("cpu", *shape, **options))


def dense_as_stored(form, operands):
    """With operands that are contiguous as the call gets them. FP8 ones whose K is outermost are copied."""
    across = [name for name, is_across in (("a", form[0] == "t"), ("b", form[1] == "n")) if is_across]
    case = Dense("cpu", 192, 256, 384, form=form, operands=operands).lay_out(**dict.fromkeys(across, "column_major"))
    copies = across if operands == "fp8" else []
    return gemm(case, len(copies), mapped=[name for name in "ab" if name not in copies])


def contiguous(form, operands="fp8", sizes=(150, 0, 20), **options):
    return gemm(Contiguous("cpu", form, sizes, 256, 384, operands=operands, **options))


def contiguous_nn(operands):
    case = Contiguous("cpu", "row_ids", [150, 0, 20], 256, 384, operands=operands).lay_out(b="column_major")
    function = case.function("m_grouped_{}_gemm_nn_contiguous")
    weights = operand(case.b.mT, None if case.scale_b is None else case.scale_b.mT)
    case.launch = lambda: function(case.lhs, weights, case.d, case.routing)
    return gemm(case, 1, mapped="a") if operands == "fp8" else gemm(case)


def masked(operands="fp8", sizes=(150, 0, 20), **options):
    return gemm(Masked("cpu", sizes, 192, 256, 384, operands=operands), **options)


def k_grouped(form, operands="fp8", sizes=(256, 0, 128), **options):
    """FP8 `tn` transposes both operands. The others have a kernel write each group's tensor maps."""
    helpers = 2 if operands == "fp8" and form != "nt" else 1
    return gemm(KGrouped("cpu", form, sizes, 192, 256, operands=operands, **options), helpers, mapped="")


def per_head(expr, operands, tokens=70):
    case = PerHead("cpu", expr, tokens, 2, 128, 256, operands=operands)
    return gemm(case, 1, mapped="a") if (expr, operands) == ("bhd,hdr->bhr", "fp8") else gemm(case)


def per_head_gradient(operands):
    source = Source("cpu", operands=operands)
    tensors = {"a": source.data(256, 2, 128), "b": source.data(256, 2, 192), "d": blank((2, 128, 192), FP32, "cpu")}
    a, b, d = tensors.values()
    if operands == "bf16":
        return Call(lambda: deep_gemm.einsum("bhd,bhr->hdr", a, b, d), [BF16_GEMM], tensors, "ab")
    tensors |= {"scale_a": source.scales(2, 2, 128), "scale_b": source.scales(2, 2, 192)}
    pairs = (a, tensors["scale_a"]), (b, tensors["scale_b"])
    run = functools.partial(deep_gemm.fp8_einsum, "bhd,bhr->hdr", *pairs, d, recipe=(1, 1, 128))
    return Call(run, [HELPER, HELPER, FP8_GEMM], tensors)


def batch_sum():
    """torch folds the batch before the kernel and adds up after it, so the kernel sees only scratch memory."""
    return Call(BatchSum("cpu", 300, 128, 128, 64).launch, ["bmn_bnk_mn_gemm_impl"], {})


def swiglu(form, sizes=(150, 0, 20)):
    case = SwiGlu("cpu", form, sizes, 256, 384)
    tensors = {name: getattr(case.gemm, name) for name in case.gemm.input_names}
    return Call(case.launch, [FP8_GEMM], tensors | {"d": case.d, "scale_d": case.scale_d}, "ab")


def moe(tokens):
    layer = Layer("cpu", tokens)
    return Call(
        layer.launch,
        [FP8_GEMM] * 2 if tokens == 1 else [HELPER, FP8_GEMM, FP8_GEMM, HELPER],
        vars(layer),
        ["gate_up", "down"],
    )


def cast(name, dtype=BF16, **options):
    x = torch.randn(256, 384).to(dtype)
    return Call(lambda: getattr(deep_gemm, name)(x, **options), [HELPER], {"x": x})


def packing(k_grouped):
    sf, sizes = torch.ones(6, 200), logits.integers([512, 0, 256], "cpu")
    if k_grouped:
        function = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
        run, tensors = lambda: function(sf, sizes, [512, 0, 256], 128, 128), {"sf": sf, "sizes": sizes}
    else:
        run, tensors = lambda: deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf), {"sf": sf}
    return Call(run, ["pack_fp32_into_ue8m0"], tensors, budgeted=False)


def dense_logits():
    arguments = logits.dense_case("cpu", [0] * 70, range(200, 270), 300).arguments
    q, (keys, scales), weights, starts, ends = arguments
    tensors = {"q": q, "keys": keys, "scales": scales, "weights": weights, "starts": starts, "ends": ends}
    return Call(lambda: deep_gemm.fp8_mqa_logits(*arguments), ["mqa_logits"], tensors, ["q", "keys"])


def paged_logits():
    arguments = logits.paged_case("cpu", [100, 0, 250], 2, 256).arguments
    tensors = dict(zip(("q", "cache", "weights", "lengths", "table"), arguments, strict=False))
    return Call(lambda: deep_gemm.fp8_paged_mqa_logits(*arguments), ["paged_mqa_logits"], tensors, ["q"])


def prenorm(m, splits):
    rows = (splits, m) if splits else (m,)
    a, b = torch.zeros(m, 1024, dtype=BF16), torch.zeros(24, 1024)
    tensors = {"a": a, "b": b, "d": torch.empty(*rows, 24), "sqr_sum": torch.empty(rows)}
    run = functools.partial(deep_gemm.tf32_hc_prenorm_gemm, *tensors.values(), splits)
    return Call(run, ["tf32_hc_prenorm_gemm"], tensors, "ab")


def cases(build, **variants):
    return {f"{build.__name__}-{name}": functools.partial(build, **options) for name, options in variants.items()}


def for_both_dtypes(build, *arguments, **options):
    label = "-".join(map(str, (build.__name__, *arguments, *options)))
    return {f"{label}-{x}": functools.partial(build, *arguments, operands=x, **options) for x in ("fp8", "bf16")}


CALLS = {}
for m in (1, 24, 100, 1500):
    CALLS |= for_both_dtypes(dense, m, 2048, 1024)
    CALLS |= for_both_dtypes(dense, m, 256, 512, c="separate", alpha=0.5, bias=BF16)
    CALLS[f"dense-{m}-fine_blocks"] = functools.partial(dense, m, 256, 512, block_n=32, block_k=32)
    CALLS[f"dense-{m}-row_scales"] = functools.partial(dense, m, 256, 512, block_n=1, dtype=FP32, c="in_place")
CALLS |= for_both_dtypes(dense, 200, 250, 512, dtype=FP16)
for form in ("nt", "nn", "tn", "tt"):
    CALLS |= for_both_dtypes(dense_as_stored, form)
for form in ("row_ids", "prefix_sums", "ragged"):
    CALLS |= for_both_dtypes(contiguous, form) | for_both_dtypes(contiguous, form, sizes=[600] * 8, alignment=64)
CALLS |= for_both_dtypes(contiguous_nn) | for_both_dtypes(masked) | for_both_dtypes(masked, sizes=[3] * 40)
CALLS["masked-overlap"] = lambda: masked(enable_overlap=True, signal=torch.zeros(9, dtype=torch.int32))
CALLS |= for_both_dtypes(k_grouped, "tn", c="separate") | for_both_dtypes(k_grouped, "prefix_sums", sizes=[200, 77])
CALLS |= cases(k_grouped, nt={"form": "nt"}, fine_blocks={"form": "tn", "block_k": 32})
for expr in ("bhr,hdr->bhd", "bhd,hdr->bhr"):
    CALLS |= for_both_dtypes(per_head, expr) | for_both_dtypes(per_head, expr, tokens=3)
CALLS |= for_both_dtypes(per_head_gradient) | {"batch_sum": batch_sum}
CALLS["skip_head_mid"] = lambda: gemm(SkipHeadMid("cpu", 100, 4, (128, 64, 128), 512))
CALLS["skip_head_mid-narrow"] = lambda: gemm(SkipHeadMid("cpu", 100, 4, (24, 8, 40), 512), copied="d")
CALLS |= cases(swiglu, **{form: {"form": form} for form in ("dense", "ragged", "masked")})
CALLS |= cases(swiglu, few_rows={"form": "dense", "sizes": [3]}) | cases(moe, one={"tokens": 1}, many={"tokens": 700})
for name in ("token", "channel", "block"):
    for dtype in (BF16, FP16, FP32):
        CALLS[f"cast-{name}-{dtype}"] = functools.partial(cast, f"per_{name}_cast_to_fp8", dtype)
for name in ("token", "block"):
    CALLS[f"cast-{name}-transposed"] = functools.partial(cast, f"per_{name}_cast_to_fp8_and_transpose", use_ue8m0=True)
CALLS |= cases(packing, rows={"k_grouped": False}, k_groups={"k_grouped": True})
CALLS |= {"logits": dense_logits, "logits-paged": paged_logits}
CALLS |= cases(prenorm, whole={"m": 3000, "splits": None}, split={"m": 13, "splits": 4})


@functools.cache
def catalogue():
    return frozenset(catalog.all_specs())


def leaves(result):
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in leaves(part)]
    return [] if result is None else [result]


def tensor_maps(launches):
    return [value for launch in launches for value in launch.values.values() if hasattr(value, "address")]


def addresses(launches):
    values = [value for launch in launches for value in launch.values.values()]
    return {getattr(value, "address", value) for value in values}


def extent(sizes, strides, element_size):
    """The bytes that hold elements, and the bytes from the first element to the end of the last."""
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return math.prod(sizes) * element_size, reach + element_size


def assert_map_describes(tensor_map, tensor):
    of_map, of_tensor = getattr(torch, tensor_map.dtype).itemsize, tensor.element_size()
    expected = extent(tensor.shape, [stride * of_tensor for stride in tensor.stride()], of_tensor)
    assert extent(tensor_map.sizes, (of_map, *tensor_map.strides), of_map) == expected, tensor_map


def launched(driver, call, sms=132):
    """Runs the call and checks what the driver got. Returns that, and the tensors that the call allocated."""
    driver.clear()
    results = leaves(call.run())
    launches = driver.launches
    assert not driver.refusals
    assert len(launches) == len(call.kernels), launches
    for launch, part in zip(launches, call.kernels, strict=True):
        assert "gemm" not in launch.name if part is HELPER else part in launch.name
        assert launch.stream == STREAM
        assert launch.spec in catalogue()
        if part is not HELPER and call.budgeted and sms < 132:
            assert math.prod(launch.grid) <= sms, launch

    given = addresses(launches)
    assert [name for name, tensor in call.tensors.items() if tensor.data_ptr() not in given] == []
    assert all(result.data_ptr() in given for result in results)
    for name in {*call.mapped, "d"} & {*call.tensors}:
        tensor = call.tensors[name]
        maps = [tensor_map for tensor_map in tensor_maps(launches) if tensor_map.address == tensor.data_ptr()]
        gathered = name == "a" and any("gather" in launch.name for launch in launches)
        assert maps or name == "d" or gathered, f"no tensor map describes `{name}`"
        for tensor_map in maps:
            assert_map_describes(tensor_map, tensor)
    return launches, results


@pytest.mark.parametrize("name", CALLS)
def test_a_call_reaches_the_driver_and_a_second_follows_its_own_tensors(name):
    first, second = CALLS[name](), CALLS[name]()
    with fake_hopper() as driver:
        before, results = launched(driver, first)
        after, _ = launched(driver, second)
        assert not driver.loads
    assert [(x.spec, x.grid, x.cluster) for x in after] == [(x.spec, x.grid, x.cluster) for x in before]
    assert not addresses(after) & {tensor.data_ptr() for tensor in (*first.tensors.values(), *results)}


@pytest.mark.parametrize("name", CALLS)
def test_grids_keep_to_the_sm_budget(name):
    call = CALLS[name]()
    for sms in (16, 113) if name == "moe-one" else (3, 16, 113):  # With fewer SMs than tiles it takes four launches.
        with fake_hopper() as driver:
            deep_gemm.set_num_sms(sms)
            launched(driver, call, sms)


@pytest.mark.parametrize("operands", ["fp8", "bf16"])
def test_plans_follow_the_number_of_rows(operands):
    with fake_hopper() as driver:
        for rows in (130, 131, 129, 500, 130):
            launched(driver, dense(rows, 256, 512, operands=operands))
            launched(driver, contiguous("ragged", operands, [rows, 7]))
            launched(driver, gemm(Contiguous("cpu", "row_ids", [100, 1], 256, 384, m=rows, operands=operands)))


@pytest.mark.parametrize("m", [7, 300])
def test_each_call_brings_its_own_alpha(m):
    with fake_hopper() as driver:
        for alpha in (0.375, -2.5):
            (launch,), _ = launched(driver, dense(m, 256, 512, alpha=alpha))
            assert alpha in launch.values.values()
