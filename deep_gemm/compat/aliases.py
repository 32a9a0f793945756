"""Other names that DeepGEMM and its forks have for our functions."""

from deep_gemm import logits
from deep_gemm.ops.gemm import dense, m_grouped

fp8_m_grouped_gemm_nt_masked = m_grouped.m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped.m_grouped_bf16_gemm_nt_masked

# The dtype of `b` selects its format: see `ops/gemm/raw_fp4.py`. FP4 activations raise NotImplementedError.
fp8_fp4_gemm_nt = fp4_gemm_nt = dense.fp8_gemm_nt
fp8_fp4_gemm_nn = dense.fp8_gemm_nn
fp8_fp4_gemm_tn = dense.fp8_gemm_tn
fp8_fp4_gemm_tt = dense.fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped.m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped.m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped.m_grouped_fp8_gemm_nt_masked
fp8_fp4_mqa_logits = logits.fp8_mqa_logits
fp8_fp4_paged_mqa_logits = logits.fp8_paged_mqa_logits
