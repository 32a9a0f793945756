"""What the JIT reads from the environment, and how it speaks to the user.

Variables are read when they are needed, never at import: clients set them after importing the package.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings

logger = logging.getLogger("deep_gemm")
_warned: dict[str, object] = {}


class JitWarning(UserWarning):
    """The kernels are right, but a cache, bundle or compiler is not working as well as it should."""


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
    """Logs `message` at the level DEBUG, or shows it at INFO if `variable` or `DG_JIT_DEBUG` asks for it.

    What is asked for shows once, whatever the logger's level: through the program's handlers, or else on stdout.
    """
    if not (enabled(variable) or enabled("DG_JIT_DEBUG")):
        logger.debug(message, stacklevel=2)
        return
    file, line, function, _ = logger.findCaller(stacklevel=2)
    record = logger.makeRecord(logger.name, logging.INFO, file, line, message, (), None, function)
    if _is_heard(record):
        logger.handle(record)
    else:
        fallback = logging.StreamHandler(sys.stdout)
        fallback.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
        fallback.handle(record)


def _is_heard(record: logging.LogRecord) -> bool:
    """Whether a handler would take `record`. `logging.config` disables the loggers that it does not name."""
    current = None if logger.disabled else logger
    while current is not None:
        if any(h.level <= record.levelno and not isinstance(h, logging.NullHandler) for h in current.handlers):
            return True
        current = current.parent if current.propagate else None
    return False


def warn_once(message: str, topic: str | None = None) -> None:
    """Warns unless this process has already warned about `topic`, which defaults to the message."""
    mine = object()  # Of threads that race, exactly one gets its own back.
    if _warned.setdefault(topic or message, mine) is mine:
        warnings.warn(f"deep_gemm: {message}", JitWarning, stacklevel=2)
