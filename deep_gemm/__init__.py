"""FP8 matrix multiplication for PyTorch on NVIDIA Hopper: a drop-in replacement for DeepGEMM."""

# ruff: noqa: F401

from deep_gemm import _environment, epilogue, jit_kernels, nn, testing, utils
from deep_gemm._version import __version__
from deep_gemm.errors import InputError, JitError
from deep_gemm.jit import JitWarning
from deep_gemm.ops.bf16 import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_bf16_gemm_nt_ragged,
)
from deep_gemm.ops.cublaslt import cublaslt_gemm_nn, cublaslt_gemm_nt, cublaslt_gemm_tn, cublaslt_gemm_tt
from deep_gemm.ops.dense import fp8_gemm_nn, fp8_gemm_nt, fp8_gemm_tn, fp8_gemm_tt
from deep_gemm.ops.einsum import einsum, fp8_einsum, fp8_gemm_nt_skip_head_mid
from deep_gemm.ops.logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from deep_gemm.ops.m_grouped import m_grouped_fp8_gemm_nt_masked, m_grouped_fp8_gemm_nt_ragged
from deep_gemm.ops.moe import fp8_moe
from deep_gemm.ops.old_names import (
    bf16_m_grouped_gemm_nt_masked,
    fp4_gemm_nt,
    fp8_fp4_gemm_nn,
    fp8_fp4_gemm_nt,
    fp8_fp4_gemm_tn,
    fp8_fp4_gemm_tt,
    fp8_m_grouped_gemm_nt_masked,
    gemm_fp8_fp8_bf16_nt,
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
    k_grouped_wgrad_gemm_fp8_fp8_fp32_nt,
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_fp4_gemm_nt_contiguous,
    m_grouped_fp4_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nn_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_gemm_fp8_fp8_bf16_nt_contiguous,
    m_grouped_gemm_fp8_fp8_bf16_nt_masked,
    wgrad_gemm_fp8_fp8_fp32_nt,
)
from deep_gemm.ops.prenorm import tf32_hc_prenorm_gemm
from deep_gemm.ops.swiglu import (
    fp8_gemm_nt_swiglu,
    m_grouped_fp8_gemm_nt_masked_swiglu,
    m_grouped_fp8_gemm_nt_ragged_swiglu,
)
from deep_gemm.runtime.device import ReferenceWarning
from deep_gemm.runtime.settings import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_compile_mode,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    use_deterministic_algorithms,
)
from deep_gemm.utils import *  # noqa: F403

_environment.apply_build_defaults()
