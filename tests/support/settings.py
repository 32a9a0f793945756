"""Changing process-wide settings for the length of a `with` block."""

import contextlib
import os
from unittest import mock

import torch

import deep_gemm


@contextlib.contextmanager
def _changed(setter, value, previous):
    setter(value)
    try:
        yield
    finally:
        setter(previous)


def group_alignment(alignment):
    previous = deep_gemm.get_mk_alignment_for_contiguous_layout()
    return _changed(deep_gemm.set_mk_alignment_for_contiguous_layout, alignment, previous)


def sm_budget(count):
    return _changed(deep_gemm.set_num_sms, count, 0)


def pdl(enabled):
    return _changed(deep_gemm.set_pdl, enabled, deep_gemm.get_pdl())


def compile_mode():
    return _changed(deep_gemm.set_compile_mode, 1, 0)


# The three ways to ask that a row's bits depend on nothing but that row. The debug mode is the same flag as
# `torch.use_deterministic_algorithms`, which takes seconds to import the compiler.
INVARIANCE_SWITCHES = {
    "deep_gemm": lambda: _changed(deep_gemm.use_deterministic_algorithms, True, False),
    "torch": lambda: _changed(torch.set_deterministic_debug_mode, "error", "default"),
    "environment": lambda: mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"),
}
