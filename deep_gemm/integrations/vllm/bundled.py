"""Gives vLLM back its bundled DeepGEMM, which it drops as soon as any `deep_gemm` can be imported.

vLLM looks for the library once and keeps the answer. So we make it look again, and choose what it finds that one time.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import deep_gemm

_LEFT_TO_THEM = re.compile("mega|fp4_gemm")  # We refuse these, or some of the formats that they take.


def step_aside() -> None:
    """Leaves vLLM as if this package were not installed. Other code can still import it."""
    _look_again(None)


def share() -> None:
    """Makes vLLM call our functions, and the bundled ones where we have none, as for its multi-GPU "mega" kernels."""
    theirs = _look_again(None)
    _look_again(deep_gemm if theirs is None else _merged(theirs))


def _merged(theirs: ModuleType) -> ModuleType:
    merged = ModuleType(theirs.__name__)  # vLLM imports submodules by this name.
    vars(merged).update(vars(theirs))
    for name in deep_gemm.__all__:
        if name.startswith("set_") and hasattr(theirs, name):
            setattr(merged, name, _both(getattr(deep_gemm, name), getattr(theirs, name)))
        elif not _LEFT_TO_THEM.search(name):
            setattr(merged, name, getattr(deep_gemm, name))
    return merged


def _both(*setters: Callable[..., None]) -> Callable[..., None]:
    def set_both(*args: Any, **kwargs: Any) -> None:
        for setter in setters:
            setter(*args, **kwargs)

    return set_both


def _look_again(installed: ModuleType | None) -> ModuleType | None:
    """Returns the library that vLLM settles on when `import deep_gemm` gives `installed`, or fails for None."""
    from vllm.utils import deep_gemm as wrapper
    from vllm.utils import import_utils

    for name in vars(wrapper):
        if name.endswith("_impl"):  # The functions that it has taken from the library so far.
            setattr(wrapper, name, None)
    modules: dict[str, Any] = sys.modules
    modules["deep_gemm"] = installed
    try:
        import_utils._has_module.cache_clear()
        import_utils._has_module("deep_gemm")
        wrapper._import_deep_gemm.cache_clear()
        library: ModuleType | None = wrapper._import_deep_gemm()
    finally:
        modules["deep_gemm"] = deep_gemm
    return library
