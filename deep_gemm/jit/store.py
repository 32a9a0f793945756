"""A folder of entries. The bundle, the read-only folders and the writable cache all have this one layout.

Clients keep their own files in the cache's folder, so ours all lie in `cubins/<toolchain>/` and follow one pattern.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deep_gemm.jit import environment
from deep_gemm.jit.entry import Entry, UnreadableEntryError

ENTRY_SUFFIX = ".kernel"

_TOOLCHAIN = re.compile(r"(?:nvcc|nvrtc)-(\d+)\.(\d+)\.(\d+)(?:-[0-9a-f]+)?")
_OWN_FILE = re.compile(r"\w+\.[0-9a-f]{64}\.(?:kernel|cu|ptx|sass)(?:\.[0-9a-f]{16}\.partial)?")
_LONGEST_NAME = 120  # Leaves room for the key and the suffixes within a file name's 255 bytes.


@dataclass(frozen=True)
class Store:
    root: Path
    root_mode: int = 0o777  # For a root that has to be created, before the umask.

    def path(self, toolchain: str, name: str, key: str, suffix: str = ENTRY_SUFFIX) -> Path:
        return self.root / "cubins" / toolchain / f"{name[:_LONGEST_NAME]}.{key}{suffix}"

    def lock_path(self, toolchain: str, key: str) -> Path:
        return self.root / "cubins" / toolchain / "locks" / key

    def toolchains(self) -> list[str]:
        """Those that have a folder here, newest first."""
        names = [name for name in _list(self.root / "cubins") if _TOOLCHAIN.fullmatch(name)]
        return sorted(names, key=toolchain_version, reverse=True)

    def read(self, toolchain: str, name: str, key: str) -> Entry | None:
        """Anything unreadable is a miss."""
        path = self.path(toolchain, name, key)
        try:
            return read_entry(path)
        except FileNotFoundError:
            return None
        except (OSError, UnreadableEntryError) as error:
            environment.report("DG_JIT_DEBUG", f"ignoring {path}: {error}")
            return None

    def write(self, path: Path, data: bytes) -> None:
        """Readers see the old file or the new one. A crash may leave a torn file, which its checksum gives away."""
        self.make_folder(path.parent)
        # Process ids repeat between the hosts and containers that share a folder.
        partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()

    def make_folder(self, folder: Path) -> None:
        self.root.mkdir(self.root_mode, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)

    def files(self) -> Iterator[Path]:
        """Our entries, dumps and unfinished writes. Never a lock, and never a file of anyone else."""
        for toolchain in self.toolchains():
            folder = self.root / "cubins" / toolchain
            yield from (folder / name for name in _list(folder) if _OWN_FILE.fullmatch(name))

    def entry_files(self) -> list[Path]:
        return [path for path in self.files() if path.suffix == ENTRY_SUFFIX]


def read_entry(path: Path) -> Entry:
    return Entry.from_bytes(path.read_bytes(), expected_key=path.name.split(".")[-2])


def toolchain_version(toolchain: str) -> tuple[int, ...]:
    match = _TOOLCHAIN.fullmatch(toolchain)
    return tuple(map(int, match.groups())) if match else ()


def read_only_stores() -> list[Store]:
    folders = os.environ.get("DG_JIT_READONLY_DIRS", "").split(os.pathsep)
    return [Store(_absolute(folder)) for folder in folders if folder]


def writable_store() -> Store | None:
    """The cache, or None when there is a `cache_problem`."""
    if problem := cache_problem():
        environment.warn_once(problem)
        return None
    folder = os.environ.get("DG_JIT_CACHE_DIR")
    return Store(_absolute(folder)) if folder else Store(Path.home() / ".deep_gemm", root_mode=0o700)


def cache_problem() -> str | None:
    """Entries are executable code, so a folder that nobody chose must be one that no stranger can fill."""
    if os.environ.get("DG_JIT_CACHE_DIR"):
        return None
    consequence = "so kernels are not cached. Set DG_JIT_CACHE_DIR to a folder that you trust"
    try:
        folder = Path.home() / ".deep_gemm"
        status = folder.stat()
    except RuntimeError:
        return f"this user has no home folder, {consequence}"
    except OSError:
        return None
    if status.st_uid not in (os.geteuid(), 0):
        return f"{folder} belongs to another user, {consequence}"
    if status.st_mode & stat.S_IWOTH:
        return f"every user can write to {folder}, {consequence}"
    return None


def _absolute(folder: str) -> Path:
    # Unlike `Path.expanduser`, this leaves a `~` that it cannot expand.
    return Path(os.path.expanduser(folder)).absolute()


def _list(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError:
        return []
