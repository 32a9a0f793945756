"""The process-wide settings, and the choice between kernels and the reference."""

import warnings

import pytest
import torch

import deep_gemm
from deep_gemm import _C
from deep_gemm.errors import InputError
from deep_gemm.runtime import device, hardware, settings
from tests.stub_driver import restored_settings

H100 = hardware.Gpu("NVIDIA H100 PCIe", (9, 0), 114)
A100 = hardware.Gpu("NVIDIA A100", (8, 0), 108)
B200 = hardware.Gpu("NVIDIA B200", (10, 0), 148)

NEW_VALUES = {
    "set_num_sms": 77,
    "set_pdl": False,
    "set_mk_alignment_for_contiguous_layout": 48,
    "set_tc_util": 30,
    "set_ignore_compile_dims": True,
    "set_block_size_multiple_of": (64, 16),
    "set_compile_mode": 1,
    "use_deterministic_algorithms": True,
}


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """A machine with no GPU, which has given no warning yet."""
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    monkeypatch.delenv("DG_ALLOW_REFERENCE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "_hoppers", set())
    monkeypatch.setattr(device, "_warned", {})
    monkeypatch.setattr(device, "_limits", device._limits.__wrapped__)
    monkeypatch.setattr(_C, "green_context_sms", lambda device, stream: 0)
    with restored_settings():
        yield


@pytest.fixture
def install(monkeypatch):
    """Makes torch report these GPUs, with the first one current."""

    def install(*gpus, started=True):
        monkeypatch.setattr(hardware, "gpu", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    return install


@pytest.mark.parametrize(
    ("setter", "getter", "default"),
    [
        ("set_num_sms", "get_num_sms", 132),
        ("set_pdl", "get_pdl", True),
        ("set_mk_alignment_for_contiguous_layout", "get_mk_alignment_for_contiguous_layout", 128),
        ("set_tc_util", "get_tc_util", 100),
        ("set_compile_mode", "get_compile_mode", 0),
        ("use_deterministic_algorithms", "get_deterministic_algorithms", False),
    ],
)
def test_a_getter_gives_the_default_and_then_what_was_set(setter, getter, default):
    assert getattr(deep_gemm, getter)() == default
    getattr(deep_gemm, setter)(NEW_VALUES[setter])
    assert getattr(deep_gemm, getter)() == NEW_VALUES[setter]


@pytest.mark.parametrize("setter", NEW_VALUES)
def test_no_setter_starts_cuda(setter, monkeypatch):
    for name in ("is_available", "current_device", "device_count", "get_device_properties", "init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"called torch.cuda.{name}"))
    getattr(deep_gemm, setter)(NEW_VALUES[setter])


@pytest.mark.parametrize(
    ("setter", "value", "error"),
    [
        ("set_num_sms", -1, InputError),
        ("set_num_sms", 64.0, TypeError),
        ("set_pdl", "false", TypeError),
        ("set_mk_alignment_for_contiguous_layout", 0, InputError),
        ("set_mk_alignment_for_contiguous_layout", 65537, InputError),
        ("set_tc_util", 101, InputError),
        ("set_block_size_multiple_of", (8, 0), InputError),
        ("set_block_size_multiple_of", (8, 8, 8), TypeError),
        ("set_compile_mode", 2, InputError),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(setter, value, error):
    before = dict(vars(settings)), settings.get_compile_mode()
    with pytest.raises(error, match=f"{setter} was given"):
        getattr(deep_gemm, setter)(value)
    assert (vars(settings), settings.get_compile_mode()) == before


def test_zero_tensor_core_use_reads_as_full():
    deep_gemm.set_tc_util(0)
    assert deep_gemm.get_tc_util() == 100


def test_the_theoretical_alignment_is_always_128():
    settings.set_mk_alignment_for_contiguous_layout(64)
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout() == 128
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(expected_m=1, num_groups=256) == 128


def test_any_of_three_switches_asks_for_batch_invariance(monkeypatch):
    assert not settings.batch_invariant()
    for value in ("1", "0"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", value)
        assert settings.batch_invariant() is (value == "1")
    # The public `torch.use_deterministic_algorithms` would first import the compiler, which takes seconds.
    for switch in (settings.use_deterministic_algorithms, torch._C._set_deterministic_algorithms):
        switch(True)
        seen = settings.batch_invariant()
        switch(False)
        assert seen
        assert not settings.batch_invariant()


@pytest.mark.parametrize(("budget", "expected"), [(0, 114), (1, 1), (113, 113), (114, 114)])
def test_the_sm_budget(install, budget, expected):
    install(H100)
    settings.set_num_sms(budget)
    assert (settings.num_sms, settings.get_num_sms(), device.limits(0, 0).sms) == (budget, expected, expected)
    assert device.limits(0, 0).all_sms == (expected == 114)


def test_too_many_sms_raise_in_the_setter_once_cuda_has_started(install):
    install(H100)
    with pytest.raises(InputError, match="was given 115, but the NVIDIA H100 PCIe has only 114 SMs"):
        settings.set_num_sms(115)
    assert settings.get_num_sms() == 114


def test_too_many_sms_raise_at_first_use_otherwise(install):
    install(H100, started=False)
    settings.set_num_sms(115)
    with pytest.raises(InputError, match="was given 115, but the NVIDIA H100 PCIe has only 114 SMs"):
        device.limits(0, 0)


def test_hopper_runs_kernels_in_silence(install):
    install(H100, A100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(device.runs_kernels("op", torch.device(name)) for name in ("cuda:0", "cuda", "cuda:0"))


def test_the_cpu_runs_the_reference_and_says_so_once():
    with pytest.warns(device.ReferenceWarning, match="first: the tensors are on the CPU") as caught:
        assert not any(device.runs_kernels(op, torch.device("cpu")) for op in ("first", "second"))
    assert len(caught) == 1


@pytest.mark.parametrize("through_torch", [False, True])
def test_the_warning_points_at_the_users_line(through_torch):
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    layer = deep_gemm.nn.Fp8Linear(128, 128, dtype=x.dtype)
    with pytest.warns(device.ReferenceWarning) as caught:
        layer(x) if through_torch else deep_gemm.utils.per_token_cast_to_fp8(x)
    assert [each.filename for each in caught if each.category is device.ReferenceWarning] == [__file__]


@pytest.mark.parametrize(("name", "described"), [("cuda:1", "NVIDIA A100"), ("cuda:2", "NVIDIA B200"), ("mps", "mps")])
def test_other_devices_need_leave_to_run_the_reference(install, monkeypatch, name, described):
    install(H100, A100, B200)
    with pytest.raises(NotImplementedError, match=f"op: .*{described}.*DG_ALLOW_REFERENCE=1"):
        device.runs_kernels("op", torch.device(name))
    monkeypatch.setenv("DG_ALLOW_REFERENCE", "1")
    with pytest.warns(device.ReferenceWarning, match=described) as caught:
        assert not any(device.runs_kernels("op", torch.device(name)) for _ in range(2))
    assert len(caught) == 1


def test_an_amd_card_that_reports_9_0_is_not_hopper(install, monkeypatch):
    install(hardware.Gpu("AMD Instinct MI250X", (9, 0), 110))
    monkeypatch.setattr(torch.version, "hip", "6.3")
    with pytest.raises(NotImplementedError, match="MI250X"):
        device.runs_kernels("op", torch.device("cuda:0"))
