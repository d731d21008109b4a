"""Turns running out of memory into a message. Linux would grant the memory, then kill the process without a word."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rowforge.core.errors import BadInput
from rowforge.tools.footprint import available_bytes, mapped_bytes
from rowforge.tools.words import size

_ADVICE = "Pass a smaller --batch, or --preset small for a built-in model."


def require_memory(needed: int, what: str) -> None:
    free = available_bytes()
    if free is not None and needed > free:
        raise BadInput(f"{what} need at least {size(needed)} of memory, and {size(free)} is free. {_ADVICE}")


@contextmanager
def within_memory() -> Iterator[None]:
    """Inside, an allocation past the memory that is free now fails, and that is reported as bad input."""
    free = available_bytes()
    try:
        with _limited_to(free):
            yield
    except Exception as error:
        if not (cause := _out_of_memory(error)):
            raise
        room = f" ({size(free)} was free)" if free and not isinstance(cause, torch.OutOfMemoryError) else ""
        raise BadInput(f"Memory ran out{room}. {_ADVICE}") from None


@contextmanager
def _limited_to(free: int | None) -> Iterator[None]:
    mapped = mapped_bytes()
    if free is None or mapped is None or torch.cuda.device_count():  # CUDA's driver maps far more than it uses.
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = mapped + free if soft == resource.RLIM_INFINITY else min(soft, mapped + free)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _out_of_memory(error: BaseException | None) -> BaseException | None:
    """The error, or the one behind it, that says so."""
    direct = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    if direct or error is None:
        return error
    return _out_of_memory(error.__cause__ or error.__context__)
