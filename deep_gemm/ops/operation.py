"""The skeleton of every operation: check, choose, plan, launch, register.

    @operation("scale", writes=("d",), rows={"d": -2}, ranges=range_of_m)
    def _scale(call: Call, d: Tensor, factor: float, op: str) -> None:
        call.check.tensor("d", d, (torch.float32,), 2)
        if not call.on_gpu:
            return reference.scale(d, factor)
        call.run([kernels.scale(call.view("d"), Arg("factor"), call.limits)])

The function sees only plain tensors, on one device, with no input in an output's memory. Whatever else PyTorch can hand
us goes through its dispatcher first, which costs more than the rest of a call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _in_functorch
from torch._C import (
    _increment_version,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from deep_gemm._C import Reader
from deep_gemm.ops import library
from deep_gemm.ops.call import Call
from deep_gemm.ops.checks import Checker
from deep_gemm.runtime import device, memory, plan, settings
from deep_gemm.runtime.reader import Kind, roles_of

R = TypeVar("R")
Ranges = Callable[[dict[str, Any]], Hashable]


class Operation(Generic[R]):
    """A function of a `Call`, tensors and scalars, whose annotations give the schema of its operator.

    name: The operator's, in `torch.ops.deepgemm_hopper`.
    label: What errors call the operation. By default that is the last argument.
    aliases: Maps the arguments to what errors call a tensor, where that is not its parameter's name.
    writes: The tensors that it writes. In compile mode it then launches nothing, unless `always_computes` is set.
    allocates: An output that the caller may leave None. It is then a new matrix like the first tensor, and is returned.
    in_place: For an input, the output that it may be identical to. By default a `c` may be `d`.
    fake: Takes the function's arguments, with symbolic sizes, and returns empty results. One with none needs none.
    uses_kernels: False if the function runs on any device by itself.
    ranges: Maps launch arguments to the range that one plan covers. With it, `Call.run` remembers its plan, and a call
        with the same signature and range skips the function. The signature is all that is not a launch argument.
    rows, any_strides, numbers: What is a launch argument, besides addresses and floats: the size `m` of these axes, the
        strides of these axes, and these integers. Axes count from the end.
    """

    def __init__(
        self,
        function: Callable[..., R],
        name: str,
        *,
        label: str | None = None,
        aliases: Callable[[tuple[Any, ...]], Mapping[str, str]] = lambda _: {},
        writes: tuple[str, ...] = (),
        allocates: str | None = None,
        in_place: Mapping[str, str] | None = None,
        always_computes: bool = False,
        fake: Callable[..., object] | None = None,
        uses_kernels: bool = True,
        ranges: Ranges | None = None,
        rows: Mapping[str, int] | None = None,
        any_strides: Mapping[str, Collection[int]] | None = None,
        numbers: Collection[str] = (),
    ) -> None:
        self._function = function
        self._label, self._aliases, self._fake = label, aliases, fake
        self._uses_kernels, self._ranges = uses_kernels, ranges
        self._skippable = bool(writes) and not always_computes
        self.operator = library.register(name, function, writes, self._kernel, self._fake_kernel, self._op)
        roles = roles_of(self.operator._schema, rows or {}, any_strides or {}, numbers, in_place or {"c": "d"})
        self._roles = {role.name: (i, role) for i, role in enumerate(roles)}
        self._reader = Reader([it._replace(kind=Kind.OPTIONAL_TENSOR) if it.name == allocates else it for it in roles])
        self._new_name, self._new_position = allocates or "", self._roles[allocates][0] if allocates else None
        self._tensors = [
            (i, role.name, role.kind == Kind.TENSOR) for i, role in enumerate(roles) if role.kind >= Kind.TENSOR
        ]
        self._outputs = [i for i, role in enumerate(roles) if role.written]

    def __call__(self, *args: Any) -> R:
        if (
            is_dynamo_compiling()
            or _is_torch_function_mode_enabled()
            or _len_torch_dispatch_stack()
            or _in_functorch()
            or _is_tracing()
            or forward_ad._current_level >= 0
            or (reading := self._reader.read(args, is_grad_enabled())) is None
        ):
            return self._dispatch(args)
        return self._run(args, reading)

    def _run(self, args: tuple[Any, ...], reading: tuple[tuple[Any, ...], torch.device, int, dict[str, Any]]) -> R:
        signature, where, index, arguments = reading
        op, stream, limits, key, found = self._label or args[-1], 0, None, None, None
        alignment = settings.alignment
        results: Any = None
        if self._uses_kernels and device.runs_kernels(op, where):
            stream = device.current_stream(index)
            limits = device.limits(index, stream)
            if self._ranges is not None:
                key = self, index, limits, signature, self._ranges(arguments), alignment
                found = plan.cache.get(key)
        new = None
        if self._new_position is not None and args[self._new_position] is None:
            if found is not None:  # The checks have passed, so this can take the shortest way.
                rows, columns = args[0].shape
                results = memory.allocator(index)((rows, columns), (columns, 1), args[0].dtype)
                arguments[self._new_name] = results.data_ptr()
                found.launch_with(stream, arguments)
                return results  # type: ignore[no-any-return]
            new, args = self._with_new_output(args)
            arguments[self._new_name] = new.data_ptr()
        skip = self._skippable and settings.this_thread.compile_only
        if found is None:
            call = Call(
                self, op, self._roles, args, signature[0], arguments, index, stream, limits, alignment, key, skip
            )
            results = self._function(call, *args)
        elif not self._outputs:
            results = found.launch(index, stream, arguments)
        elif not skip:
            found.launch_with(stream, arguments)
        for position in self._outputs:
            if (output := args[position]) is not None:
                _increment_version((output,))
        return results if new is None else new  # type: ignore[no-any-return]

    def _with_new_output(self, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        Checker(self._op(args)).strided(self._names(args)[0], args[0])
        new = torch.empty_like(args[0], memory_format=torch.contiguous_format)
        return new, tuple([new if i == self._new_position else x for i, x in enumerate(args)])

    def _dispatch(self, args: tuple[Any, ...]) -> R:
        if not is_dynamo_compiling() and _only_sets_the_default_device() and _has_no_subclass(args):
            with torch._C.DisableTorchFunction():
                return self(*args)
        if self._new_position is not None and args[self._new_position] is None:
            new, args = self._with_new_output(args)
            self(*args)
            return new  # type: ignore[no-any-return]
        check = Checker(self._op(args))
        for position, name in self._names(args).items():
            check.strided(name, args[position])
        results: R = self.operator(*args)
        return results

    def _kernel(self, *given: Any) -> Any:
        """What the dispatcher calls, once it has unwrapped all that it can."""
        args: tuple[Any, ...] = tuple(tuple(x) if isinstance(x, list) else x for x in given)
        if (reading := self._reader.read(args, False)) is not None:
            return self._run(args, reading)

        check, plain, names = self._check_devices(args), list(args), self._names(args)
        for position, name in names.items():
            x = Tensor.as_subclass(args[position], Tensor)
            check.allocated(name, x)
            plain[position] = x.resolve_neg()
        for output, other in self._reader.overlaps(tuple(plain)):
            if other in self._outputs:
                raise check.overlap(names[output], plain[output], None if other == output else names[other])
            plain[other] = plain[other].clone()
        reading = self._reader.read(args := tuple(plain), False)
        assert reading is not None
        results = self._run(args, reading)
        for position in self._outputs:
            if given[position] is not None and given[position].is_neg():
                given[position].copy_(plain[position])
        return results

    def _fake_kernel(self, *args: Any) -> object:
        self._check_devices(args)  # One meta tensor among real ones is enough to get here.
        return self._fake(*args) if self._fake else None

    def _check_devices(self, args: tuple[Any, ...]) -> Checker:
        check = Checker(self._op(args))
        for position, name in self._names(args).items():
            check.device(name, args[position], args[0].device)
        return check

    def _names(self, args: tuple[Any, ...]) -> dict[int, str]:
        """By position, what errors call each argument that must be a tensor."""
        aliases = self._aliases(args)
        return {i: aliases.get(name, name) for i, name, required in self._tensors if required or args[i] is not None}

    def _op(self, args: tuple[Any, ...]) -> str:
        return self._label or args[-1]


def operation(name: str, **options: Any) -> Callable[[Callable[..., R]], Operation[R]]:
    """`Operation` as a decorator."""
    return lambda function: Operation(function, name, **options)


def _only_sets_the_default_device() -> bool:
    """Whether the one function mode is that of `torch.device(...)`, which has nothing to say to us."""
    return (
        _is_torch_function_mode_enabled()
        and torch._C._len_torch_function_stack() == 1
        and type(torch._C._get_function_stack_at(0)) is DeviceContext
    )


def _has_no_subclass(args: tuple[Any, ...]) -> bool:
    return all(kind is torch.nn.Parameter or not issubclass(kind, Tensor) for kind in {*map(type, args)} - {Tensor})
