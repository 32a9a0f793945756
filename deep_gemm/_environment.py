"""Defaults for environment variables, recorded when the wheel was built."""

import importlib
import os

_RECORD = f"{__package__}.envs"


def apply_build_defaults() -> None:
    """Copy the recorded variables into `os.environ`, except those that the user has set."""
    try:
        recorded: dict[str, str] = importlib.import_module(_RECORD).persistent_envs
    except ModuleNotFoundError as error:
        if error.name != _RECORD:
            raise
        return  # A checkout has no record.
    for name, value in recorded.items():
        os.environ.setdefault(name, value)
