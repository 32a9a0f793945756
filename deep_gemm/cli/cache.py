"""List, verify or clear the kernel cache, touching only this library's files."""

from __future__ import annotations

import argparse
from pathlib import Path

from deep_gemm.errors import InputError, JitError
from deep_gemm.jit.entry import UnreadableEntryError
from deep_gemm.jit.store import Store, cache_problem, read_entry, writable_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=_ACTIONS, help="`verify` exits with status 1 if an entry is damaged")
    parser.add_argument("--dir", type=Path, help="the folder (default: DG_JIT_CACHE_DIR, or ~/.deep_gemm)")


def run(args: argparse.Namespace) -> int:
    store = Store(args.dir) if args.dir else writable_store()
    if store is None:
        raise JitError(cache_problem())
    if args.action == "verify" and args.dir and not args.dir.is_dir():
        raise InputError(f"--dir is {args.dir}, which is no folder, so nothing was verified")
    return _ACTIONS[args.action](store)


def damaged_entries(store: Store) -> dict[Path, str]:
    """What is wrong with each entry that a look-up would pass over."""
    damaged = {}
    for path in store.entry_files():
        try:
            read_entry(path)
        except FileNotFoundError:  # Another process has cleared it.
            continue
        except (OSError, UnreadableEntryError) as error:
            damaged[path] = getattr(error, "strerror", None) or str(error)
    return damaged


def describe(store: Store) -> str:
    files = store.entry_files()
    toolchains = ", ".join(dict.fromkeys(path.parent.name for path in files))
    contents = f"{_count(len(files), 'kernel')}, {sum(map(_size, files)) / 1e6:.1f} MB, from {toolchains}"
    return f"{store.root}: {contents if files else 'no kernels'}"


def _list(store: Store) -> int:
    for path in store.entry_files():
        name, key, _ = path.name.split(".")
        print(f"{path.parent.name:<14} {key[:12]} {_size(path) / 1e3:6.0f} kB  {name}")
    print(describe(store))
    return 0


def _verify(store: Store) -> int:
    damaged = damaged_entries(store)
    for path, fault in damaged.items():
        print(f"{path}: {fault}")
    verdict = f"{len(damaged)} damaged; each is compiled again when next needed" if damaged else "none damaged"
    print(f"{store.root}: {_count(len(store.entry_files()), 'kernel')}, {verdict}")
    return 1 if damaged else 0


def _clear(store: Store) -> int:
    # Folders and lock files stay, so that processes which are compiling now are not disturbed.
    files = list(store.files())
    for path in files:
        path.unlink(missing_ok=True)
    print(f"{store.root}: removed {_count(len(files), 'file')}")
    return 0


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


_ACTIONS = {"list": _list, "verify": _verify, "clear": _clear}
