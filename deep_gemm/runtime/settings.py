"""Process-wide settings. No setter starts CUDA, so a program may set them and then fork.

Operations read the module's attributes directly; only the setters write them.
"""

from __future__ import annotations

import operator
import os
import threading
from typing import Any

import torch

from deep_gemm.errors import InputError
from deep_gemm.runtime import hardware

DEFAULT_ALIGNMENT = 128
MAX_ALIGNMENT = 65536
DEFAULT_SM_COUNT = 132  # An H100 SXM or H200: what a machine with no GPU reports.

# Some programs change these two around every call, so they go in the keys of plan caches rather than emptying them.
num_sms = 0  # 0 means all.
alignment = DEFAULT_ALIGNMENT

# Changing this empties the plan caches.
pdl = True


class _ThreadSettings(threading.local):
    compile_only = False


this_thread = _ThreadSettings()

_tc_util = 0
_deterministic = False
_plan_caches: list[dict[Any, Any]] = []

# `os.environ.get` is slow to miss, since it raises and catches KeyError; the dict behind it is not.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_torch_is_deterministic = torch._C._get_deterministic_algorithms


def plan_cache() -> dict[Any, Any]:
    """A new dict that is emptied whenever `set_pdl` makes its plans stale.

    Keys must hold `num_sms`, `alignment` and `batch_invariant()` themselves, where the plan depends on them.
    """
    cache: dict[Any, Any] = {}
    _plan_caches.append(cache)
    return cache


def forget_plans() -> None:
    """Empties every `plan_cache()`. The kernels stay loaded."""
    for cache in _plan_caches:
        cache.clear()


def batch_invariant() -> bool:
    """Whether a row's bits must not depend on M. Batch-invariant vLLM and Megatron expect so without telling us."""
    return _deterministic or _torch_is_deterministic() or _environment.get(b"VLLM_BATCH_INVARIANT") == b"1"


def set_num_sms(new_num_sms: int) -> None:
    """Lets kernels use at most this many SMs, odd or even; 0 means all.

    More than the device has raises here if CUDA has started, and otherwise in the first operation.
    """
    global num_sms
    budget = _integer("set_num_sms", new_num_sms, 0, 2**31 - 1)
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
    old, pdl = pdl, _flag("set_pdl", new_enable_pdl)
    if pdl != old:
        forget_plans()


def get_pdl() -> bool:
    """Whether programmatic dependent launch is on, as it is by default."""
    return pdl


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Declares the multiple that each group of a contiguous layout starts at."""
    global alignment
    alignment = _integer("set_mk_alignment_for_contiguous_layout", new_value, 1, MAX_ALIGNMENT)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple that each group of a contiguous layout starts at; 128 by default."""
    return alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment to choose: always 128, since vLLM adopts the answer and then fails on a smaller one."""
    return DEFAULT_ALIGNMENT


def set_tc_util(new_tc_util: int) -> None:
    """Stores a percentage of tensor-core use, which has no effect on Hopper; 0 means 100."""
    global _tc_util
    _tc_util = _integer("set_tc_util", new_tc_util, 0, 100)


def get_tc_util() -> int:
    """The percentage that `set_tc_util` stored; 100 by default."""
    return _tc_util or 100


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect, since no dimension is ever compiled in."""
    _flag("set_ignore_compile_dims", new_value)


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    """Has no effect, since the cost model picks the tiles. Takes a number or an `(m, n)` pair."""
    pair = new_value if isinstance(new_value, tuple | list) else (new_value, new_value)
    if len(pair) != 2:
        raise TypeError(f"set_block_size_multiple_of was given {new_value!r}, but needs an integer or a pair of them")
    for side in pair:
        _integer("set_block_size_multiple_of", side, 1, 2**31 - 1)


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1, this thread's GEMMs compile and load their kernels, but leave `d` as it is. Mode 0 is normal.

    Operations that return a new tensor always compute it.
    """
    this_thread.compile_only = _integer("set_compile_mode", new_compile_mode, 0, 1) == 1


def get_compile_mode() -> int:
    """1 if this thread's GEMMs only compile, else 0."""
    return int(this_thread.compile_only)


def use_deterministic_algorithms(enabled: bool) -> None:
    """When on, the bits of a row do not depend on M. Off by default."""
    global _deterministic
    _deterministic = _flag("use_deterministic_algorithms", enabled)


def get_deterministic_algorithms() -> bool:
    """What `use_deterministic_algorithms` was last given."""
    return _deterministic


def _integer(setter: str, value: int, low: int, high: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{setter} was given {value!r}, but needs an integer") from None
    if not low <= value <= high:
        raise InputError(f"{setter} was given {value}, but needs a value from {low} to {high}")
    return value


def _flag(setter: str, value: bool) -> bool:
    # Numbers have a truth value of their own; a string such as "false" has only a length.
    if not hasattr(value, "__bool__"):
        raise TypeError(f"{setter} was given {value!r}, but needs a bool")
    return bool(value)
