"""Compiles in parallel and in the background, through fork, exit and the death of a worker."""

import os
import signal

from tests.jit.machine import is_running, wait_for


def test_load_all_compiles_at_once_and_keeps_the_order(machine):
    machine.hold_compiles()
    child = machine.start("""
        specs, done = [spec(value) for value in (0, 1, 2, 1)], []
        assert jit.load_all(specs, jobs=4, on_done=done.append) == [jit.load(kernel) for kernel in specs]
        assert sorted(kernel.name for kernel in done) == ["fill_0", "fill_1", "fill_1", "fill_2"]
    """)
    machine.wait_for_compiles(3)
    machine.release_compiles()
    machine.finish(child)
    assert machine.compiled() == ["fill_0", "fill_1", "fill_2"]


def test_load_all_raises_a_failure(machine):
    assert "could not compile broken" in machine.error("jit.load_all([spec(0), spec(1, 'broken')])")


def test_background_compiles_run_at_once_and_a_load_waits_for_them(machine):
    machine.hold_compiles()
    program = """
        import threading
        jit.compile_in_background(lambda: [spec(value) for value in range(3)])
        wait_for(lambda: compiles_started() == 3)
        assert jit.find(spec(0)) is None
        threading.Timer(0.1, (STATE / "hold").unlink).start()
        [load(value) for value in range(3)]
    """
    # With no cache to write, only the process itself can keep from compiling twice.
    machine.run(program, DG_JIT_BACKGROUND_JOBS=3, DG_JIT_CACHE_DIR=machine.nvcc / "no")
    assert machine.compiled() == ["fill_0", "fill_1", "fill_2"]


def test_a_load_does_not_wait_in_the_background_queue(machine):
    machine.hold_compiles()
    program = """
        jit.compile_in_background(lambda: [spec(value) for value in range(4)])
        wait_for(lambda: compiles_started() == 1)
        load(3)
        wait_for(lambda: jit.find(spec(2)))
    """
    child = machine.start(program, DG_JIT_BACKGROUND_JOBS=1)
    machine.wait_for_compiles(2)
    assert machine.compiled() == ["fill_0", "fill_3"]
    machine.release_compiles()
    machine.finish(child)
    assert machine.compiled() == ["fill_0", "fill_1", "fill_2", "fill_3"]


def test_background_failures_are_silent_and_stop_nothing_else(machine):
    program = """
        jit.compile_in_background(lambda: 1 / 0)
        jit.compile_in_background(lambda: [spec(0, "broken"), spec(1)])
        wait_for(lambda: jit.find(spec(1)))
    """
    assert machine.run(program, DG_JIT_BACKGROUND_JOBS=1).stderr == ""


def test_no_background_jobs_means_no_thread(machine):
    program = "import threading; jit.compile_in_background(input); assert threading.active_count() == 1"
    machine.run(program, DG_JIT_BACKGROUND_JOBS=0)
    assert not machine.compiles()


def test_exit_does_not_wait_for_the_background_and_leaves_nothing_behind(machine):
    machine.hold_compiles()
    program = "jit.compile_in_background(lambda: map(spec, range(9))); wait_for(lambda: compiles_started() == 2)"
    assert machine.run(program, DG_JIT_BACKGROUND_JOBS=2).stderr == ""
    machine.wait_until_no_compile_is_left()
    assert len(machine.compiles()) == 2


def test_a_child_forked_during_a_background_compile_can_load_and_exit(machine):
    machine.hold_compiles()
    program = """
        jit.locks.DEADLINE_SECONDS = 1e9
        jit.compile_in_background(lambda: [spec(0), spec(1)])
        wait_for(lambda: compiles_started() == 1)
        if (child := os.fork()) == 0:
            (STATE / "hold").unlink()
            jit.compile_in_background(lambda: [spec(2)])
            load(0)
            wait_for(lambda: jit.find(spec(2)))
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        load(1); load(3)
    """
    machine.run(program, DG_JIT_BACKGROUND_JOBS=1)
    assert machine.compiled() == ["fill_0", "fill_1", "fill_2", "fill_3"]


def test_a_forked_child_keeps_neither_the_compile_nor_the_lock_of_a_killed_parent(machine):
    machine.hold_compiles()
    program = """
        jit.locks.DEADLINE_SECONDS = 1e9
        jit.compile_in_background(lambda: [spec(0)])
        wait_for(lambda: compiles_started() == 1)
        if os.fork():
            os.kill(os.getpid(), 9)
        input()
        print(load(0))
    """
    parent = machine.start(program)
    machine.wait_for_compiles(1)
    machine.wait_until_no_compile_is_left()
    machine.release_compiles()
    assert parent.communicate("\n", timeout=60)[0] == "13.0.1\n"


def test_a_killed_worker_is_replaced(machine):
    machine.hold_compiles()
    child = machine.start("load(1)")
    machine.wait_for_compiles(1)
    compiler = int(machine.compiles()[0][1])
    os.kill(os.getpgid(compiler), signal.SIGKILL)  # The worker leads its compiler's group.
    machine.wait_for_compiles(2)
    wait_for(lambda: not is_running(compiler))
    machine.release_compiles()
    machine.finish(child)
    assert len(machine.entries()) == 1


def test_spare_workers_retire_and_one_stays(machine):
    machine.hold_compiles()
    child = machine.start("""
        jit.processes.SPARE_IDLE_SECONDS = 0.1
        jit.load_all(map(spec, range(3)), jobs=3)
        wait_for(lambda: len(list((STATE / "temp").iterdir())) == 1)
        jit.load_all(map(spec, range(3, 6)), jobs=3)
    """)
    machine.wait_for_compiles(3)
    machine.release_compiles()
    machine.finish(child)
    assert len(machine.entries()) == 6


def test_a_worker_whose_scratch_folder_was_cleaned_away_is_replaced(machine):
    machine.run("load(1); next((STATE / 'temp').iterdir()).rmdir(); load(2)")
    assert len(machine.entries()) == 2
