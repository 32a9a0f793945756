"""The entry points, `info`, and the layer that both plug-ins share, with no client installed."""

import functools
import importlib
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

import deep_gemm
from deep_gemm import cli
from deep_gemm.activation import SwiGLU
from deep_gemm.integrations import clients, sglang, vllm
from deep_gemm.integrations.experts import Experts
from deep_gemm.runtime import settings
from tests.integrations import support

PYPROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.fixture
def versions(monkeypatch, log):
    installed = {"vllm": "0.36.0", "sglang": "1.0.1"}
    monkeypatch.setattr(clients, "installed_version", installed.get)
    return installed


def entry_point(group):
    name, value = re.search(rf'entry-points."{group}"\]\n(\w+) = "(.*)"', PYPROJECT).groups()
    return metadata.EntryPoint(name, value, group)


def test_the_entry_points_name_the_plugins():
    for client, plugin in (clients.VLLM, vllm), (clients.SGLANG, sglang):
        point = entry_point(client.group)
        assert (point.name, point.load()) == (clients.PLUGIN_NAME, plugin.register)


@pytest.mark.parametrize("version", ["0.36.0", "0.36.2.post1", "0.36.0+cu129"])
def test_known_versions(versions, version):
    versions["vllm"] = version
    assert clients.VLLM.check() is None


@pytest.mark.parametrize("version", ["0.35.1", "0.37.0", "0.360.0", "0.36.1rc1.dev5+g1234", None])
def test_unknown_versions(versions, version):
    versions["vllm"] = version
    with pytest.raises(clients.Declined, match="knows vLLM 0.36"):
        clients.VLLM.check()


@pytest.fixture
def fake_vllm(monkeypatch, versions):
    """As much of vLLM as finds DeepGEMM. It has found ours already, and has no layers to take."""
    bundled = ModuleType("vllm.third_party.deep_gemm")
    for name in "fp8_gemm_nt", "fp8_mega_moe", "get_symm_buffer_for_mega_moe", "set_pdl":
        setattr(bundled, name, mock.Mock())

    def imported(name):
        try:
            return importlib.import_module(name)
        except ImportError:
            return None

    wrapper = SimpleNamespace(_fp8_gemm_nt_impl=deep_gemm.fp8_gemm_nt)
    wrapper._import_deep_gemm = functools.cache(lambda: imported("deep_gemm") or fake.bundled)
    has_module = functools.cache(lambda name: imported(name) is not None)
    platform = type("CudaPlatform", (), {"__module__": "vllm.platforms.cuda"})()
    platform.is_cuda, platform.is_device_capability = lambda: True, lambda wanted: wanted == fake.capability
    fake = SimpleNamespace(wrapper=wrapper, has_module=has_module, bundled=bundled, capability=90, platform=platform)
    assert wrapper._import_deep_gemm() is deep_gemm and has_module("deep_gemm")

    for name in [name for name in sys.modules if name.startswith("vllm.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "deep_gemm.integrations.vllm.layers", raising=False)
    monkeypatch.delattr(vllm, "layers", raising=False)
    utils = SimpleNamespace(deep_gemm=wrapper, import_utils=SimpleNamespace(_has_module=has_module))
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    monkeypatch.setitem(sys.modules, "vllm.utils", utils)
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    return fake


@pytest.mark.parametrize(("capability", "off", "reason"), [(100, "0", "no Hopper"), (90, "1", "DG_DISABLE_PLUGINS")])
def test_vllm_is_left_as_if_we_were_not_installed(fake_vllm, monkeypatch, log, capability, off, reason):
    fake_vllm.capability = capability
    monkeypatch.setenv(clients.OFF_VARIABLE, off)
    vllm.register()
    assert fake_vllm.wrapper._import_deep_gemm() is fake_vllm.bundled and not fake_vllm.has_module("deep_gemm")
    assert fake_vllm.wrapper._fp8_gemm_nt_impl is None
    assert importlib.import_module("deep_gemm") is deep_gemm
    assert len(log) == 1 and reason in log[0]


def test_on_hopper_vllm_gets_our_gemms_and_its_own_mega_kernels(fake_vllm):
    with mock.patch.object(deep_gemm, "set_pdl") as set_pdl:
        vllm.register()
    library, bundled = fake_vllm.wrapper._import_deep_gemm(), fake_vllm.bundled
    assert library.fp8_gemm_nt is deep_gemm.fp8_gemm_nt and fake_vllm.has_module("deep_gemm")
    assert library.fp8_mega_moe is bundled.fp8_mega_moe
    assert library.get_symm_buffer_for_mega_moe is bundled.get_symm_buffer_for_mega_moe
    library.set_pdl(True)
    assert set_pdl.call_args == bundled.set_pdl.call_args == mock.call(True)
    assert not hasattr(deep_gemm, "get_symm_buffer_for_mega_moe")


def test_a_vllm_with_no_bundled_library_gets_ours(fake_vllm):
    fake_vllm.bundled = None
    vllm.register()
    assert fake_vllm.wrapper._import_deep_gemm() is deep_gemm


def test_hooks_that_differ_give_a_warning_and_no_error(fake_vllm, log):
    vllm.register()
    assert len(log) == 1 and "does not fit this vLLM: ImportError" in log[0]


def test_another_platform_plugin_keeps_its_layers(fake_vllm, log):
    type(fake_vllm.platform).__module__ = "another_plugin"
    vllm.register()
    assert log == ["deep_gemm leaves every layer to vLLM: another plug-in provides the platform"]


def test_sglang_is_left_alone_when_off_or_unknown(versions, monkeypatch, log):
    versions["sglang"] = "1.1.0"
    sglang.register()
    monkeypatch.setenv(clients.OFF_VARIABLE, "1")
    sglang.register()
    assert [line.split(": ")[1] for line in log] == [
        "the plug-in knows SGLang 1.0, and this is 1.1.0",
        "DG_DISABLE_PLUGINS is set",
    ]


@pytest.mark.parametrize(("value", "invariant"), [("0", False), ("1", True), ("True", True)])
def test_sglangs_deterministic_inference_reaches_the_dense_gemms(value, invariant, versions, monkeypatch):
    monkeypatch.setattr(settings, "_deterministic", False)
    monkeypatch.setenv("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", value)
    monkeypatch.setenv(clients.OFF_VARIABLE, "1")  # SGLang calls the GEMMs even so.
    sglang.register()
    assert settings.batch_invariant() == invariant


def test_info_says_what_each_client_will_call(versions, monkeypatch, capsys):
    def lines():
        assert cli.main(["info"]) == 0
        return capsys.readouterr().out

    versions["transformers"] = "5.17.0"
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints([]))
    assert "vLLM 0.36.0 gets no layers from the plug-in: the plug-in's entry point is missing" in lines()

    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints([entry_point(group)]))
    monkeypatch.setattr(cli.info, "_has_hopper", lambda: True)
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    monkeypatch.setenv("SGLANG_PLUGINS", "")
    text = lines()
    assert "vLLM 0.36.0 gets no layers from the plug-in: VLLM_PLUGINS leaves out" in text
    assert re.search("SGLang 1.0.1 calls fp8_gemm_nt .*--moe-runner-backend deep_gemm, fp8_moe", text)
    assert re.search("transformers 5.17.0 .*deep_gemm.integrations.transformers.from_pretrained", text)

    versions.clear()
    assert "none of vLLM, SGLang and transformers is installed" in lines()


def test_interleaved_mxfp4_experts_with_biases(device, monkeypatch, log):
    monkeypatch.setattr(support, "DEVICE", device)
    checkpoint = support.Checkpoint(support.mxfp4, support.gpt_oss, hidden=96, inner=160, like_gpt_oss=True)
    layer = SimpleNamespace(w13_bias=checkpoint.b13, w2_bias=checkpoint.b2)
    (layer.w13_weight, layer.w13_scale, _), (layer.w2_weight, layer.w2_scale, _) = checkpoint.w13, checkpoint.w2
    experts = Experts(True, SwiGLU(7.0, 1.702, 1.0), interleaved=True, scale_name="scale", bias_name="bias")
    vars(layer).update(experts.repacked(layer))
    x, weights, ids = checkpoint.inputs(9)
    got = experts.run(layer, x, ids, weights)
    assert support.error(got, checkpoint.expected(x, weights, ids)) < support.EXPERTS_ERROR


def test_sglangs_bf16_logits(device):
    q, keys = (torch.randn(shape, device=device).to(torch.float8_e4m3fn) for shape in [(5, 32, 128), (40, 128)])
    scales, weights = torch.rand(40, device=device), torch.rand(5, 32, device=device).bfloat16()
    starts, ends = (torch.full((5,), at, dtype=torch.int32, device=device) for at in (3, 37))
    schedule = deep_gemm.get_mqa_logits_metadata_legacy(starts, ends, 40, 32)
    got = deep_gemm.fp8_fp4_mqa_logits_legacy(
        q, (keys, scales), weights, starts, ends, False, 0, torch.bfloat16, schedule
    )
    expected = ((q.float() @ keys.float().T).relu() * weights.float()[..., None]).sum(1) * scales
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got[:, 3:37].float(), expected[:, 3:37], rtol=0.01, atol=0)
