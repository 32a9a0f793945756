"""What an operation must know of its device: whether kernels run there, on which stream and on how many SMs."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from functools import cache

import torch

from deep_gemm import _C
from deep_gemm.configs.launch import Limits
from deep_gemm.configs.params import MAX_CLUSTER
from deep_gemm.errors import InputError
from deep_gemm.runtime import hardware, settings


class ReferenceWarning(UserWarning):
    """An operation ran as plain PyTorch, which is far slower than the kernels. Given once for each device."""


def _public_current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


# torch's private getter builds no `Stream` object, which would take microseconds. CPU builds lack it.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)

_hoppers: set[torch.device] = set()
_warned: dict[torch.device, object] = {}


def limits(device: int, stream: int) -> Limits:
    """What a call on this stream may use, now."""
    green_sms = _C.green_context_sms(device, stream)
    return _limits(device, green_sms, settings.num_sms, settings.batch_invariant(), settings.pdl)


@cache
def _limits(device: int, green_sms: int, budget: int, batch_invariant: bool, pdl: bool) -> Limits:
    gpu = hardware.gpu(device)
    if budget > gpu.sm_count:  # `set_num_sms` cannot tell before CUDA has started.
        raise InputError(f"set_num_sms was given {budget}, but the {gpu.name} has only {gpu.sm_count} SMs")
    sms = min(budget or gpu.sm_count, green_sms or gpu.sm_count)
    all_sms = sms == gpu.sm_count
    # A green context's SMs may lie in pairs all over the chip. Under PDL, the next kernel's early CTAs would take the
    # SMs that a budget spares.
    return Limits(sms, all_sms, 2 if green_sms else MAX_CLUSTER, batch_invariant, pdl and all_sms)


def runs_kernels(op: str, device: torch.device) -> bool:
    """True on Hopper, and False where `op` should run its reference. Raises NotImplementedError if neither may run."""
    if device in _hoppers:
        return True
    if device.type == "cpu":
        _warn_once(op, device, "the CPU")
        return False

    where = f"device {device}"
    if device.type == "cuda":
        if device.index is None:
            return runs_kernels(op, torch.device("cuda", torch.cuda.current_device()))
        gpu = hardware.gpu(device.index)
        if gpu.is_hopper:
            _hoppers.add(device)
            return True
        where = f"{gpu.name} ({device}, compute capability {gpu.capability[0]}.{gpu.capability[1]})"

    if os.environ.get("DG_ALLOW_REFERENCE") != "1":
        raise NotImplementedError(
            f"{op}: the kernels need an NVIDIA Hopper GPU (compute capability 9.0), but the tensors are on {where}. "
            "Set DG_ALLOW_REFERENCE=1 to run the slow plain-PyTorch reference there."
        )
    _warn_once(op, device, where)
    return False


def _warn_once(op: str, device: torch.device, where: str) -> None:
    mine = object()  # Of threads that race, exactly one gets its own back.
    if _warned.setdefault(device, mine) is mine:
        warnings.warn(
            f"{op}: the tensors are on {where}, so deep_gemm runs its slow plain-PyTorch reference, not its kernels",
            ReferenceWarning,
            stacklevel=user_stacklevel(),
        )


def user_stacklevel() -> int:
    """For a warning that the caller gives: the level of the nearest frame that is neither ours nor torch's."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("deep_gemm", "torch"):
        frame, level = frame.f_back, level + 1
    return level
