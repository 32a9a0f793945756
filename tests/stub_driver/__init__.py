"""Runs the real operations and the real launcher with no GPU, against a driver that checks and records launches.

For example:

    with fake_hopper() as driver:
        deep_gemm.fp8_gemm_nt(a, b, d)  # CPU tensors; `d` is not written.
    (launch,) = driver.launches
    assert launch.stream == STREAM
"""

from contextlib import contextmanager

import pytest

from deep_gemm import jit
from deep_gemm.compat.settings import get_tc_util, set_tc_util
from deep_gemm.runtime import device, hardware, plan, settings
from tests.stub_driver.driver import GREEN_CONTEXT, GREEN_SMS, GREEN_STREAM, Launch, StubDriver, has_real_driver

__all__ = [
    "GREEN_CONTEXT",
    "GREEN_SMS",
    "GREEN_STREAM",
    "STREAM",
    "Launch",
    "StubDriver",
    "fake_hopper",
    "has_real_driver",
    "restored_settings",
]

STREAM = 0x7000_0000_5EA0


@contextmanager
def fake_hopper(sm_count=132):
    """Passes the CPU off as an H100, compiles nothing, and restores the settings after. Skips under a real driver."""
    driver = StubDriver()
    with pytest.MonkeyPatch.context() as patch, restored_settings():
        patch.setattr(hardware, "gpu", lambda index: hardware.Gpu("NVIDIA H100 (stub)", (9, 0), sm_count))
        patch.setattr(device, "runs_kernels", lambda op, device: True)
        patch.setattr(device, "current_stream", lambda device: STREAM)
        patch.setattr(plan, "_kernels", {})
        patch.setattr(jit, "load", driver.image)
        patch.setattr(jit, "find", lambda spec: None)
        patch.setattr(jit, "compile_in_background", lambda specs: None)
        driver.context = 0
        # A plan for a CPU tensor must neither come in from the reference path nor leak out to it.
        plan.cache.clear()
        device._limits.cache_clear()
        try:
            yield driver
        finally:
            plan.cache.clear()
            device._limits.cache_clear()


@contextmanager
def restored_settings():
    saved = {
        settings.set_num_sms: settings.num_sms,
        settings.set_pdl: settings.get_pdl(),
        settings.set_mk_alignment_for_contiguous_layout: settings.alignment,
        set_tc_util: get_tc_util(),
        settings.set_compile_mode: settings.get_compile_mode(),
        settings.use_deterministic_algorithms: settings.get_deterministic_algorithms(),
    }
    try:
        yield
    finally:
        for setter, value in saved.items():
            setter(value)
