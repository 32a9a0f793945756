"""What the layers ask of the driver."""

import pytest
import torch

import deep_gemm
from deep_gemm.errors import InputError
from deep_gemm.nn import FrozenFp8Linear
from deep_gemm.runtime import plan
from tests.stub_driver import fake_hopper
from tests.test_nn import blocks, problem, step


def count_plans():
    """The cache also holds what each signature allocates."""
    return sum(isinstance(each, plan.Plan) for each in plan.cache.values())


def outputs_of(cast):
    """By side: the data's address and pitch, then the address of the scales and their strides in bytes."""
    fields = "data.address", "data.pitch", "scales.address", "scales.line_stride", "scales.segment_stride"
    found = {side: [cast[f"{side}.{field}"] for field in fields] for side in ("straight", "transposed")}
    return {side: (*values[:3], 4 * values[3], 4 * values[4]) for side, values in found.items() if values[0]}


def operand_of(gemm, name):
    data, scales = gemm[f"loader.{name}"], [gemm[f"scales.{name}.{x}"] for x in ("data", "row_bytes", "block_bytes")]
    return data.address, data.strides[0], *scales


def without_places(launch):
    """All but the addresses, and the pitches that only alignment decides."""
    values = {}
    for path, value in launch.values.items():
        kind = launch.spec.params.leaves[path][1].kind
        if kind == "tensor_map":
            values[path] = value and value._replace(address=0)
        else:
            values[path] = bool(value) if kind == "pointer" else value
    return launch.name, launch.grid, launch.cluster, launch.shared_bytes, values


@pytest.mark.parametrize("m", [128, 1024])
def test_a_step_launches_what_the_public_operations_would(m):
    layer, x, grad = problem("cpu", (m,), requantize_weight=False)
    with fake_hopper() as driver:
        step(layer, x, grad)
        ours = driver.launches
        driver.clear()
        x, weight, bias = x.detach(), layer.weight.detach(), layer.bias.detach()
        x_fp8, x_t = deep_gemm.per_token_cast_to_fp8_and_transpose(x)
        weight_fp8, weight_t = deep_gemm.per_block_cast_to_fp8_and_transpose(weight)
        deep_gemm.fp8_gemm_nt(x_fp8, weight_fp8, torch.empty_like(grad), bias=bias)
        grad_fp8, grad_t = deep_gemm.per_token_cast_to_fp8_and_transpose(grad)
        deep_gemm.fp8_gemm_nt(grad_t, x_t, torch.empty_like(weight), recipe=(1, 1, 128))
        deep_gemm.fp8_gemm_nt(grad_fp8, weight_t, torch.empty_like(x))
        assert [*map(without_places, ours)] == [*map(without_places, driver.launches)]


@pytest.mark.parametrize(("leading", "k", "n"), [((2, 75), 256, 384), ((131,), 100, 57), ((), 640, 256)])
def test_each_gemm_reads_what_the_casts_wrote(leading, k, n):
    layer, x, grad = problem("cpu", leading, k, n)
    with fake_hopper() as driver:
        step(layer, x, grad)
        driver.clear()
        results = step(layer, x, grad)
        assert count_plans() == 2
    of_x, of_weight, forward, of_grad, for_weight, again, for_x = driver.launches
    of_x, of_weight, of_grad, again = map(outputs_of, (of_x, of_weight, of_grad, again))
    assert (list(of_weight), list(again)) == (["straight"], ["transposed"])

    # The cast takes square blocks to run along the columns of its source.
    data, pitch, scales, line, segment = of_weight["straight"]
    products = [
        (forward, of_x["straight"], (data, pitch, scales, segment, line), results[0]),
        (for_x, of_grad["straight"], again["transposed"], results[1]),
        (for_weight, of_grad["transposed"], of_x["transposed"], results[2]),
    ]
    for gemm, a, b, d in products:
        assert (operand_of(gemm, "a"), operand_of(gemm, "b")) == (a, b)
        assert gemm["epilogue.output.d.data"] == d.data_ptr()

    m = x.numel() // k
    passes = (
        [(of_x["straight"], m, k, 1), (of_x["transposed"], k, m, 1), (products[0][2], n, k, 128)],
        [
            (of_grad["straight"], m, n, 1),
            (of_grad["transposed"], n, m, 1),
            (of_x["transposed"], k, m, 1),
            (again["transposed"], k, n, 128),
        ],
    )
    for operands in passes:
        spans = []
        for (data, pitch, scales, row, block), rows, columns, block_rows in operands:
            last_scale = (rows - 1) // block_rows * row + (columns - 1) // 128 * block
            spans += (data, data + (rows - 1) * pitch + columns), (scales, scales + last_scale + 4)
        ends = [end for span in sorted(spans) for end in span]
        assert ends == sorted(ends)


@pytest.mark.parametrize(
    ("trained", "mode", "expected"),
    [
        ("x weight", torch.no_grad, [["straight"], ["straight"]]),
        ("x weight", torch.inference_mode, [["straight"], ["straight"]]),
        ("bias", torch.enable_grad, [["straight"], ["straight"]]),
        ("x", torch.enable_grad, [["straight"], ["straight"], ["straight"], ["transposed"]]),
        ("weight", torch.enable_grad, [["straight", "transposed"], ["straight"], ["transposed"]]),
    ],
)
def test_casts_write_only_what_is_used(trained, mode, expected):
    layer, x, grad = problem("cpu")
    for name, leaf in ("x", x), *layer.named_parameters():
        leaf.requires_grad_(name in trained.split())
    with fake_hopper() as driver, mode():
        if (y := layer(x)).requires_grad:
            y.backward(grad)
    assert [list(outputs_of(launch)) for launch in driver.launches if launch.name.startswith("cast")] == expected


def test_token_counts_and_shapes_in_one_range_share_a_plan():
    layer = FrozenFp8Linear(*blocks(torch.randn(384, 256)))
    shapes = (1, 18), (3, 7), (32,), (2, 2, 5)
    with fake_hopper() as driver:
        results = [layer(torch.ones(*shape, 256, dtype=torch.bfloat16)) for shape in shapes]
        assert count_plans() == 1
    assert [(y.shape[:-1], y.is_contiguous()) for y in results] == [(shape, True) for shape in shapes]
    assert [cast["source.rows"] for cast in driver.launches[::2]] == [18, 21, 32, 20]
    assert [gemm["geometry.m"] for gemm in driver.launches[1::2]] == [18, 21, 32, 20]


def test_a_known_call_follows_the_settings_and_the_device():
    layer, x, _ = problem("cpu", (2048,))
    expected = layer(x)
    with fake_hopper() as driver:
        layer(x)
        deep_gemm.set_num_sms(4)
        layer(x)
    assert driver.launches[2].grid[0] > 4 >= driver.launches[5].grid[0]
    assert torch.equal(layer(x), expected)


def test_a_saved_tensor_that_comes_back_shorter_is_refused():
    layer, x, grad = problem("cpu")
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x[1:] if x.dtype == torch.uint8 else x)
    with fake_hopper() as driver, hooks, pytest.raises(InputError, match="`x_t` has shape .* the forward pass kept"):
        step(layer, x, grad)
    assert len(driver.launches) == 3


def test_frozen_experts_with_rows_that_are_not_aligned_pass_on_a_gradient():
    x = torch.zeros(40, 136, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.zeros(2, 16, 136).to(torch.float8_e4m3fn), torch.ones(2, 1, 2)
    with fake_hopper() as driver:
        y = deep_gemm.nn.fp8_grouped_linear(x, weight, torch.tensor([10, 40], dtype=torch.int32))
        torch.autograd.grad(y, x, torch.zeros_like(y))
    (cast,) = [launch for launch in driver.launches if launch.name == "experts_cast_fp8_weights"]
    assert cast["source.row_stride"] == 144
