"""What exists only so that programs written for DeepGEMM run unchanged. Import these names from `deep_gemm`."""
