"""The library's exceptions."""


class InputError(ValueError, RuntimeError):
    """An argument has the wrong shape, strides, dtype, device or value.

    Existing programs catch either base class for such faults, so it is both.
    """


class JitError(RuntimeError):
    """A kernel is in no cache and could not be compiled."""
