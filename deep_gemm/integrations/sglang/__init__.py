"""The plug-in that SGLang loads in each of its processes. Its dense layers call `fp8_gemm_nt` without one."""

from __future__ import annotations

import os

from deep_gemm.integrations.clients import SGLANG, Declined
from deep_gemm.runtime.settings import use_deterministic_algorithms


def register() -> None:
    """The entry point."""
    # SGLang sets this for its workers, and counts on GEMMs whose bits do not depend on M, whatever we decline.
    if os.environ.get("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", "").lower() in ("1", "true"):
        use_deterministic_algorithms(True)
    try:
        SGLANG.check()

        from deep_gemm.integrations.sglang import layers

        layers.install()
    except Declined as reason:
        SGLANG.report_declined("the experts", reason)
    except (ImportError, AttributeError) as error:
        SGLANG.report_failure(error)
