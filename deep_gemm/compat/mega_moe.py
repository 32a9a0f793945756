"""DeepGEMM's fused expert-parallel layer, which we lack.

SGLang rearranges its weights for these functions. If it then cannot find them, it runs other kernels on those weights.
"""

from __future__ import annotations

from typing import NoReturn


def fp8_mega_moe(*args: object, **kwargs: object) -> NoReturn:
    """Raises NotImplementedError."""
    _refuse("fp8_mega_moe")


def mega_moe_pre_dispatch_sm90(*args: object, **kwargs: object) -> NoReturn:
    """Raises NotImplementedError."""
    _refuse("mega_moe_pre_dispatch_sm90")


def _refuse(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: this deep_gemm has no kernel that fuses the experts with their all-to-all. "
        "In SGLang, choose an --moe-a2a-backend other than megamoe; on one GPU, call fp8_moe"
    )
