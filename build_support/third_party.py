"""Fills third-party/ with the headers of CUTLASS and fmt, as a submodule update would."""

import hashlib
import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from build_support import ROOT, BuildError
from build_support.toolchain import defined_number

FOLDER = ROOT / "third-party"
PINS = json.loads((FOLDER / "pins.json").read_text())


def cutlass_include(folder: Path = FOLDER) -> Path:
    """The folder that holds `cute/` and `cutlass/`. If it is empty, it is filled from the pinned wheel."""
    include = folder / "cutlass" / "include"
    if (include / "cutlass" / "version.h").is_file():
        return include
    pin = PINS["cutlass"]
    with tempfile.TemporaryDirectory() as scratch:
        headers = _installed_cutlass() or _download_cutlass(Path(scratch), include)
        # An installed copy has no wheel left to check, so the headers have a digest of their own.
        if (found := tree_digest(headers)) != pin["headers_sha256"]:
            raise BuildError(f"CUTLASS's headers in {headers} have digest {found}, not {pin['headers_sha256']}")
        _fill(include, headers)
    return include


def fmt_include(folder: Path = FOLDER) -> Path:
    """The folder that holds `fmt/`. If it is empty, it is filled from torch's headers, or else from the system's."""
    import torch

    include = folder / "fmt" / "include"
    oldest = PINS["fmt"]["minimum_major"]
    prefixes = (Path(torch.__file__).parent, Path(sys.prefix), Path("/usr/local"), Path("/usr"))
    sources = [include] if _fmt_major(include) else [prefix / "include" for prefix in prefixes]
    source = next((source for source in sources if _fmt_major(source) >= oldest), None)
    if source is None:
        raise BuildError(
            f"no fmt {oldest} or newer was found in {', '.join(map(str, sources))}. Use a torch that ships it, install"
            f" the system's package (libfmt-dev or fmt-devel), or copy a release's include folder to {include}"
        )
    if source != include:
        _fill(include / "fmt", source / "fmt")
    return include


def tree_digest(folder: Path) -> str:
    """SHA-256 over the names and contents of a folder's files."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()):
        digest.update(name.encode() + b"\0" + hashlib.sha256((folder / name).read_bytes()).digest())
    return digest.hexdigest()


def _installed_cutlass() -> Path | None:
    """The headers of the pinned version if it is installed, as it is in an isolated build."""
    pin = PINS["cutlass"]
    for distribution in importlib.metadata.distributions(name=pin["distribution"]):
        if distribution.version == pin["version"]:
            return Path(str(distribution.locate_file(pin["headers"])))
    return None


def _download_cutlass(scratch: Path, destination: Path) -> Path:
    pin = PINS["cutlass"]
    requirement = f"{pin['distribution']}=={pin['version']}"
    listing = scratch / "requirements.txt"
    listing.write_text(f"{requirement} --hash=sha256:{pin['wheel_sha256']}\n")
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--retries=1", f"--dest={scratch}"]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, "-r", listing]).returncode != 0:
        raise BuildError(
            f"pip could not fetch {requirement}. Offline, name a folder that holds that wheel in PIP_FIND_LINKS,"
            f" or copy the wheel's {pin['headers']} to {destination}"
        )
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(f"{pin['headers']}/")])
    return Path(scratch, pin["headers"])


def _fmt_major(include: Path) -> int:
    # The version moved from core.h to base.h in fmt 11.
    return max(defined_number(include / "fmt" / header, "FMT_VERSION") for header in ("base.h", "core.h")) // 10000


def _fill(destination: Path, source: Path) -> None:
    """Copy and then rename, so that an interrupted build never leaves a folder that looks filled."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        staged = shutil.copytree(source, Path(scratch, "staged"), copy_function=shutil.copyfile)
        shutil.rmtree(destination, ignore_errors=True)
        staged.rename(destination)
