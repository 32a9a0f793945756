"""What a variable asks for shows once, however the program has set up `logging`."""

import pytest

SETUPS = {
    "none": ("", "stdout"),
    "default level": ("logging.basicConfig()", "stderr"),
    "every level": ("logging.basicConfig(level=logging.DEBUG)", "stderr"),
    "a null handler": ("logging.getLogger().addHandler(logging.NullHandler())", "stdout"),
    "a handler for errors": ("logging.basicConfig(); logging.root.handlers[0].setLevel(logging.ERROR)", "stdout"),
    "configured without us": ("logging.basicConfig(); logging.config.dictConfig({'version': 1})", "stdout"),
}


@pytest.mark.parametrize(("setup", "stream"), SETUPS.values(), ids=SETUPS)
def test_a_message_that_is_asked_for_shows_once(machine, setup, stream):
    result = machine.run(f"import logging.config\n{setup}\nload(1)", DG_JIT_PRINT_LOAD_TIME=1)
    assert getattr(result, stream).count("loaded fill_1") == (result.stdout + result.stderr).count("loaded fill_1") == 1


def test_other_messages_are_logged_at_the_debug_level(machine):
    quiet = machine.run("import logging; logging.basicConfig(level=logging.INFO); load(1)")
    assert quiet.stdout + quiet.stderr == ""
    verbose = machine.run("import logging; logging.basicConfig(level=logging.DEBUG); load(1)")
    assert "DEBUG:deep_gemm:loaded fill_1" in verbose.stderr
