"""Markers and fixtures for the whole suite."""

import pytest
import torch

from tests.support.gpu import poison_shared_memory


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: uses gigabytes or a subprocess; deselect it under compute-sanitizer")


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and (reason := _why_no_hopper()):
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason=reason))


def _why_no_hopper():
    if not torch.cuda.is_available():
        return "needs a Hopper GPU, and torch sees no CUDA device"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"needs a Hopper GPU, and this one is {torch.cuda.get_device_name()}"
    return None


@pytest.fixture(autouse=True)
def _stale_shared_memory(request):
    """A kernel that uses shared memory before it writes it then fails every time, not just after some other test."""
    if request.node.get_closest_marker("gpu"):
        poison_shared_memory()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test twice: through the reference on the CPU, and through the kernels on the GPU."""
    return request.param
