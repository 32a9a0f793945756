"""What `python -m deep_gemm bench` runs: a case becomes a problem, which is checked and timed into a result.

The package is not called `bench`, because existing programs expect a function of that name in `deep_gemm`.
"""
