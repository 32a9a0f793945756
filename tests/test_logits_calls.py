"""How the MQA logits are called, what they refuse, and what they launch. None of this needs a GPU."""

import re

import numpy as np
import pytest
import torch

from deep_gemm import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
    jit,
)
from deep_gemm.configs import logits as kernels
from deep_gemm.configs.launch import TensorMap
from deep_gemm.errors import InputError
from deep_gemm.ops import logits as logits_operations
from tests.stub_driver import STREAM, fake_hopper
from tests.support.logits import dense_case, paged_case

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

BF16, FP32, HINT = torch.bfloat16, torch.float32, torch.zeros(3, dtype=torch.int32)


def dense(rows=7, count=301, **options):
    return dense_case("cpu", [3] * rows, [40] * rows, count, **options).arguments


def paged(next_n=2, **options):
    return paged_case("cpu", [100, 5, 0], next_n, 130, **options).arguments


def launched(function, *arguments, **keywords):
    with fake_hopper() as driver:
        result = function(*arguments, **keywords)
    (launch,) = driver.launches
    return result, launch


@pytest.mark.parametrize(
    ("options", "keywords", "clean", "columns", "dtype"),
    [
        ((), {}, True, 301, FP32),
        ((False,), {}, False, 301, FP32),
        ((True, 0, BF16), {}, True, 301, BF16),
        ((False, 50, BF16), {}, False, 50, BF16),
        ((50, BF16, HINT), {}, False, 50, BF16),
        ((50, None), {}, False, 50, FP32),
        ((0,), {}, True, 301, FP32),
        ((1, 0), {}, True, 301, FP32),
        ((0, 50), {}, False, 50, FP32),
        ((1,), {"max_seqlen_k": 0}, True, 301, FP32),
        ((1, BF16), {}, False, 1, BF16),
        ((), {"clean_logits": 0}, False, 301, FP32),
        ((np.False_, np.int64(50)), {}, False, 50, FP32),
        ((), {"max_seqlen_k": np.int32(50)}, False, 50, FP32),
        ((), {"max_seqlen_k": 50, "schedule_meta": HINT}, False, 50, FP32),
        ((), {"clean_logits": False, "logits_dtype": BF16}, False, 301, BF16),
    ],
)
def test_every_order_of_dense_options(options, keywords, clean, columns, dtype):
    q, *rest = dense()
    result, launch = launched(fp8_fp4_mqa_logits, (q, None), *rest, *options, **keywords)
    assert (result.shape, result.dtype, launch["cleaners"] > 0) == ((7, columns), dtype, clean)
    assert (launch["output.columns"], launch["output.element_bytes"]) == (columns, dtype.itemsize)
    assert launch["output.pitch"] == result.stride(0) * dtype.itemsize and launch["output.pitch"] % 1024 == 0
    assert result.untyped_storage().nbytes() == 7 * launch["output.pitch"]


@pytest.mark.parametrize(
    ("options", "clean", "dtype"),
    [
        ((), False, FP32),
        ((True, None), True, FP32),
        ((1,), True, FP32),
        ((False, BF16, HINT), False, BF16),
        ((BF16, HINT), False, BF16),
    ],
)
def test_every_order_of_paged_options(options, clean, dtype):
    q, *rest = paged()
    result, launch = launched(fp8_fp4_paged_mqa_logits, [q, None], *rest, *options)
    assert (result.shape, result.dtype, launch["cleaners"] > 0) == ((6, 130), dtype, clean)


def test_a_dense_launch():
    q, (keys, scales), weights, starts, ends = arguments = dense(heads=32, head_dim=64)
    result, launch = launched(fp8_mqa_logits, *arguments, 50)
    config = kernels.dense_config(32, 64)
    assert "mqa_logits" in launch.name and "paged" not in launch.name and "gemm" not in launch.name
    assert (launch.grid, launch.stream, launch.pdl) == ((132, 1, 1), STREAM, True)
    assert launch["queries"][:5] == ("uint8", q.data_ptr(), (64, 224, 1), (64, 14336), (64, 32 * config.rows, 1))
    assert launch["weights"][:5] == ("float32", weights.data_ptr(), (32, 7, 1), (128, 128), (32, config.block_rows, 1))
    assert launch["keys"] == TensorMap("uint8", keys.data_ptr(), (64, 301, 1), (64, 19264), (64, 64, 1), 64, 256)
    assert launch["scales"] == TensorMap("float32", scales.data_ptr(), (301, 1, 1), (1216, 1216), (64, 1, 1))
    source = [launch[f"source.{name}"] for name in ("starts", "ends", "count", "window")]
    assert source == [starts.data_ptr(), ends.data_ptr(), 301, 50]
    assert (launch["output.address"], launch["output.rows"], launch["blocks"]) == (result.data_ptr(), 7, 1)


def test_rows_whose_tiles_would_overflow_the_schedule_take_several_launches():
    rows, count, window = 100_000, 2**24, 256
    q, keys = (torch.empty(shape, dtype=torch.float8_e4m3fn) for shape in ((rows, 16, 32), (count, 32)))
    weights, starts, ends = torch.empty(rows, 16), *torch.empty(2, rows, dtype=torch.int32)
    with fake_hopper() as driver:
        out = fp8_mqa_logits(q, (keys, torch.empty(count)), weights, starts, ends, max_seqlen_k=window)
    first = 0
    for launch in driver.launches:
        assert launch["blocks"] * (count // 64 + 2) < 2**31
        addresses = [launch["queries"].address, launch["weights"].address, launch["output.address"]]
        addresses += [launch["source.starts"], launch["source.ends"]]
        assert addresses == [x[first:].data_ptr() for x in (q, weights, out, starts, ends)]
        first += launch["output.rows"]
    assert first == rows


def test_a_paged_launch():
    _, cache, _, lengths, table, _, _ = arguments = paged(next_n=3, page_keys=32)
    _, launch = launched(fp8_paged_mqa_logits, *arguments[:-1], 1000)
    address, stride = cache.data_ptr(), cache.stride(0)
    assert "paged_mqa_logits" in launch.name
    assert launch["keys"] == TensorMap("uint8", address, (128, 32, 15), (128, stride), (128, 32, 1), 128, 256)
    assert launch["scales"] == TensorMap("float32", address + 4096, (32, 1, 15), (128, stride), (32, 1, 1))
    source = [value for path, value in launch.values.items() if path.startswith("source.")]
    assert source == [lengths.data_ptr(), table.data_ptr(), 8, 5, 15, 32, 160, False]
    assert (launch["output.rows"], launch["blocks"], launch["block_rows"]) == (9, 3, 3)


@pytest.mark.parametrize("head_dim", kernels.HEAD_DIMS)
@pytest.mark.parametrize("heads", kernels.HEADS)
def test_the_driver_accepts_every_shape(heads, head_dim):
    with fake_hopper() as driver:
        fp8_mqa_logits(*dense(heads=heads, head_dim=head_dim))
        for next_n in range(1, kernels.MAX_NEXT_N + 1):
            fp8_paged_mqa_logits(*paged(next_n, heads=heads, head_dim=head_dim))
    assert len(driver.launches) == 9
    for launch in driver.launches:
        assert launch["block_rows"] <= launch["weights"].box[1]
        assert launch.spec in kernels.all_specs()


def off_by_one_byte(tensor):
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q.float(), "`q` has dtype torch.float32"),
        (0, lambda q: q[0], "`q` has shape (64, 128), but must have 3 dimensions"),
        (0, lambda q: q[:, :32], "`q` has strides"),
        (0, lambda q: q[:, :8].contiguous(), "`q` has 8 heads of 128"),
        (0, off_by_one_byte, "`q` starts at"),
        (0, lambda q: (q, HINT), "FP4"),
        (1, lambda kv: (kv[0][:, :64], kv[1]), "`kv[0]` has shape (301, 64), but the heads of `q` need (301, 128)"),
        (1, lambda kv: (kv[0], kv[1][1:]), "`kv[1]` has shape (300,)"),
        (2, lambda weights: weights[1:], "`weights` has shape (6, 64)"),
        (2, lambda weights: weights.to("meta"), "`weights` is on meta"),
        (3, lambda starts: starts.long(), "`cu_seq_len_k_start` has dtype torch.int64"),
        (4, lambda ends: ends[:1].expand(7), "`cu_seq_len_k_end` has strides"),
    ],
)
def test_bad_dense_tensors(index, change, message):
    arguments = dense()
    arguments[index] = change(arguments[index])
    with pytest.raises(InputError, match=re.escape(message)):
        fp8_mqa_logits(*arguments)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q.new_empty(3, 9, 64, 128), "next_n = 9"),
        (1, lambda cache: cache[:, :16], "pages of 16 keys"),
        (1, lambda cache: cache[..., :128], "need (9, 64, 1, 132)"),
        (1, lambda cache: cache[:, ::2], "`kv_cache` has strides"),
        (1, off_by_one_byte, "`kv_cache` starts at"),
        (3, lambda lengths: lengths[:, None], "`context_lens` has shape (3, 1), but `q` needs (3, 2)"),
        (4, lambda table: table[:2], "`block_table` has shape"),
        (4, lambda table: table[:, ::2], "`block_table` has strides"),
        (6, lambda _: -1, "`max_context_len` is -1"),
    ],
)
def test_bad_paged_arguments(index, change, message):
    arguments = paged()
    arguments[index] = change(arguments[index])
    with pytest.raises(InputError, match=re.escape(message)):
        fp8_paged_mqa_logits(*arguments)


@pytest.mark.parametrize(
    ("options", "keywords", "error", "message"),
    [
        ((True, 50), {}, InputError, "`clean_logits` is True"),
        ((1,), {}, TypeError, "a lone 1 may mean"),
        ((-1,), {}, InputError, "`max_seqlen_k` is -1"),
        ((torch.float16,), {}, InputError, "`logits_dtype` is torch.float16"),
        ((50,), {"max_seqlen_k": 50}, TypeError, "`max_seqlen_k` was given twice"),
        ((1.5,), {}, TypeError, "is a float"),
        ((), {"logits_dtype": "bf16"}, TypeError, "`logits_dtype` is a str"),
    ],
)
def test_bad_options(options, keywords, error, message):
    with pytest.raises(error, match=message):
        fp8_mqa_logits(*dense(), *options, **keywords)


def test_bad_metadata_arguments():
    with pytest.raises(InputError, match="`block_kv` is 16"):
        get_paged_mqa_logits_metadata(HINT, 16, 132)
    with pytest.raises(TypeError, match="`context_lens` is list"):
        get_paged_mqa_logits_metadata([1], 64, 132)


def test_torch_compile_keeps_one_graph_for_any_size():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def both(dense_arguments, paged_arguments):
        return fp8_mqa_logits(*dense_arguments), fp8_paged_mqa_logits(*paged_arguments, True, BF16)

    for rows, count in (13, 301), (17, 777):
        cases = dense_case("cpu", [3] * rows, [40] * rows, count), paged_case("cpu", [9] * (rows + 1), 2, count + 1)
        for case, result in zip(cases, both(*(case.arguments for case in cases)), strict=True):
            case.check(result, -torch.inf)
    assert len(graphs) == 1


def test_fake_results_match_real_ones():
    q, (keys, scales), *rest = dense()
    tests = "test_faketensor"
    torch.library.opcheck(logits_operations.dense.operator, (q, keys, scales, *rest, False, 50, BF16), test_utils=tests)
    torch.library.opcheck(logits_operations.paged.operator, (*paged()[:5], 130, True, FP32), test_utils=tests)


_SPREAD = [kernels.dense_config(64, 128).spec, kernels.paged_config(64, 128, 8).spec]


@pytest.mark.parametrize(
    "spec",
    [pytest.param(s, id=s.name, marks=() if s in _SPREAD else pytest.mark.slow) for s in kernels.all_specs()],
)
def test_kernels_compile_with_no_spill_and_no_serialised_mma(spec):
    log = jit.compile_spec(spec).log
    assert "0 bytes stack frame, 0 bytes spill stores" in log
    assert not re.search(r"C75\d\d|warning", log)
