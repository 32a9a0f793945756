"""Every operation as a `torch.library` operator, and under `torch.compile`."""

import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import deep_gemm
from deep_gemm import utils
from deep_gemm.nn import Fp8Linear, FrozenFp8Linear, passes
from deep_gemm.ops import library, repack
from deep_gemm.ops.gemm import dense as dense_ops
from deep_gemm.ops.gemm.swiglu import m_grouped_fp8_gemm_nt_ragged_swiglu
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.testing import assert_bitwise_equal
from tests.support import moe
from tests.support.cases import BatchSum, Contiguous, Dense, KGrouped, Masked, PerHead, SkipHeadMid

ROW_COUNTS = (300, 384, 517)  # Unlike any other size here, or torch would take them for the same symbol.


def gemm(name, case, *extra, **options):
    """A function of tensors that calls a GEMM and returns its `d`, and the arguments for it."""

    def call(a, b, d, *extra):
        getattr(deep_gemm, name)(a, b, d, *(d if item is ... else item for item in extra), **options)
        return d

    case.reset()
    return call, (case.lhs, case.rhs, case.d, *extra)


def dense(device, m):
    return gemm("fp8_gemm_nt", Dense(device, m, 256, 640))


def dense_with_epilogue(device, m):
    def call(a, b, c, bias):
        d = torch.empty_like(c)
        deep_gemm.fp8_gemm_nn(a, (b[0].T, b[1].T), d, c, alpha=0.5, bias=bias)
        return d

    case = Dense(device, m, 256, 640, c="separate", bias=torch.float32)
    return call, (case.lhs, case.rhs, case.c, case.bias)


def accumulating(device, m):
    case = Dense(device, m, 256, 640, block_n=1, dtype=torch.float32, c="in_place")
    return gemm("fp8_gemm_nt", case, ..., recipe=(1, 1, 128))


def row_ids(device, m):
    case = Contiguous(device, "row_ids", [100, 0, m - 130], 256, 640, m=m)
    return gemm("m_grouped_fp8_gemm_nt_contiguous", case, case.routing)


def prefix_sums(device, m):
    case = Contiguous(device, "prefix_sums", [100, 0, m - 130], 256, 640, m=m)
    return gemm("m_grouped_fp8_gemm_nt_contiguous", case, case.routing, use_psum_layout=True)


def ragged(device, m):
    case = Contiguous(device, "ragged", [100, 0, m - 100], 256, 640)
    return gemm("m_grouped_fp8_gemm_nt_ragged", case, case.routing)


def masked(device, m):
    case = Masked(device, [m, m, m], m, 256, 640)
    return gemm("m_grouped_fp8_gemm_nt_masked", case, case.routing, 64)


def k_grouped(form):
    def build(device, m):
        case = KGrouped(device, form, [512, 0, 128], m, 256)
        return gemm(f"k_grouped_fp8_gemm_{form}_contiguous", case, case.ks_cpu, case.routing, ...)

    return build


def casts(device, m):
    def call(x):
        return (
            utils.per_token_cast_to_fp8(x, False),
            utils.per_token_cast_to_fp8(x, True, 32, True),
            utils.per_channel_cast_to_fp8(x.T, False),
            utils.per_block_cast_to_fp8(x, False),
            utils.per_token_cast_to_fp8_and_transpose(x),
            utils.per_block_cast_to_fp8_and_transpose(x),
        )

    torch.manual_seed(m)
    return call, (torch.randn(m, 640, dtype=torch.bfloat16, device=device),)


def packed_scales(device, m):
    def call(scales, sizes):
        return (
            utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales, sizes),
            utils.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales.T, sizes, [256, 640], 128, 128),
        )

    torch.manual_seed(m)
    return call, (torch.rand(m, 7, device=device), torch.tensor([256, 640], dtype=torch.int32, device=device))


def product(device, m):
    case = Dense(device, m, 256, 640)
    return lambda a, b: dense_ops.product(a, b, torch.bfloat16, None), (case.lhs, case.rhs)


def copies(device, m):
    def call(x, sizes):
        return repack.k_major(x), repack.k_major_groups(x.T, sizes, 128, 128, False, 7)

    torch.manual_seed(m)
    x = torch.randint(100, (m, 896), dtype=torch.uint8, device=device)
    return call, (x, torch.tensor([256, 640], dtype=torch.int32, device=device))


def linear(device, m):
    def call(x, weight, grad):
        y, x_t, _ = passes.forward(x, weight, None, "e4m3", None, None, True, False)
        return y, *passes.backward(grad, weight, None, x_t, 640, x.dtype, weight.dtype)

    torch.manual_seed(m)
    shapes = (m, 640), (256, 640), (m, 256)
    return call, tuple(torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)


def mxfp4(device, m):
    def call(a, codes, scales, d):
        deep_gemm.fp8_gemm_nt(a, deep_gemm.prepare_mxfp4(codes, scales), d)
        return d

    case = Dense(device, m, 256, 640).in_mxfp4()
    return call, (case.lhs, *case.checkpoint, case.d)


def cublaslt(device, m):
    return gemm("cublaslt_gemm_nt", Dense(device, m, 256, 128, operands="bf16", c="in_place"), ...)


def experts(device, m):
    call = moe.layer(device, m)
    return fp8_moe, tuple(call[name] for name in moe.POSITIONAL)


def gated(device, m):
    def call(a, b, d, offsets):
        m_grouped_fp8_gemm_nt_ragged_swiglu(a, b, d, offsets)
        return d

    case = Contiguous(device, "ragged", [100, 0, m - 100], 512, 640)
    d = utils.per_token_cast_to_fp8(torch.zeros(m, 256, device=device), False)
    return call, (case.lhs, case.rhs, d, case.routing)


def bf16_dense(device, m):
    return gemm("bf16_gemm_nt", Dense(device, m, 256, 128, operands="bf16"))


def bf16_masked(device, m):
    case = Masked(device, [m, m, m], m, 64, 128, operands="bf16")
    return gemm("m_grouped_bf16_gemm_nt_masked", case, case.routing, 64)


def bf16_k_grouped(device, m):
    case = KGrouped(device, "tn", [128, 0, 128], m, 64, operands="bf16")
    return gemm("k_grouped_bf16_gemm_tn_contiguous", case, case.ks_cpu, case.routing, ...)


def einsums(device, m):
    def call(per_head, batch_sum):
        deep_gemm.fp8_einsum("bhr,hdr->bhd", *per_head)
        deep_gemm.einsum("bmk,bnk->mn", *batch_sum)
        return per_head[-1], batch_sum[-1]

    cases = (
        PerHead(device, "bhr,hdr->bhd", m, 2, 128, 256, operands="fp8"),
        BatchSum(device, 2, m, 64, 64, dtype=torch.bfloat16),
    )
    return call, tuple((case.lhs, case.rhs, case.d) for case in cases)


def skip_head_mid(device, m):
    case = SkipHeadMid(device, m, 2, (128, 0, 128), 256)  # With no gaps to hold NaN, which opcheck cannot compare.
    return gemm("fp8_gemm_nt_skip_head_mid", case, case.splits)


PROGRAMS = {
    **{build.__name__: build for build in (bf16_dense, bf16_masked, bf16_k_grouped, einsums, skip_head_mid)},
    **{build.__name__: build for build in (experts, gated, mxfp4)},
    **{build.__name__: build for build in (packed_scales, product, copies, cublaslt, linear)},
    **{build.__name__: build for build in (dense, dense_with_epilogue, accumulating, casts)},
    **{build.__name__: build for build in (row_ids, prefix_sums, ragged, masked)},
    "k_grouped_nt": k_grouped("nt"),
    "k_grouped_tn": k_grouped("tn"),
}


@pytest.fixture(autouse=True)
def _one_graph():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def assert_same(results, expected):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert_bitwise_equal(result, wanted)


def mark_rows_dynamic(arguments, m):
    for tensor in tree_leaves(arguments):
        for dim, size in enumerate(getattr(tensor, "shape", ())):
            if size % m == 0:
                torch._dynamo.mark_dynamic(tensor, dim)


def operator_calls(program, device):
    """The operators that tracing would record, with their arguments."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == library.NAMESPACE:
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    call, arguments = PROGRAMS[program](device, ROW_COUNTS[0])
    with Recorder():
        call(*arguments)
    assert calls
    return calls


@pytest.mark.parametrize("program", PROGRAMS)
def test_operators_keep_their_promises(device, program):
    for operator, args in operator_calls(program, device):
        # The schema check cannot compare FP8 tensors, so the bytes of what is only read are compared here.
        written = [arg for arg, formal in zip(args, operator._schema.arguments, strict=False) if formal.is_write]
        read = [arg for arg in args if isinstance(arg, torch.Tensor) and not any(arg is other for other in written)]
        before = [tensor.clone() for tensor in read]
        operator(*args)
        assert_same(read, before)
        checks = ["test_autograd_registration", "test_faketensor"]
        if written:  # This check compares results by value, which torch cannot do for the casts' FP8.
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(operator, args, test_utils=checks)


def test_every_operator_is_covered():
    prefix = f"{library.NAMESPACE}::"
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)}
    # These are compiled in their own test files.
    registered -= {prefix + name for name in ("mqa_logits", "paged_mqa_logits", "tf32_hc_prenorm_gemm", "no_backward")}
    registered = {name for name in registered if not name.startswith(f"{prefix}experts_")}
    assert registered == {operator.name() for program in PROGRAMS for operator, _ in operator_calls(program, "cpu")}


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        *((program, "aot_eager") for program in PROGRAMS),
        pytest.param("accumulating", "inductor", marks=pytest.mark.heavy),
    ],
)
def test_one_graph_gives_eager_bits_for_any_m(device, program, backend):
    compiled = None
    for m in ROW_COUNTS:
        (call, arguments), (_, twins) = (PROGRAMS[program](device, m) for _ in range(2))
        compiled = compiled or torch.compile(call, fullgraph=True, backend=backend)
        mark_rows_dynamic(arguments, m)
        assert_same(compiled(*arguments), call(*twins))
        assert_same(*([x for x in tree_leaves(each) if torch.is_tensor(x)] for each in (arguments, twins)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
def test_a_layer_trains_in_one_graph(device, backend):
    # Inductor would sum a bias's gradient in an order of its own.
    layer = Fp8Linear(256, 640, bias=backend != "inductor", device=device, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for m in (*ROW_COUNTS, 129, 7):
        x = torch.randn(m, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
        grad = x.new_empty(m, 640).normal_()
        torch._dynamo.mark_dynamic(x, 0)
        results = [(y, torch.autograd.grad(y, [x, *layer.parameters()], grad)) for y in (compiled(x), layer(x))]
        assert_same(*results)


def test_both_layers_train_in_one_graph_with_autocast_and_recomputation(device):
    frozen = FrozenFp8Linear(*utils.per_block_cast_to_fp8(torch.randn(640, 256, device=device)))
    layers = torch.nn.Sequential(frozen, Fp8Linear(640, 256, device=device, requantize_weight=False))

    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(layers, x, use_reentrant=False)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    for length in (7, 64, 150):
        x = torch.randn(2, length, 256, device=device, requires_grad=True)
        grad = torch.randn_like(x, dtype=torch.bfloat16)
        torch._dynamo.mark_dynamic(x, 1)
        assert_same(*[(y, torch.autograd.grad(y, [x, *layers.parameters()], grad)) for y in (compiled(x), forward(x))])


def test_a_checkpoint_layer_infers_in_one_graph(device):
    layer = FrozenFp8Linear(*utils.per_block_cast_to_fp8(torch.randn(640, 256, device=device), False))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        for length in (7, 64, 150):
            x = torch.randn(2, length, 256, device=device)
            torch._dynamo.mark_dynamic(x, 1)
            assert_same(compiled(x), layer(x))


def test_registering_again_keeps_the_operator():
    """As happens when a module is reloaded, or the package is imported afresh."""
    spec = importlib.util.find_spec("deep_gemm.ops.quantize")
    again = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(again)
    x = torch.randn(4, 128)
    assert_same(
        torch.compile(again.per_block_cast_to_fp8, fullgraph=True, backend="eager")(x), utils.per_block_cast_to_fp8(x)
    )
