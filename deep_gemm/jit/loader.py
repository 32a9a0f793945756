"""Gets a kernel's machine code: from the bundle, the read-only folders, the cache or the compiler, in that order."""

from __future__ import annotations

import time

from deep_gemm.errors import JitError
from deep_gemm.jit import bundle, choice, environment, inspection, locks, toolchain
from deep_gemm.jit.compiler import compile_spec
from deep_gemm.jit.entry import Entry
from deep_gemm.jit.key import headers_unchanged, kernel_key
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.jit.store import Store, read_only_stores, toolchain_version, writable_store
from deep_gemm.jit.toolchain import Toolchain

# What this process has compiled, by cache, toolchain and key. It is never read back from the cache: the write may
# have failed, and a network file system may hide a new file for a minute.
_compiled: dict[tuple[Store | None, str, str], Entry] = {}


def load(spec: KernelSpec) -> bytes:
    """The cubin of `spec`, compiled now if it is nowhere to be found."""
    start = time.perf_counter()
    entry = _find_entry(spec)
    # Listings are a by-product of compiling, so asking for one goes past the bundle.
    if environment.compiling_allowed() and (entry is None or inspection.wants("PTX") or inspection.wants("SASS")):
        entry = build(spec)
    if entry is None:
        raise JitError(
            f"the kernel {spec.name} is in no bundle or cache, and DG_JIT_DISABLE_COMPILE forbids compiling it. "
            "To build it, run: python -m deep_gemm precompile --all"
        )
    inspection.inspect(entry)
    milliseconds = (time.perf_counter() - start) * 1e3
    environment.report("DG_JIT_PRINT_LOAD_TIME", f"loaded {spec.name} ({entry.toolchain}) in {milliseconds:.1f} ms")
    return entry.cubin


def find(spec: KernelSpec) -> bytes | None:
    """The cubin of `spec` if it is already built. Never compiles, waits or writes."""
    entry = _find_entry(spec)
    return entry.cubin if entry else None


def build(spec: KernelSpec) -> Entry:
    """The cache's entry of `spec` for the current compiler, compiled by this thread unless another gets there first."""
    try:
        compiler = choice.require()
    except JitError as error:
        raise JitError(f"the kernel {spec.name} has to be compiled, but {error}") from None
    cache, key = writable_store(), kernel_key(spec)
    place = cache, compiler.identity, key

    def existing() -> Entry | None:
        if place in _compiled:
            return _compiled[place]
        entry = cache.read(compiler.identity, spec.name, key) if cache else None
        return None if entry is None or inspection.lacks_dumps(cache, entry) else entry

    with locks.among_threads(place):
        if entry := existing():
            return entry
        with locks.among_processes(*place):
            if entry := existing():
                return entry
            _compiled[place] = _compile_and_publish(spec, key, compiler, cache)
            return _compiled[place]


def _find_entry(spec: KernelSpec) -> Entry | None:
    key = kernel_key(spec)
    # The bundle comes first and suits any compiler, so a hit there starts no process to ask for a version.
    if (prebuilt := bundle.installed_store()) and (entry := _from_any_toolchain(prebuilt, spec, key)):
        return entry
    compiler = choice.preferred()
    for folder in read_only_stores():
        entry = folder.read(compiler.identity, spec.name, key) if compiler else None
        if entry := entry or _from_any_toolchain(folder, spec, key):
            return entry
    cache = writable_store()
    if compiler is not None:
        entry = _compiled.get((cache, compiler.identity, key))
        entry = entry or (cache.read(compiler.identity, spec.name, key) if cache else None)
        if entry is None and cache and choice.request() is None:
            entry = _from_an_equal(cache, compiler, spec, key)
        if entry or environment.compiling_allowed():
            return entry
    # The chosen compiler cannot run, and any toolchain's work is better than an error or another compile.
    in_hand = (entry for place, entry in _compiled.copy().items() if place[0] == cache and entry.key == key)
    return next(in_hand, None) or (_from_any_toolchain(cache, spec, key) if cache else None)


def _from_an_equal(store: Store, compiler: Toolchain, spec: KernelSpec, key: str) -> Entry | None:
    """What the other kind of compiler built is as good, unless that one was older or had extra flags."""
    for identity in store.toolchains():
        kind, _, *flags = identity.split("-")
        version = toolchain_version(identity)
        is_equal = kind != compiler.kind and not flags and version >= compiler.release
        if is_equal and not toolchain.driver_objection(version) and (entry := store.read(identity, spec.name, key)):
            return entry
    return None


def _from_any_toolchain(store: Store, spec: KernelSpec, key: str) -> Entry | None:
    objection = None
    for identity in store.toolchains():
        if entry := store.read(identity, spec.name, key):
            objection = toolchain.driver_objection(toolchain_version(identity))
            if objection is None:
                return entry
    if objection:
        environment.warn_once(f"ignoring kernels in {store.root}: {objection}")
    return None


def _compile_and_publish(spec: KernelSpec, key: str, compiler: Toolchain, cache: Store | None) -> Entry:
    compiled = compile_spec(spec, compiler, keep_ptx=inspection.wants("PTX"))
    entry = Entry(key, spec.name, compiler.identity, compiled.log, compiled.cubin)
    if not headers_unchanged(spec):
        environment.warn_once("the kernels' headers have changed since this process read them; restart it")
    elif cache is not None:
        try:
            cache.write(cache.path(entry.toolchain, entry.name, key), entry.to_bytes())
            inspection.write_dumps(cache, spec, entry, compiled.ptx)
        except OSError as error:
            environment.warn_once(
                f"cannot write to the kernel cache in {cache.root} ({error.strerror}), so each process compiles "
                "for itself. Set DG_JIT_CACHE_DIR to a writable folder",
                topic=f"writing to {cache.root}",
            )
    return entry
