import pytest

pytest.register_assert_rewrite("tests.jit.machine")

from tests.jit.machine import Machine  # noqa: E402


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    machine.close()
