"""The native launcher. Use it through `deep_gemm.runtime`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from deep_gemm.runtime.reader import Role

_Value: TypeAlias = int | tuple[int, int, int, int]  # A constant, or an `Arg` with an index in place of its name.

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

class Launch:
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

class Plan:
    def __init__(
        self,
        launches: Sequence[Launch],
        names: Sequence[str],
        scratch: Sequence[_Value],
        allocate: Callable[[int], object],
    ) -> None:
        """Indices count the scratch buffers, whose sizes in bytes are `scratch`, and then `names`."""

    def launch(self, stream: int, /, **arguments: float) -> None:
        """Queues each kernel whose grid is not empty. Spare arguments are ignored."""

    def launch_with(self, stream: int, arguments: dict[str, Any], /) -> None:
        """`launch(stream, **arguments)` without the copies. No other thread may change the dict meanwhile."""

class Reader:
    def __init__(self, roles: Sequence[Role]) -> None: ...
    def read(
        self, arguments: tuple[Any, ...], refuse_gradients: bool, /
    ) -> tuple[tuple[Any, ...], torch.device, int, dict[str, Any]] | None:
        """The signature, the device, its index or -1, and the launch arguments.

        None unless all tensors are plain, on one device, in memory of their own and clear of the outputs.
        """

    def overlaps(self, arguments: tuple[Any, ...], /) -> list[tuple[int, int]]:
        """Pairs of positions: an output, and a tensor that may share memory with it, which can be that output."""

def green_context_sms(device: int, stream: int, /) -> int:
    """The SMs of the green context that runs the stream's work, or 0 if none does."""
