"""The native launcher. Use it through `deep_gemm.runtime`."""

from collections.abc import Sequence
from typing import TypeAlias

_Value: TypeAlias = int | tuple[int, int, int, int]  # A constant, or an `Arg`.

class Kernel:
    def __init__(self, cubin: bytes, name: str) -> None: ...

class Parameters:
    def __init__(self, constants: bytes, /) -> None: ...
    def add_int32(self, name: str, offset: int, value: _Value, /) -> None: ...
    def add_int64(self, name: str, offset: int, value: _Value, /) -> None: ...
    def add_float32(self, name: str, offset: int, value: _Value, /) -> None: ...
    def add_tensor_map(
        self,
        name: str,
        offset: int,
        dtype: str,
        address: _Value,
        sizes: Sequence[_Value],
        strides: Sequence[_Value],
        box: Sequence[int],
        swizzle: int,
        l2_promotion: int,
        /,
    ) -> None: ...

class Plan:
    def __init__(
        self,
        kernel: Kernel,
        device: int,
        parameters: Parameters,
        grid: Sequence[_Value],
        threads: int,
        shared_bytes: int,
        cluster: int,
        pdl: bool,
    ) -> None: ...
    @property
    def name(self) -> str:
        """The kernel's symbol."""

    def launch(self, stream: int, /, *arguments: float) -> None:
        """Queues the kernel, unless its grid is empty or compile mode is on. Spare arguments are ignored."""

def set_compile_only(flag: bool, /) -> None: ...
def get_compile_only() -> bool: ...
