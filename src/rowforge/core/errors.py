"""The errors that rowforge raises on purpose. Each says where, what, and what to do."""


class RowforgeError(Exception):
    """The base of them all. Commands print the message alone and exit with `exit_status`."""

    exit_status = 2


class BadInput(RowforgeError, ValueError):
    """A file, option or value that can't be used as given."""


class BadArgument(BadInput, RuntimeError):
    """An argument of a compiled model has the wrong structure, shape, dtype or device."""


class OutOfRange(BadArgument, IndexError):
    """An id or offset points outside its table. Eager raises IndexError or RuntimeError, so this is both."""


class Overlap(BadArgument):
    """An argument that the model writes to shares memory with another."""


class CaptureError(RowforgeError, RuntimeError):
    """The model can't be turned into one graph."""


class Unsupported(RowforgeError, NotImplementedError):
    """What was asked for is valid, but rowforge can't do it."""


class CheckFailed(RowforgeError, AssertionError):
    """The compiled model wasn't shown to agree with PyTorch."""

    exit_status = 1

    def __init__(self, message: str, compiled: object = None) -> None:
        super().__init__(message)
        self.compiled = compiled  # The model that failed, for the tools that look for the fault.
