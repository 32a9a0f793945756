"""The optional arguments of the logits, which DeepGEMM's versions and forks order differently.

Their types tell them apart, so every order works.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_gemm.ops.arguments import INTEGERS

DENSE_OPTIONS = {"clean_logits": bool, "max_seqlen_k": int, "logits_dtype": torch.dtype, "schedule_meta": Tensor}
PAGED_OPTIONS = {"clean_logits": bool, "logits_dtype": torch.dtype, "indices": Tensor}


def sort_options(op: str, kinds: dict[str, type], positional: tuple[Any, ...], *keywords: Any) -> list[Any]:
    """The value of each option in `kinds`, or None. `keywords` holds those that came by name, in the same order."""
    if not positional and all(value is None for value in keywords):
        return list(keywords)
    values = dict(zip(kinds, keywords, strict=True))
    for position, value in enumerate(positional):
        if value is None:
            continue
        kind = _kind(value)
        if kind is int and position == 0 and _stands_for_a_flag(op, positional, values):
            kind = bool
        names = [name for name in kinds if kinds[name] is kind]
        if not names:
            raise TypeError(f"{op}: an argument is a {type(value).__name__}, which fits none of {', '.join(kinds)}")
        if values[names[0]] is not None:
            raise TypeError(f"{op}: `{names[0]}` was given twice, as any {kind.__name__} here stands for it")
        values[names[0]] = value
    for name, value in values.items():
        if value is None or type(value) is kinds[name]:
            continue
        if kinds[name] is bool and _kind(value) in (bool, int) and value in (0, 1):
            values[name] = bool(value)
        elif _kind(value) is not kinds[name]:
            raise TypeError(f"{op}: `{name}` is a {type(value).__name__}, but must be a {kinds[name].__name__}")
    return list(values.values())


def _kind(value: object) -> type:
    if isinstance(value, (Tensor, torch.dtype)):
        return Tensor if isinstance(value, Tensor) else torch.dtype
    if isinstance(value, INTEGERS):
        return bool if isinstance(value, bool) else int
    return bool if type(value).__name__ in ("bool", "bool_") else type(value)  # NumPy's.


def _stands_for_a_flag(op: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether an integer in the first place is `clean_logits`, as in one order, or `max_seqlen_k`, as in the other."""
    first, *rest = positional
    if keywords["clean_logits"] is not None or (first != 0 and first != 1):
        return False
    if keywords.get("max_seqlen_k", 0) is not None or (rest and _kind(rest[0]) is int):
        return True
    if first == 1 and not rest:  # 0 is right either way: cleaning changes only what is unspecified.
        raise TypeError(f"{op}: a lone 1 may mean `clean_logits=True` or `max_seqlen_k=1`, so give it by name")
    return False
