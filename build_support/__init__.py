"""What `setup.py` and the scripts need to build the package. None of it is installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(SystemExit):
    """A fault that the user can fix. It ends the build with its message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: cannot build deep_gemm: {message}")
