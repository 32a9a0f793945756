"""What the JIT reads from the environment, and how it speaks to the user.

Variables are read when they are needed, never at import: clients set them after importing the package.
"""

from __future__ import annotations

import os
import sys
import warnings

_warned: set[str] = set()


class JitWarning(UserWarning):
    """The kernels are right, but a cache, bundle or compiler is not working as it was set up to."""


def enabled(variable: str, default: bool = False) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


def integer(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    if value and not value.isdecimal():
        warn_once(f"{variable} is {value!r}, but should be a whole number; using {default}")
        return default
    return int(value or default)


def compiling_allowed() -> bool:
    return not enabled("DG_JIT_DISABLE_COMPILE")


def cpu_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0))


def report(variable: str, message: str) -> None:
    """Prints `message` if `variable` asks for it. `DG_JIT_DEBUG` asks for everything."""
    if enabled(variable) or enabled("DG_JIT_DEBUG"):
        # One write, so that lines of several threads do not interleave.
        sys.stdout.write(f"[deep_gemm] {message}\n")
        sys.stdout.flush()


def warn_once(message: str, topic: str | None = None) -> None:
    """Warns unless this process has already warned about `topic`, which defaults to the message."""
    topic = topic or message
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"deep_gemm: {message}", JitWarning, stacklevel=2)
