"""The settings: compile mode is a thread's, and the rest are the process's. No setter starts CUDA, so forking is safe.

Operations read the module's attributes directly; only the setters write them.
"""

from __future__ import annotations

import operator
import os
import threading

import torch

from deep_gemm.errors import InputError
from deep_gemm.runtime import hardware

DEFAULT_ALIGNMENT = 128
MAX_ALIGNMENT = 65536
DEFAULT_SM_COUNT = 132  # An H100 SXM or H200: what a machine with no GPU reports.

num_sms = 0  # 0 means all.
alignment = DEFAULT_ALIGNMENT
pdl = True


class _ThreadSettings(threading.local):
    compile_only = False


this_thread = _ThreadSettings()

_deterministic = False

# `os.environ.get` is slow to miss, since it raises and catches KeyError; the dict behind it is not.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_torch_is_deterministic = torch._C._get_deterministic_algorithms


def batch_invariant() -> bool:
    """Whether a row's bits must not depend on M. Batch-invariant vLLM and Megatron expect so without telling us."""
    return _deterministic or _torch_is_deterministic() or _environment.get(b"VLLM_BATCH_INVARIANT") == b"1"


def set_num_sms(new_num_sms: int) -> None:
    """Lets kernels use at most this many SMs, odd or even; 0 means all. Fewer than all turns PDL off.

    More than the device has raises here if CUDA has started, and otherwise in the first operation.
    """
    global num_sms
    budget = checked_integer("set_num_sms", new_num_sms, 0, 2**31 - 1)
    gpu = hardware.current_gpu(start_cuda=False)
    if gpu is not None and budget > gpu.sm_count:
        raise InputError(f"set_num_sms was given {budget}, but the {gpu.name} has only {gpu.sm_count} SMs")
    num_sms = budget


def get_num_sms() -> int:
    """The SM budget. If none is set, that is the current GPU's count, and asking starts CUDA; with no GPU, 132."""
    if num_sms:
        return num_sms
    gpu = hardware.current_gpu(start_cuda=True)
    return DEFAULT_SM_COUNT if gpu is None else gpu.sm_count


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns programmatic dependent launch, which lets a kernel set itself up while the last one ends, on or off."""
    global pdl
    pdl = checked_flag("set_pdl", new_enable_pdl)


def get_pdl() -> bool:
    """Whether programmatic dependent launch is on, as it is by default."""
    return pdl


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Declares the multiple that each group of a contiguous layout starts at."""
    global alignment
    alignment = checked_integer("set_mk_alignment_for_contiguous_layout", new_value, 1, MAX_ALIGNMENT)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple that each group of a contiguous layout starts at; 128 by default."""
    return alignment


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1, this thread's GEMMs compile and load their kernels, but leave `d` as it is. Mode 0 is normal.

    Operations that return a new tensor always compute it.
    """
    this_thread.compile_only = checked_integer("set_compile_mode", new_compile_mode, 0, 1) == 1


def get_compile_mode() -> int:
    """1 if this thread's GEMMs only compile, else 0."""
    return int(this_thread.compile_only)


def use_deterministic_algorithms(enabled: bool) -> None:
    """When on, the bits of a row do not depend on M. Off by default."""
    global _deterministic
    _deterministic = checked_flag("use_deterministic_algorithms", enabled)


def get_deterministic_algorithms() -> bool:
    """What `use_deterministic_algorithms` was last given."""
    return _deterministic


def checked_integer(setter: str, value: int, low: int, high: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{setter} was given {value!r}, but needs an integer") from None
    if not low <= value <= high:
        raise InputError(f"{setter} was given {value}, but needs a value from {low} to {high}")
    return value


def checked_flag(setter: str, value: bool) -> bool:
    # Numbers have a truth value of their own; a string such as "false" has only a length.
    if not hasattr(value, "__bool__"):
        raise TypeError(f"{setter} was given {value!r}, but needs a bool")
    return bool(value)
