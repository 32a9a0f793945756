"""The Python side of a loader, main loop, scheduler or epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs.gemm import Gemm
from deep_gemm.configs.launch import Values
from deep_gemm.jit.layout import Struct

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig
    from deep_gemm.configs.tactic import Tactic


@dataclass(frozen=True)
class Plugin:
    """Its fields are what is compiled in. Generated source asserts `params` and `shared_bytes` against the header."""

    header: ClassVar[str]  # Relative to `include/deep_gemm`. Only kernels that use the plug-in include it.
    template: ClassVar[str]
    params: ClassVar[Struct] = Struct.of()

    def cpp(self, config: GemmConfig) -> str:
        return f"{self.template}<{', '.join(['Config', *map(str, self.arguments(config))])}>"

    def arguments(self, config: GemmConfig) -> tuple[int | str, ...]:
        """Of the template, after `Config`."""
        return ()

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 0

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        """What goes into `params`."""
        return {}
