"""The plug-in that vLLM loads in each of its processes."""

from __future__ import annotations

from collections.abc import Callable

from deep_gemm.integrations.clients import PLUGIN_NAME, VLLM, Declined, require, turned_off
from deep_gemm.integrations.vllm import bundled


def register() -> None:
    """The entry point. It starts no CUDA, as vLLM may yet fork, and raises nothing, as that would stop vLLM."""
    steps: list[Callable[[], None]] = [_choose_library, _take_layers, _keep_rust_frontend]
    for step in steps:
        try:
            step()
        except Declined as reason:
            VLLM.report_declined("every layer", reason)
        except Exception as error:
            VLLM.report_failure(error)


def _on_hopper() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))  # This asks NVML.


def _choose_library() -> None:
    if _on_hopper() and not turned_off():
        bundled.share()
    else:
        bundled.step_aside()


def _take_layers() -> None:
    from vllm.platforms import current_platform

    VLLM.check()
    require(_on_hopper(), "the GPU is no Hopper")
    require(type(current_platform).__module__ == "vllm.platforms.cuda", "another plug-in provides the platform")

    from deep_gemm.integrations.vllm import layers

    layers.install()


def _keep_rust_frontend() -> None:
    """With VLLM_USE_RUST_FRONTEND=auto, any plug-in that vLLM does not list as harmless costs it that front end."""
    try:
        from vllm.entrypoints.launchers import frontend_selection
    except ImportError:  # This version makes no such choice.
        return
    frontend_selection._FRONTEND_NEUTRAL_GENERAL_PLUGINS |= {("deep-gemm", PLUGIN_NAME)}
