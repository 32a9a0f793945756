"""DeepGEMM's settings that have no effect here."""

from __future__ import annotations

from deep_gemm.runtime.settings import DEFAULT_ALIGNMENT, checked_flag, checked_integer

_tc_util = 0


def set_tc_util(new_tc_util: int) -> None:
    """Stores a percentage of tensor-core use, which has no effect on Hopper; 0 means 100."""
    global _tc_util
    _tc_util = checked_integer("set_tc_util", new_tc_util, 0, 100)


def get_tc_util() -> int:
    """The percentage that `set_tc_util` stored; 100 by default."""
    return _tc_util or 100


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect, since no dimension is ever compiled in."""
    checked_flag("set_ignore_compile_dims", new_value)


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    """Has no effect, since the cost model picks the tiles. Takes a number or an `(m, n)` pair."""
    pair = new_value if isinstance(new_value, tuple | list) else (new_value, new_value)
    if len(pair) != 2:
        raise TypeError(f"set_block_size_multiple_of was given {new_value!r}, but needs an integer or a pair of them")
    for side in pair:
        checked_integer("set_block_size_multiple_of", side, 1, 2**31 - 1)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment to choose: always 128, since vLLM adopts the answer and then fails on a smaller one."""
    return DEFAULT_ALIGNMENT
