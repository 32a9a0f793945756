"""The names that existing programs import, probe for, pass as keywords, and look for in profiles."""

import importlib
import inspect
import re

import pytest
import torch

import deep_gemm
from deep_gemm.configs import catalog
from deep_gemm.testing import bench_kineto
from tests.support.cases import FAMILIES, BatchSum, Dense

LAYOUTS = ("nt", "nn", "tn", "tt")
OPTIONS = "recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast"
PSUM = "use_psum_layout ensure_zero_padding"
CAST = "x use_ue8m0 gran_k"

# Each function's leading parameters, in order.
MATH = {
    "ceil_div": "x y",
    "align": "x y",
    "ceil_to_ue8m0": "x",
    "pack_ue8m0_to_int": "x",
    "unpack_ue8m0_from_int": "packed_sf",
    "per_token_cast_to_fp8": f"{CAST} use_packed_ue8m0",
    "per_channel_cast_to_fp8": CAST,
    "per_block_cast_to_fp8": CAST,
    "per_custom_dims_cast_to_fp8": "x dims use_ue8m0",
    "per_token_cast_to_fp4": f"{CAST} use_packed_ue8m0",
    "cast_back_from_fp4": "packed sf gran_k use_packed_ue8m0",
    "cast_back_from_fp8": "",
    "transpose_packed_fp4": "a",
}
LAYOUT = {
    "get_tma_aligned_size": "x element_size",
    "get_mn_major_tma_aligned_tensor": "sf",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": "sf psum_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor": (
        "sf grouped_layout ks_cpu gran_k k_alignment use_psum_layout"
    ),
    "get_theoretical_mk_alignment_for_contiguous_layout": "expected_m num_groups",
    **{f"{verb}_alignment_for_contiguous_layout": "" for verb in ("set_mk", "get_mk", "get_m", "get_k")},
}
TIMING = {
    "calc_diff": "x y",
    "bench": "fn num_warmups num_tests high_precision",
    "bench_kineto": (
        "fn kernel_names num_tests suppress_kineto_output trace_path flush_l2 with_multiple_kernels barrier"
    ),
}
TESTING = {
    "count_bytes": "tensors",
    "assert_bitwise_equal": "x y label",
    "get_arch_major": "",
    "test_filter": "condition",
    "ignore_env": "name condition",
}
FP8_GEMMS = {
    **{f"fp8_gemm_{layout}": f"a b d c {OPTIONS} alpha epilogue" for layout in LAYOUTS},
    "m_grouped_fp8_gemm_nt_contiguous": f"a b d grouped_layout {OPTIONS} {PSUM} expected_m_for_psum_layout epilogue",
    "m_grouped_fp8_gemm_nn_contiguous": f"a b d grouped_layout {OPTIONS} {PSUM} epilogue",
    "m_grouped_fp8_gemm_nt_masked": f"a b d masked_m expected_m {OPTIONS} epilogue max_block_n enable_overlap signal",
}
K_GROUPED = "a b d ks_cpu grouped_layout c"
MQA = "q kv weights cu_seq_len_k_start cu_seq_len_k_end"
PAGED = "q kv_cache weights context_lens block_table schedule_meta max_context_len"
OPERATIONS = {
    **FP8_GEMMS,
    **{name.replace("fp8", "fp8_fp4"): parameters for name, parameters in FP8_GEMMS.items()},
    **{f"bf16_gemm_{layout}": "a b d c compiled_dims alpha epilogue" for layout in LAYOUTS},
    **{f"cublaslt_gemm_{layout}": "a b d c" for layout in LAYOUTS},
    "k_grouped_fp8_gemm_nt_contiguous": f"{K_GROUPED} recipe compiled_dims use_psum_layout epilogue",
    "k_grouped_fp8_gemm_tn_contiguous": f"{K_GROUPED} recipe compiled_dims use_psum_layout epilogue",
    "k_grouped_bf16_gemm_tn_contiguous": f"{K_GROUPED} compiled_dims use_psum_layout epilogue",
    "m_grouped_bf16_gemm_nt_contiguous": (
        f"a b d grouped_layout compiled_dims {PSUM} expected_m_for_psum_layout epilogue"
    ),
    "m_grouped_bf16_gemm_nn_contiguous": f"a b d grouped_layout compiled_dims {PSUM} epilogue",
    "m_grouped_bf16_gemm_nt_masked": "a b d masked_m expected_m compiled_dims epilogue",
    "fp8_gemm_nt_skip_head_mid": "a b d head_splits recipe compiled_dims disable_ue8m0_cast",
    "einsum": "expr a b d c use_cublaslt epilogue",
    "fp8_einsum": "expr a b d c recipe",
    "fp8_mqa_logits": MQA,
    "fp8_paged_mqa_logits": PAGED,
    "fp8_fp4_mqa_logits": MQA,
    "fp8_fp4_paged_mqa_logits": PAGED,
    "fp8_fp4_mqa_logits_legacy": "q kv weights",
    "get_mqa_logits_metadata_legacy": "cu_seq_len_k_start cu_seq_len_k_end",
    "get_paged_mqa_logits_metadata": "context_lens block_kv num_sms indices",
    "tf32_hc_prenorm_gemm": "a b d sqr_sum num_splits",
    "transform_sf_into_required_layout": "sf mn k recipe num_groups is_sfa disable_ue8m0_cast psum_layout",
}
ALIASES = {
    **{f"{kind}_m_grouped_gemm_nt_masked": "a b d masked_m expected_m" for kind in ("fp8", "bf16")},
    **dict.fromkeys(["fp4_gemm_nt", "m_grouped_fp4_gemm_nt_contiguous", "m_grouped_fp4_gemm_nt_masked"], "a b d"),
}
SETTINGS = dict.fromkeys(
    [
        *(f"{verb}_{name}" for verb in ("set", "get") for name in ("num_sms", "pdl", "tc_util", "compile_mode")),
        *(f"{verb}_deterministic_algorithms" for verb in ("use", "get")),
        "set_ignore_compile_dims",
        "set_block_size_multiple_of",
    ],
    "",
)
MEGA_MOE = ["fp8_mega_moe", "mega_moe_pre_dispatch_sm90"]
MODULES = {
    "deep_gemm": OPERATIONS | ALIASES | SETTINGS | MATH | LAYOUT,
    "deep_gemm.utils": MATH | LAYOUT,
    "deep_gemm.utils.math": MATH,
    "deep_gemm.utils.layout": LAYOUT,
    "deep_gemm.testing": TIMING | TESTING,
    "deep_gemm.epilogue": {"Identity": "", "Alpha": "alpha"},
}


@pytest.mark.parametrize("path", MODULES)
def test_every_name_exists_with_its_parameters(path):
    module, expected = importlib.import_module(path), MODULES[path]
    assert [name for name in expected if not hasattr(module, name)] == []
    for name, parameters in expected.items():
        leading = list(inspect.signature(getattr(module, name)).parameters)[: len(parameters.split())]
        assert leading == parameters.split(), name


def test_what_programs_probe_for_and_we_lack_is_absent():
    found = [name for name in dir(deep_gemm) if re.search("mega|sparse_mqa_logits|destroy_localizer", name)]
    assert found == MEGA_MOE


@pytest.mark.parametrize("name", MEGA_MOE)
def test_what_sglang_would_silently_do_without_raises(name):
    with pytest.raises(NotImplementedError, match=f"{name}: .*--moe-a2a-backend"):
        getattr(deep_gemm, name)(torch.ones(1), recipe=None)


def test_a_star_import_brings_every_public_name_and_no_module():
    names = {"nn": torch.nn}
    exec("from deep_gemm import *", names)
    assert {name: value for name, value in names.items() if inspect.ismodule(value)} == {"nn": torch.nn}
    assert set(MODULES["deep_gemm"]) <= set(names)


def test_operations_are_plain_typed_functions():
    for name in OPERATIONS:
        function = getattr(deep_gemm, name)
        assert f"def {function.__name__}(" in inspect.getsource(function)
        assert set(function.__annotations__) == {*inspect.signature(function).parameters, "return"}


def test_the_forms_of_deepgemm_before_2_3_are_gone():
    """Two of them could only guess what their arguments meant."""
    pattern = "fp8_fp8|col_major|jit_kernels|^bench$|kineto|calc_diff"
    assert [name for name in (*vars(deep_gemm), *vars(deep_gemm.utils)) if re.search(pattern, name)] in (
        [],
        ["benchmark"],
    )
    with pytest.raises(TypeError, match="`recipe_a` is '1,32'"):
        Dense("cpu", 8, 128, 128).launch(recipe_a="1,32")


def test_the_forks_keep_their_operator_namespace():
    assert [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("deep_gemm::")] == []


def test_only_gemm_kernels_have_gemm_in_their_names():
    """Benchmarks pick a call's kernel by that word, and fail if a helper kernel has it too."""
    names = [spec.name for spec in catalog.all_specs() if "gemm" in spec.name]
    prefixes = "fp8_gemm_", "bf16_gemm_", "bmn_bnk_mn_gemm_impl", "tf32_hc_prenorm_gemm"
    assert {next((prefix for prefix in prefixes if name.startswith(prefix)), name) for name in names} == {*prefixes}


def profiled(call, name):
    """Raises if several kernels match."""
    return bench_kineto(call, name, num_tests=2, flush_l2=False)


@pytest.mark.gpu
@pytest.mark.heavy  # The profiler and compute-sanitizer exclude each other.
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("k_grouped_nt", "gemm_"),
        ("bf16_few_rows", "bf16_gemm"),
        ("bf16_k_grouped", "bf16_gemm"),
        ("per_head", "gemm"),
    ],
)
def test_exactly_one_kernel_of_a_call_has_the_expected_name(family, name):
    assert profiled(FAMILIES[family]("cuda").launch, name) > 0


@pytest.mark.gpu
@pytest.mark.heavy
def test_the_other_kernels_have_their_expected_names():
    bf16, fp8 = Dense("cuda", 512, 2048, 1024, operands="bf16"), Dense("cuda", 512, 2048, 1024)
    for case, d in ((bf16, bf16.d), (bf16, bf16.d.float()), (fp8, fp8.d)):
        assert profiled(lambda case=case, d=d: deep_gemm.cublaslt_gemm_nt(case.a, case.b, d), "nvjet") > 0
    assert profiled(BatchSum("cuda", 3, 64, 128, 64).launch, "bmn_bnk_mn_gemm_impl") > 0
    pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
    assert profiled(lambda: pack(fp8.scale_a), "pack_fp32_into_ue8m0") > 0
