"""Lets consecutive layers with one input, such as attention's projections, keep one FP8 copy of it for backward."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from deep_gemm.runtime import device


class _Offer(NamedTuple):
    source: weakref.ref[Tensor]
    storage: torch.UntypedStorage  # Held so that other data, given to the source's `.data`, cannot take its address.
    state: tuple[object, ...]
    copy: Tensor


_last: _Offer | None = None  # Until its source dies, the next offer is made, or a backward pass starts.


def may_share(x: Tensor) -> bool:
    """A leaf may be a buffer that is refilled behind autograd's back. Tracers and CUDA graphs must see every cast."""
    return (
        not is_dynamo_compiling()
        and type(x) is Tensor
        and not x.is_leaf
        and not _len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def find(x: Tensor) -> Tensor | None:
    last = _last
    return last.copy if last is not None and last.source() is x and last.state == _state(x) else None


def offer(x: Tensor, copy: Tensor) -> None:
    global _last
    _last = _Offer(weakref.ref(x, _drop), x.untyped_storage(), _state(x), copy)


def forget() -> None:
    global _last
    if not is_dynamo_compiling():
        _last = None


def _drop(_: object) -> None:
    forget()


def _state(x: Tensor) -> tuple[object, ...]:
    stream = device.current_stream(x.get_device()) if x.is_cuda else 0
    return x._version, x.data_ptr(), x.shape, x.stride(), stream
