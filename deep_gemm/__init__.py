"""FP8 matrix multiplication for PyTorch on NVIDIA Hopper: a drop-in replacement for DeepGEMM."""

from deep_gemm import _environment
from deep_gemm import activation as activation
from deep_gemm import epilogue as epilogue
from deep_gemm import integrations as integrations
from deep_gemm import nn as nn
from deep_gemm import testing as testing
from deep_gemm import utils as utils
from deep_gemm._version import __version__ as __version__
from deep_gemm.compat.aliases import (
    bf16_m_grouped_gemm_nt_masked,
    fp4_gemm_nt,
    fp8_fp4_gemm_nn,
    fp8_fp4_gemm_nt,
    fp8_fp4_gemm_tn,
    fp8_fp4_gemm_tt,
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_m_grouped_gemm_nt_masked,
    m_grouped_fp4_gemm_nt_contiguous,
    m_grouped_fp4_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nn_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked,
)
from deep_gemm.compat.cublaslt import cublaslt_gemm_nn, cublaslt_gemm_nt, cublaslt_gemm_tn, cublaslt_gemm_tt, einsum
from deep_gemm.compat.logits import (
    fp8_fp4_mqa_logits_legacy,
    get_mqa_logits_metadata_legacy,
    get_paged_mqa_logits_metadata,
)
from deep_gemm.compat.mega_moe import fp8_mega_moe, mega_moe_pre_dispatch_sm90
from deep_gemm.compat.settings import get_tc_util, set_block_size_multiple_of, set_ignore_compile_dims, set_tc_util
from deep_gemm.errors import InputError, JitError
from deep_gemm.jit import JitWarning
from deep_gemm.logits import fp8_mqa_logits, fp8_paged_mqa_logits
from deep_gemm.mxfp4 import Mxfp4Weight, prepare_mxfp4
from deep_gemm.ops.gemm.dense import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_tn,
    fp8_gemm_tt,
)
from deep_gemm.ops.gemm.einsum import fp8_einsum, fp8_gemm_nt_skip_head_mid
from deep_gemm.ops.gemm.k_grouped import (
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
)
from deep_gemm.ops.gemm.m_grouped import (
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_bf16_gemm_nt_ragged,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
    m_grouped_fp8_gemm_nt_ragged,
)
from deep_gemm.ops.gemm.swiglu import (
    fp8_gemm_nt_swiglu,
    m_grouped_fp8_gemm_nt_masked_swiglu,
    m_grouped_fp8_gemm_nt_ragged_swiglu,
)
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.ops.prenorm import tf32_hc_prenorm_gemm
from deep_gemm.runtime.device import ReferenceWarning
from deep_gemm.runtime.settings import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    set_compile_mode,
    set_num_sms,
    set_pdl,
    use_deterministic_algorithms,
)
from deep_gemm.utils import (
    align,
    cast_back_from_fp4,
    cast_back_from_fp8,
    ceil_div,
    ceil_to_ue8m0,
    get_k_alignment_for_contiguous_layout,
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor,
    get_theoretical_mk_alignment_for_contiguous_layout,
    get_tma_aligned_size,
    pack_ue8m0_to_int,
    per_block_cast_to_fp8,
    per_block_cast_to_fp8_and_transpose,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp4,
    per_token_cast_to_fp8,
    per_token_cast_to_fp8_and_transpose,
    set_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout,
    transpose_packed_fp4,
    unpack_ue8m0_from_int,
)

__all__ = [
    # GEMMs
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_bf16_gemm_nt_ragged",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_ragged",
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "fp8_gemm_nt_swiglu",
    "m_grouped_fp8_gemm_nt_masked_swiglu",
    "m_grouped_fp8_gemm_nt_ragged_swiglu",
    "einsum",
    "fp8_einsum",
    "fp8_gemm_nt_skip_head_mid",
    # Other operations
    "fp8_moe",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "tf32_hc_prenorm_gemm",
    # Casts and layouts
    "Mxfp4Weight",
    "prepare_mxfp4",
    "align",
    "ceil_div",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_block_cast_to_fp8_and_transpose",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "per_token_cast_to_fp8_and_transpose",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    # Settings
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "set_compile_mode",
    "set_num_sms",
    "set_pdl",
    "use_deterministic_algorithms",
    # Errors and warnings
    "InputError",
    "JitError",
    "JitWarning",
    "ReferenceWarning",
    # For programs written for DeepGEMM
    "bf16_m_grouped_gemm_nt_masked",
    "fp4_gemm_nt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp8_fp4_mqa_logits_legacy",
    "get_mqa_logits_metadata_legacy",
    "get_paged_mqa_logits_metadata",
    "fp8_mega_moe",
    "mega_moe_pre_dispatch_sm90",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_tc_util",
]

_environment.apply_build_defaults()
