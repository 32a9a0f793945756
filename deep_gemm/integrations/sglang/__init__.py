"""The plug-in that SGLang loads in each of its processes. Its dense layers call `fp8_gemm_nt` without one."""

from __future__ import annotations

from deep_gemm.integrations.clients import SGLANG, Declined


def register() -> None:
    """The entry point."""
    try:
        SGLANG.check()

        from deep_gemm.integrations.sglang import layers

        layers.install()
    except Declined as reason:
        SGLANG.report_declined("the experts", reason)
    except (ImportError, AttributeError) as error:
        SGLANG.report_failure(error)
