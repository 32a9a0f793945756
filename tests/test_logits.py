"""The results of the MQA logits, from the reference and from the kernels."""

import contextlib
import random

import pytest
import torch

from deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits, get_paged_mqa_logits_metadata
from deep_gemm.ops import logits as logits_operations
from deep_gemm.runtime import settings
from deep_gemm.testing import assert_bitwise_equal, calc_diff
from tests.support.gpu import captured, launches
from tests.support.logits import FP8, dense_case, integers, paged_case

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

DTYPES = [torch.float32, torch.bfloat16]
SHAPES = [(64, 128), (32, 128), (16, 128), (32, 64), (16, 32)]
LOWEST, HIGHEST = -(2**31), 2**31 - 1
POISON = 2.0**100


@pytest.fixture
def untouched(device, monkeypatch):
    """Gives results poisoned storage with guard rows. Returns what entries that are not cleaned must hold."""
    allocate, guards = logits_operations._empty, []

    def guarded(q, rows, columns, dtype):
        storage = allocate(q, rows + 16, columns, dtype).fill_(POISON)
        guards.extend([storage[:8], storage[-8:], storage[:, columns:]])
        return storage[8:-8]

    monkeypatch.setattr(logits_operations, "_empty", guarded)
    yield POISON if device == "cuda" else -torch.inf
    assert all((guard == POISON).all() for guard in guards)


@contextlib.contextmanager
def sm_budget(count):
    settings.set_num_sms(count)
    try:
        yield
    finally:
        settings.set_num_sms(0)


def random_ranges(rows, count, longest):
    generator = random.Random(rows)
    starts = [generator.randrange(count) for _ in range(rows)]
    return starts, [start + generator.randint(-longest // 8, longest) for start in starts]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "head_dim"), SHAPES)
def test_dense(device, untouched, heads, head_dim, dtype):
    case = dense_case(device, *random_ranges(53, 1101, 700), 1101, heads, head_dim)
    case.check(fp8_mqa_logits(*case.arguments, logits_dtype=dtype), -torch.inf)
    case.check(fp8_mqa_logits(*case.arguments, False, logits_dtype=dtype), untouched)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_columns_counted_from_the_start(device, untouched, dtype):
    case = dense_case(device, *random_ranges(40, 900, 256), 900, window=256)
    case.check(fp8_mqa_logits(*case.arguments, max_seqlen_k=256, logits_dtype=dtype), untouched)


@pytest.mark.parametrize("window", [0, 50, 300])
def test_dense_ranges_are_clamped(device, untouched, window):
    edges = [LOWEST, -70, 0, 63, 64, 130, 131, 500, HIGHEST]
    starts, ends = zip(*((start, end) for start in edges for end in edges), strict=True)
    case = dense_case(device, starts, ends, 131, window=window)
    case.check(fp8_mqa_logits(*case.arguments, window), untouched if window else -torch.inf)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (2, 9000), (3500, 70)])
@pytest.mark.parametrize("sms", [0, 1, 7])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dense_work_is_all_done_however_it_is_shared(device, untouched, rows, count, sms):
    ends = [count * (row + 1) // rows if row // 500 != 2 else 0 for row in range(rows)]
    case = dense_case(device, [end // 3 for end in ends], ends, count)
    with sm_budget(sms):
        case.check(fp8_mqa_logits(*case.arguments), -torch.inf)


def test_dense_takes_views_of_weights_and_scales(device):
    case = dense_case(device, *random_ranges(20, 200, 200), 200)
    q, (keys, scales), weights, starts, ends = case.arguments
    shifted, wide = torch.cat([scales[:1], scales])[1:], weights.repeat(1, 3)
    for view in wide[:, 64:128], weights.T.contiguous().T, torch.cat([weights[:, :1], weights], dim=1)[:, 1:]:
        case.check(fp8_mqa_logits(q, (keys, shifted), view, starts, ends), -torch.inf)


@pytest.mark.parametrize("next_n", range(1, 9))
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_paged(device, untouched, heads, next_n):
    for page_keys, dtype in zip((64, 32), DTYPES[:: 1 if next_n % 2 else -1], strict=True):
        case = paged_case(device, [700, 0, 1, 64, 65, 0, 333, 3], next_n, 700, heads, page_keys=page_keys)
        case.check(fp8_paged_mqa_logits(*case.arguments, dtype), untouched)
        case.check(fp8_paged_mqa_logits(*case.arguments, True, dtype), -torch.inf)


@pytest.mark.parametrize("page_keys", [32, 64])
@pytest.mark.parametrize(("heads", "head_dim"), SHAPES)
def test_paged_with_a_length_for_each_row(device, untouched, heads, head_dim, page_keys):
    lengths = [[0, 0], [10, 470], [129, 130], [400, 2], [LOWEST, HIGHEST]]
    case = paged_case(device, lengths, 2, 470, heads, head_dim, page_keys)
    case.check(fp8_paged_mqa_logits(*case.arguments), untouched)


@pytest.mark.parametrize(
    ("lengths", "page_keys"),
    [([9000, 1, 4100], 64), ([9000, 1, 4100], 32), ([i * 37 % 130 * (i // 100 != 2) for i in range(450)], 64)],
    ids=["long", "long in small pages", "many"],
)
@pytest.mark.parametrize("sms", [0, 1, 7])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_paged_work_is_all_done_however_it_is_shared(device, untouched, lengths, page_keys, sms):
    case = paged_case(device, lengths, 1, max(lengths), page_keys=page_keys)
    with sm_budget(sms):
        case.check(fp8_paged_mqa_logits(*case.arguments, True), -torch.inf)


def test_paged_ignores_metadata_and_indices(device):
    case = paged_case(device, [[300], [0], [77]], 1, 300)
    metadata = get_paged_mqa_logits_metadata(case.arguments[3], 64, 66)
    assert (metadata.shape, metadata.dtype, metadata.device.type) == ((67, 2), torch.int32, device)
    case.arguments[5] = metadata.random_()
    case.check(fp8_paged_mqa_logits(*case.arguments, indices=integers([2, 2, 0], device)))


def test_paged_stays_inside_the_table_and_the_cache(device, untouched):
    case = paged_case(device, [320], 1, 320, page_keys=32)
    table = case.arguments[4] = case.arguments[4][:, :7]
    table[0, 1:5] = integers([-1, 10, LOWEST, HIGHEST], device)
    case.expected[0, 32:160], case.expected[0, 224:] = torch.nan, -torch.inf
    case.check(fp8_paged_mqa_logits(*case.arguments), untouched)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("page_keys", [32, 64])
def test_a_page_outside_the_cache_gives_nan_for_its_live_positions(device, untouched, page_keys, dtype):
    case = paged_case(device, [2000, 2000], 2, 2048, page_keys=page_keys)
    live = case.expected.isfinite()
    for entry in 0, 3, 11, 1999 // page_keys:
        case.arguments[4][0, entry] = -1
        case.expected[:2, entry * page_keys : (entry + 1) * page_keys] = torch.nan
    case.expected[~live] = -torch.inf
    with sm_budget(1):  # Real pages then follow the missing ones through the same stages.
        case.check(fp8_paged_mqa_logits(*case.arguments, dtype), untouched)

    case.arguments[1], case.expected[live] = case.arguments[1][:0], torch.nan
    case.check(fp8_paged_mqa_logits(*case.arguments, dtype), untouched)


def test_nothing_to_do(device):
    q, (keys, scales), weights, starts, ends = dense_case(device, [0, 0], [5, 5], 5).arguments
    assert fp8_mqa_logits(q[:0], (keys, scales), weights[:0], starts[:0], ends[:0]).shape == (0, 5)
    assert fp8_mqa_logits(q, (keys[:0], scales[:0]), weights, starts, ends).shape == (2, 0)

    case = paged_case(device, [0, 0], 2, 100)
    case.check(fp8_paged_mqa_logits(*case.arguments, True), -torch.inf)
    q, cache, weights, lengths, table, _, _ = case.arguments
    case.check(fp8_paged_mqa_logits(q, cache[:0], weights, lengths, table[:, :0], None, 100, True), -torch.inf)
    assert fp8_paged_mqa_logits(q[:0], cache, weights[:0], lengths[:0], table[:0], None, 100).shape == (0, 100)


def test_gaussian_data(device):
    dense = dense_case(device, [0] * 30, [1000] * 30, 1000, exact=False)
    paged = paged_case(device, [[1000, 1000]] * 3, 2, 1000, exact=False)
    assert calc_diff(fp8_mqa_logits(*dense.arguments), dense.expected) < 1e-6
    assert calc_diff(fp8_paged_mqa_logits(*paged.arguments), paged.expected) < 1e-6


@pytest.mark.gpu
def test_bits_do_not_depend_on_the_kernel_or_the_batch():
    q, (keys, scales), weights, starts, ends = dense_case("cuda", [0] * 8, [640] * 8, 640, exact=False).arguments
    dense = fp8_mqa_logits(q, (keys, scales), weights, starts, ends)
    cache = torch.cat([x.view(torch.uint8).view(10, -1) for x in (keys, scales)], dim=1).view(10, 64, 1, 132)
    for next_n in 1, 2, 4, 8:
        table = integers([list(range(10))] * (8 // next_n), "cuda")
        paged = fp8_paged_mqa_logits(
            q.view(-1, next_n, 64, 128), cache, weights, ends.view(-1, next_n), table, None, 640
        )
        assert_bitwise_equal(paged, dense)


@pytest.mark.gpu
def test_a_graph_holds_one_kernel_and_follows_new_lengths():
    case = paged_case("cuda", [500, 500], 1, 500)
    results = []

    def call():
        results.append(fp8_paged_mqa_logits(*case.arguments, True))

    call()
    assert len(launches(call)) == 1
    graph = captured(call)
    case.arguments[3][0], case.expected[0, 70:] = 70, -torch.inf
    graph.replay()
    case.check(results[-1], -torch.inf)


@pytest.mark.gpu
def test_a_call_waits_for_the_one_whose_result_it_reads():
    case = dense_case("cuda", [0] * 256, [64] * 256, 64)
    q, kv, _, starts, ends = case.arguments
    first = fp8_mqa_logits(*case.arguments)
    torch.cuda.synchronize()
    expected = fp8_mqa_logits(q, kv, first, starts, ends)
    results = []

    def chain():
        results.append(fp8_mqa_logits(*case.arguments))
        results.append(fp8_mqa_logits(q, kv, results[0], starts, ends))

    graph = captured(chain)
    results[0].fill_(torch.nan)
    graph.replay()
    assert_bitwise_equal(results[1], expected)


@pytest.mark.gpu
@pytest.mark.heavy
def test_a_result_of_over_four_gigabytes():
    rows, count = 1100, 1 << 20
    tail = dense_case("cuda", [0] * rows, [100] * rows, 100)
    q, (last_keys, last_scales), weights, starts, ends = tail.arguments
    keys, scales = torch.empty(count, 128, dtype=FP8, device="cuda"), torch.ones(count, device="cuda")
    keys[-100:], scales[-100:] = last_keys, last_scales
    result = fp8_mqa_logits(q, (keys, scales), weights, starts + (count - 100), ends + (count - 100))
    tail.check(result[:, -100:])
    assert result[:, :-100].amax() == -torch.inf
