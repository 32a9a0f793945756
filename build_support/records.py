"""What a wheel records about its build: the version, and defaults for environment variables."""

import os
import runpy
import subprocess
from email.parser import BytesHeaderParser
from pathlib import Path

from build_support import ROOT

RECORDED_VARIABLES = (
    "DG_JIT_CACHE_DIR",
    "DG_JIT_CPP_STANDARD",
    "DG_JIT_DISABLE_SHORTCUT_CACHE",
    "DG_JIT_PRINT_COMPILER_COMMAND",
)


def full_version(root: Path = ROOT) -> str:
    """The release number, followed by `+<git revision>` where there is one."""
    release: str = runpy.run_path(str(root / "deep_gemm" / "_version.py"))["__version__"]
    # Git alone would also answer for another project's repository, with these sources unpacked inside it.
    if (root / ".git").exists():
        try:
            revision = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=root, text=True)
        except (OSError, subprocess.CalledProcessError):
            return release
        return f"{release}+{revision.strip()}"
    if (root / "PKG-INFO").is_file():
        return str(BytesHeaderParser().parsebytes((root / "PKG-INFO").read_bytes())["Version"])
    return release


def write_records(package: Path, version: str) -> None:
    """Write `_version.py` and `envs.py` into a built package."""
    defaults = {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ}
    for module, name, value in (("_version.py", "__version__", version), ("envs.py", "persistent_envs", defaults)):
        (package / module).write_text(f'"""Written by the build."""\n\n{name} = {value!r}\n', encoding="utf-8")
