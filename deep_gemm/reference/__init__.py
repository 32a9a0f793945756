"""Each operation in plain PyTorch: what CPU tensors run, and the definition of what the kernels compute.

The callers in `deep_gemm.ops` have already checked the arguments. Tensors may have any strides and be on any device.
"""
