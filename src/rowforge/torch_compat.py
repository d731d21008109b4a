"""Every private part of torch that rowforge uses. They change between releases, and this is where to mend them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
    treespec_dumps,
    treespec_loads,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "treespec_dumps",
    "treespec_loads",
]


def schema(op: OpOverload) -> Any:
    return op._schema


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by the name in its schema, in order, with defaults filled in."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether Dynamo lifted this argument of a graph out of a module, as it does parameters and buffers."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {}) or isinstance(
        placeholder.meta.get("example_value"), torch.nn.Parameter
    )


def python_dispatcher() -> Any:
    """Without it, some operators fix the value of a symbolic size."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def python_source(expression: Any) -> str:
    """A SymPy expression over sizes, as Python."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))
