"""A bad call says which argument is wrong, what came and what was expected. It writes nothing and breaks nothing."""

import copy

import pytest
import torch

import deep_gemm
from deep_gemm.errors import InputError
from tests.support.cases import FAMILIES, Contiguous, Dense, KGrouped, Masked
from tests.support.checks import assert_same_bits
from tests.support.tensors import bits, laid_out, storage_bytes


def refusal(case, error=InputError, changes=None, **options):
    """The message for a call with some attributes changed, made between two good calls: a warm plan hides no check."""
    case.run()
    case.reset()
    before = storage_bytes(case.d).clone()
    bad = copy.copy(case)
    for name, change in (changes or {}).items():
        setattr(bad, name, change(getattr(case, name)))
    with pytest.raises(error) as raised:
        bad.launch(**options)
    assert_same_bits(storage_bytes(case.d), before)
    case.run()
    return str(raised.value)


def assert_mentions(message, *words):
    missing = [word for word in words if word not in message]
    assert not missing, f"{missing} not in: {message}"


def test_input_error_is_what_existing_programs_catch():
    assert issubclass(InputError, ValueError)
    assert issubclass(InputError, RuntimeError)


DENSE_FAULTS = {
    "k_differs": ("b", lambda b: b[:, :496], ["`b`", "496", "512"]),
    "a_is_3d": ("a", lambda a: a[None], ["`a`"]),
    "a_is_bf16": ("a", lambda a: a.bfloat16(), ["`a`", "bfloat16", "float8_e4m3fn"]),
    "b_is_e5m2": ("b", lambda b: b.view(torch.float8_e5m2), ["`b`", "float8_e5m2", "float8_e4m3fn"]),
    "scale_a_lacks_a_row": ("scale_a", lambda s: s[:-1], ["scales of `a`", "(39, 4)", "(40, 4)"]),
    "scale_a_is_transposed": ("scale_a", lambda s: s.T, ["scales of `a`", "(4, 40)", "(40, 4)"]),
    "scale_b_lacks_a_block": ("scale_b", lambda s: s[:, :3], ["scales of `b`", "(3, 3)", "(3, 4)"]),
    "scale_a_is_integer": ("scale_a", lambda s: s.short(), ["scales of `a`", "int16", "float32"]),
    "scale_b_is_fp64": ("scale_b", lambda s: s.double(), ["scales of `b`", "float64", "float32"]),
    "d_lacks_a_row": ("d", lambda d: d[:-1], ["`d`", "39", "40"]),
    "d_is_narrow": ("d", lambda d: d[:, :256], ["`d`", "256", "264"]),
    "d_is_integer": ("d", lambda d: bits(d), ["`d`", "int16", "bfloat16"]),
    "d_is_column_major": ("d", lambda d: laid_out(d, "column_major"), ["`d`", "stride"]),
    "d_has_overlapping_rows": ("d", lambda d: d[:1].expand(40, 264), ["`d`", "stride"]),
    "c_lacks_a_row": ("addend", lambda c: c[:-1], ["`c`", "39", "40"]),
    "c_has_another_dtype": ("addend", lambda c: c.float(), ["`c`", "float32", "bfloat16"]),
    "bias_is_short": ("bias", lambda bias: bias[:-1], ["`bias`", "263", "264"]),
    "bias_is_2d": ("bias", lambda bias: bias.expand(40, 264), ["`bias`", "264"]),
    "bias_is_fp64": ("bias", lambda bias: bias.double(), ["`bias`", "float64"]),
}


@pytest.mark.parametrize("fault", DENSE_FAULTS)
def test_dense_tensors(device, fault):
    name, change, words = DENSE_FAULTS[fault]
    case = Dense(device, 40, 264, 512, c="separate", bias=torch.float32)
    assert_mentions(refusal(case, changes={name: change}), "fp8_gemm_nt", *words)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": (1, 64, 128)},
        {"recipe": (1, 128, 128), "recipe_a": (1, 128), "recipe_b": (128, 128)},
        {"recipe_a": (1, 128)},
        {"recipe_b": (128, 128)},
    ],
    ids=["unknown", "both_kinds", "only_a", "only_b"],
)
def test_recipes(device, options):
    assert_mentions(refusal(Dense(device, 40, 264, 512), **options), "recipe")


@pytest.mark.parametrize("recipe", [(1, 128), 128, (1.0, 128.0, 128.0)], ids=str)
def test_recipe_is_three_integers(device, recipe):
    error = InputError if recipe == (1, 128) else TypeError  # Its type is right.
    assert_mentions(refusal(Dense(device, 40, 264, 512), error, recipe=recipe), "`recipe`", str(recipe))


def test_scales_must_fit_the_recipe(device):
    assert_mentions(refusal(Dense(device, 40, 264, 512), recipe=(1, 1, 128)), "scales of `b`", "(3, 4)", "(264, 4)")


@pytest.mark.parametrize("name", ["a", "scale_a", "b", "scale_b", "d", "addend", "bias", "alpha"])
def test_wrong_python_types(device, name):
    case = Dense(device, 2, 8, 128, c="separate", bias=torch.float32, alpha=2.0)
    assert_mentions(refusal(case, TypeError, {name: lambda _: "text"}), "str")


@pytest.mark.parametrize("name", ["a", "b"])
def test_operand_without_its_scales(device, name):
    """A tensor with two rows would unpack as a pair."""
    case = Dense(device, 2, 2, 128)
    with pytest.raises(TypeError, match=f"`{name}`"):
        deep_gemm.fp8_gemm_nt(**{"a": case.lhs, "b": case.rhs, "d": case.d, name: getattr(case, name)})


@pytest.mark.parametrize("family", ["many_rows", "row_ids", "masked"])
def test_fp4_activations_are_refused(device, family):
    changes = {"a": lambda a: bits(a)[..., ::2].contiguous()}
    assert_mentions(refusal(FAMILIES[family](device), NotImplementedError, changes), "`a`", "FP4")


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_one_tensor_on_the_cpu(family):
    case = FAMILIES[family]("cuda")
    arguments = {"scale_a": "`a`", "b": "`b`", "scale_b": "`b`", "addend": "`c`", "bias": "`bias`", "d": "`d`"}
    for name in sorted({*case.input_names, "d"}):
        message = refusal(case, changes={name: torch.Tensor.cpu})
        assert_mentions(message, arguments.get(name, "`"), "cpu", "cuda")


GROUPED = {
    "row_ids": (lambda device: Contiguous(device, "row_ids", [40, 0, 9], 264, 512), "`grouped_layout`"),
    "prefix_sums": (lambda device: Contiguous(device, "prefix_sums", [40, 0, 9], 264, 512), "`grouped_layout`"),
    "ragged": (lambda device: Contiguous(device, "ragged", [40, 0, 9], 264, 512), "`offsets`"),
    "masked": (lambda device: Masked(device, [40, 0, 9], 40, 264, 512), "`masked_m`"),
    "k_grouped_nt": (lambda device: KGrouped(device, "nt", [256, 0, 128], 40, 264), "`grouped_layout`"),
    "k_grouped_tn": (lambda device: KGrouped(device, "tn", [256, 0, 128], 40, 264), "`grouped_layout`"),
}


@pytest.mark.parametrize("family", GROUPED)
def test_routing_tensor(device, family):
    build, argument = GROUPED[family]
    case = build(device)
    assert_mentions(refusal(case, changes={"routing": torch.Tensor.long}), argument, "int64", "int32")
    assert_mentions(refusal(case, changes={"routing": lambda r: r[:-1]}), argument, str(len(case.routing)))
    assert_mentions(refusal(case, changes={"routing": lambda r: laid_out(r, "scattered")}), argument)
    assert_mentions(refusal(case, TypeError, {"routing": torch.Tensor.tolist}), argument, "list")


@pytest.mark.parametrize("family", GROUPED)
@pytest.mark.parametrize(
    ("name", "argument"), [("scale_a", "scales of `a`"), ("b", "`b`"), ("scale_b", "scales of `b`"), ("d", "`")]
)
@pytest.mark.parametrize("dim", [0, -1])
def test_grouped_shapes_must_agree(device, family, name, argument, dim):
    changes = {name: lambda tensor: tensor.narrow(dim, 0, tensor.shape[dim] - 1)}
    assert_mentions(refusal(GROUPED[family][0](device), changes=changes), argument)


@pytest.mark.parametrize(
    ("ks_cpu", "word"),
    [([256, 128], "`ks_cpu`"), ([512, -128, 0], "`ks_cpu`"), ([256, 128, 128], "512")],
    ids=["too_few", "negative", "more_than_the_data"],
)
@pytest.mark.parametrize("form", ["nt", "tn"])
def test_host_sizes_must_fit(device, form, ks_cpu, word):
    case = KGrouped(device, form, [256, 0, 128], 40, 264)
    assert_mentions(refusal(case, changes={"ks_cpu": lambda _: ks_cpu}), word)


@pytest.mark.parametrize(
    "options", [{"use_psum_layout": True}, {"recipe": (1, 1, 32)}, {"recipe": (1, 128, 128)}], ids=str
)
def test_k_grouped_nt_has_one_layout_and_one_recipe(device, options):
    assert_mentions(refusal(KGrouped(device, "nt", [256, 128], 40, 264), **options), *options)


@pytest.mark.parametrize(
    ("size", "dtype"), [(3, torch.int32), (10, torch.int64)], ids=["too_short_for_any_block_m", "int64"]
)
def test_overlap_signal(device, size, dtype):
    signal = torch.zeros(size, dtype=dtype, device=device)
    message = refusal(Masked(device, [300, 3], 300, 264, 256), enable_overlap=True, signal=signal)
    assert_mentions(message, "`signal`")


def test_overlap_needs_a_signal(device):
    message = refusal(Masked(device, [100, 3], 128, 264, 256), (InputError, TypeError), enable_overlap=True)
    assert_mentions(message, "`signal`")
