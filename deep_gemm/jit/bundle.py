"""The companion package of prebuilt kernels: finding it, and packing it as a wheel."""

from __future__ import annotations

import base64
import hashlib
import importlib.util
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from deep_gemm._version import __version__
from deep_gemm.jit import environment, key
from deep_gemm.jit.entry import Entry
from deep_gemm.jit.store import Store

PACKAGE = "deep_gemm_kernels"
MANIFEST_FORMAT = 1
REBUILD_COMMAND = "python -m deep_gemm precompile --all --wheel DIR"


@dataclass(frozen=True)
class Bundle:
    store: Store
    version: str | None  # Of the library that built it; None if its manifest is unreadable.

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        try:
            version = str(json.loads((folder / "manifest.json").read_bytes())["version"])
        except (OSError, ValueError, KeyError, TypeError):
            version = None
        return cls(Store(folder), version)

    @property
    def problem(self) -> str | None:
        """Never fatal: an entry is found by the hash of its source, so one of another version is right or unused."""
        if self.version == __version__:
            return None
        origin = f"was built by deep_gemm {self.version}" if self.version else "has no readable manifest"
        return (
            f"the kernel bundle in {self.store.root} {origin}, and this is deep_gemm {__version__}. "
            f"Only kernels whose source is unchanged are taken from it. To rebuild it, run: {REBUILD_COMMAND}"
        )


@cache
def installed() -> Bundle | None:
    """The package is located and never imported, so none of it runs on the host."""
    spec = importlib.util.find_spec(PACKAGE)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Bundle.open(Path(folders[0])) if folders else None


def installed_store() -> Store | None:
    bundle = installed()
    if bundle is None:
        return None
    if bundle.problem:
        environment.warn_once(bundle.problem)
    return bundle.store


def write_wheel(entries: Sequence[Entry], folder: Path) -> Path:
    """It requires no other package, so installing it can replace nothing but an older bundle."""
    manifest = {"format": MANIFEST_FORMAT, "version": __version__, "target": key.TARGET, "kernels": len(entries)}
    layout = Store(Path(PACKAGE))
    info = f"{PACKAGE}-{__version__}.dist-info"
    files = {
        f"{PACKAGE}/__init__.py": b'"""Prebuilt kernels, which deep_gemm finds by itself."""\n',
        f"{PACKAGE}/manifest.json": json.dumps(manifest, indent=2).encode(),
        **{str(layout.path(entry.toolchain, entry.name, entry.key)): entry.to_bytes() for entry in entries},
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {__version__}\nSummary: Prebuilt kernels for deep_gemm\n"
        ).encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nGenerator: deep_gemm\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = [f"{name},sha256={_record_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{PACKAGE}-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16  # A plain file that every user can read.
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
