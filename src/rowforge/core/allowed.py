"""Which operators a file may name, be it a dump or a saved model."""

import re
from functools import cache
from typing import Any

from rowforge.torch_compat import OpOverload, is_dispatched

# ATen operators that reach files, the terminal or raw memory, or that trust their arguments.
FORBIDDEN = re.compile(
    r"from_file|_print|set_?$|set_data|record_stream|_?pin_memory|_?resize(?!_as)|_reshape_alias|_?backward$|_make_"
    r"|_test_|_foobar|_cufft|.*sparse|.*nested|.*mkldnn|_unsafe_|_sink_tokens|_?copy_strided"
)


def check(op: OpOverload) -> None:
    if not is_allowed(op):
        raise PermissionError(f"{op} isn't a plain tensor operation")


@cache
def is_allowed(op: OpOverload) -> bool:
    return op.namespace in ("aten", "prims") and is_dispatched(op) and not FORBIDDEN.match(name_of(op))


def name_of(op: Any) -> str:
    """`add` for aten.add.Tensor."""
    return op.__name__.partition(".")[0]
