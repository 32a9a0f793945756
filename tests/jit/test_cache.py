"""The cache among real processes, on file systems that misbehave. Each case must end with the right kernel."""

import fcntl
import os
import shutil
import stat

import pytest

from tests.jit.machine import snapshot, warnings_in


def test_a_second_process_hits_and_writes_nothing(machine):
    machine.run("assert jit.find(spec(1)) is None; load(1); assert jit.find(spec(1)) == jit.load(spec(1))")
    machine.wait_until_no_compile_is_left()
    before = snapshot(machine.root)
    machine.run("load(1); assert 'torch' not in sys.modules")
    assert snapshot(machine.root) == before
    assert machine.compiled() == ["fill_1"]


def test_import_and_a_fruitless_find_write_nothing(machine):
    before = snapshot(machine.root)
    machine.run("assert jit.find(spec(1)) is None", DG_JIT_CACHE_DIR=None)
    assert snapshot(machine.root) == before


def test_the_folder_may_be_named_after_import(machine):
    machine.run(f"os.environ['DG_JIT_CACHE_DIR'] = {str(machine.cache)!r}; load(1)", DG_JIT_CACHE_DIR=None)
    assert len(machine.entries()) == 1
    assert not any((machine.root / "home").iterdir())


def test_16_ranks_race_on_a_folder_that_does_not_exist(machine):
    machine.cache = machine.environment["DG_JIT_CACHE_DIR"] = machine.root / "not" / "there" / "yet"
    program = "print(flush=True); input(); [load(({} + step) % 4) for step in range(4)]"
    ranks = [machine.start(program.format(rank)) for rank in range(16)]
    for rank in ranks:
        rank.stdout.readline()
    machine.hold_compiles()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    machine.wait_for_compiles(4)
    machine.release_compiles()
    assert [warnings_in(machine.finish(rank)) for rank in ranks] == [[]] * 16
    assert machine.compiled() == ["fill_0", "fill_1", "fill_2", "fill_3"]
    assert not list(machine.cache.rglob("*.partial"))


def test_a_killed_builder_leaves_no_compile_and_blocks_nobody(machine):
    machine.hold_compiles()
    builder = machine.start("load(1)")
    machine.wait_for_compiles(1)
    builder.kill()
    machine.wait_until_no_compile_is_left()
    machine.release_compiles()
    machine.run("jit.locks.DEADLINE_SECONDS = 1e9; load(1)")
    assert len(machine.entries()) == 1


def test_a_builder_that_dies_while_publishing_leaves_no_entry(machine):
    machine.run("Path.replace = lambda *_: os._exit(9); load(1)", status=9)
    assert not machine.entries()
    machine.run("load(1)")
    assert len(machine.entries()) == 1


def test_a_stuck_lock_holder_is_not_waited_for_for_ever(machine):
    machine.run("load(1)")
    machine.entries()[0].unlink()
    (lock,) = machine.cache.glob("cubins/*/locks/*")
    with lock.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        machine.run("jit.locks.DEADLINE_SECONDS = 0.1; load(1)")
    assert len(machine.entries()) == 1


def test_damaged_entries_are_rebuilt(machine):
    damages = [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: bytes(len(data)),
        lambda data: machine.entries()[-1].read_bytes(),  # Intact, but another kernel's.
    ]
    program = f"[load(value) for value in range({len(damages) + 1})]"
    machine.run(program)
    intact = [path.read_bytes() for path in machine.entries()]
    for path, damage in zip(machine.entries(), damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    machine.run(program)
    assert [path.read_bytes() for path in machine.entries()] == intact
    assert len(machine.compiles()) == 2 * len(damages) + 1


def test_a_read_only_cache_serves_hits_and_warns_once_about_misses(machine):
    machine.run("load(1)")
    for path in machine.cache, *machine.cache.rglob("*"):
        path.chmod(0o555)
    result = machine.run("obey_file_permissions(); [load(value) for value in (1, 2, 3, 2)]")
    (warning,) = warnings_in(result)
    assert str(machine.cache) in warning and "Permission denied" in warning
    assert machine.compiled() == ["fill_1", "fill_2", "fill_3"]
    assert len(machine.entries()) == 1


def test_a_full_disk_leaves_no_half_written_file(machine):
    # The worker starts before the limit is set, since its scratch folder stands for another disk.
    result = machine.run("""
        import resource
        load(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        [load(value) for value in (2, 3, 2)]
    """)
    assert len(warnings_in(result)) == 1
    assert machine.compiled() == ["fill_1", "fill_2", "fill_3"]
    assert [path.name.split(".")[0] for path in machine.cache.glob("cubins/*/*.*")] == ["fill_1"]


def test_a_cache_path_that_is_a_file(machine):
    machine.cache.write_text("a client's")
    assert len(warnings_in(machine.run("load(1); load(2)"))) == 1
    assert machine.cache.read_text() == "a client's"


def test_ranks_race_where_locks_are_unsupported(machine):
    program = """
        import errno, fcntl
        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")
        fcntl.flock = refuse
        load(1)
    """
    machine.hold_compiles()
    ranks = [machine.start(program) for _ in range(3)]
    machine.wait_for_compiles(3)
    machine.release_compiles()
    assert [warnings_in(machine.finish(rank)) for rank in ranks] == [[]] * 3
    machine.run("load(1)", DG_JIT_DISABLE_COMPILE=1)


def test_a_published_file_stays_invisible(machine):
    program = """
        def hide_entries(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".kernel"):
                raise FileNotFoundError
        sys.addaudithook(hide_entries)
        load(1); load(1)
        assert jit.find(spec(1))
    """
    for rank in [machine.start(program) for _ in range(2)]:
        machine.finish(rank)
    assert machine.compiled() == ["fill_1"] * 2
    machine.run("load(1)", DG_JIT_DISABLE_COMPILE=1)


def test_the_install_the_compiler_and_the_cache_all_move(machine):
    program = "load(spec(1, headers=('deep_gemm/common.cuh',)))"
    machine.run(program)
    odd = machine.root / """it's a "new" $place, é"""
    machine.install_package(odd / "site")
    shutil.move(machine.cache, odd / "cache")
    machine.run(
        f"assert jit.__file__.startswith({str(odd)!r}); {program}; load(2)",
        DG_JIT_CACHE_DIR=odd / "cache",
        DG_JIT_NVCC_COMPILER=machine.install_nvcc(odd / "bin"),
    )
    assert machine.compiled() == ["fill_1", "fill_2"]


def test_the_default_folder_is_private(machine):
    machine.run("os.umask(0); load(1)", DG_JIT_CACHE_DIR=None)
    assert stat.S_IMODE((machine.root / "home" / ".deep_gemm").stat().st_mode) == 0o700


def test_a_named_folder_follows_the_umask_so_that_a_team_can_share_it(machine):
    machine.run("os.umask(0o002); load(1)")
    assert {stat.S_IMODE(path.stat().st_mode) for path in [machine.cache, *machine.cache.rglob("*")]} == {0o775, 0o664}


@pytest.mark.parametrize("fault", ["every user can write", "belongs to another user"])
def test_a_default_folder_that_a_stranger_could_fill_is_not_used(machine, fault):
    machine.run("load(1)", DG_JIT_CACHE_DIR=None)
    folder = machine.root / "home" / ".deep_gemm"
    if fault == "every user can write":
        folder.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    (warning,) = warnings_in(machine.run("load(1); load(1)", DG_JIT_CACHE_DIR=None))
    assert fault in warning
    assert machine.compiled() == ["fill_1"] * 2
