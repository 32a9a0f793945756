"""A kernel as a value, and the source that instantiates it."""

from __future__ import annotations

from dataclasses import dataclass

from deep_gemm.jit.layout import Struct


@dataclass(frozen=True)
class KernelSpec:
    """Everything that decides a kernel's machine code. It can be listed, compiled and cached with no GPU.

    `template<Config>` must offer `Params`, `kThreads`, `kMinBlocks`, `kSharedBytes` and `run(const Params&)`.
    """

    name: str  # The C symbol, which profilers show.
    headers: tuple[str, ...]  # Relative to `deep_gemm/include`.
    template: str  # A class template in namespace `deep_gemm`.
    config: tuple[tuple[str, int | bool | str], ...]  # Members of `Config`: constants, or types given by name.
    params: Struct
    threads: int
    shared_bytes: int = 0  # The part of dynamic shared memory whose size is fixed at compile time.

    @property
    def includes(self) -> tuple[str, ...]:
        """Every header that the generated source names."""
        return ("deep_gemm/nvrtc.cuh", "deep_gemm/fields.cuh", *self.headers)

    def source(self) -> str:
        facts = [
            f"Kernel::kThreads == {self.threads}",
            f"Kernel::kSharedBytes == {self.shared_bytes}",
            *self.params.facts("Kernel::Params"),
        ]
        lines = [
            *(f"#include <{header}>" for header in self.includes),
            "",
            "using namespace deep_gemm;",
            "",
            "struct Config {",
            *(f"    {_member(name, value)};" for name, value in self.config),
            "};",
            f"using Kernel = {self.template}<Config>;",
            "",
            *(f"static_assert({fact});" for fact in facts),
            "",
            'extern "C" __global__ __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)',
            f"void {self.name}(const __grid_constant__ Kernel::Params params) {{ Kernel::run(params); }}",
        ]
        return "\n".join(lines) + "\n"


def _member(name: str, value: int | bool | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value}"
    return f"static constexpr {type(value).__name__} {name} = {str(value).lower()}"
