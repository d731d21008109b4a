"""How a model's arguments nest and what its tensors are, and the generated function that holds a call to that."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from rowforge.core.errors import BadArgument
from rowforge.torch_compat import TreeSpec, tree_flatten, tree_unflatten


@dataclass(frozen=True)
class Slot:
    """Where a tensor goes."""

    dtype: torch.dtype
    device: torch.device
    rank: int


@dataclass(frozen=True)
class Packed:
    """A container other than a tuple, list or dict, which PyTorch knows how to take apart."""

    spec: TreeSpec
    leaves: tuple[Any, ...]


def skeleton(tree: Any) -> Any:
    """The same tree, without its tensors. What remains is part of the compiled model, and can't change."""
    if isinstance(tree, Tensor):
        return Slot(tree.dtype, tree.device, tree.ndim)
    if type(tree) in (tuple, list):
        return type(tree)(map(skeleton, tree))
    if type(tree) is dict:
        return {key: skeleton(item) for key, item in tree.items()}
    leaves, spec = tree_flatten(tree)
    return tree if spec.is_leaf() else Packed(spec, tuple(map(skeleton, leaves)))


def has_dict(tree: Any) -> bool:
    return type(tree) is dict or (type(tree) in (tuple, list) and any(map(has_dict, tree)))


def reverse_dicts(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: reverse_dicts(item) for key, item in reversed(tree.items())}
    return type(tree)(map(reverse_dicts, tree)) if type(tree) in (tuple, list) else tree


class Source:
    """Python source under construction. Objects, users' strings among them, are only ever referred to by name."""

    def __init__(self, parameters: str) -> None:
        self.lines = [f"def function({parameters}):"]
        self.names: dict[str, Any] = {}

    def add(self, line: str) -> None:
        self.lines.append(f"    {line}")

    def name(self, value: Any) -> str:
        name = f"known{len(self.names)}"
        self.names[name] = value
        return name

    def build(self) -> Callable[..., Any]:
        exec(compile("\n".join(self.lines), "<rowforge guard>", "exec"), self.names)
        return self.names["function"]


class Structure:
    """`flatten(args, kwargs)` returns the tensors in order, or raises an error that names the argument."""

    def __init__(self, args: Mapping[str, Any], kwargs: Mapping[str, Any], *, ordered: bool) -> None:
        """Both hold skeletons, by the name of the parameter. With `ordered`, the order of a dict's keys matters."""
        self.args, self.kwargs, self.ordered = dict(args), dict(kwargs), ordered
        self.labels: list[str] = []
        self.slots: list[Slot] = []
        self._source = source = Source("args, kwargs")
        self._tensors: list[str] = []
        keywords = source.name(frozenset(kwargs))
        source.add(f"if len(args) != {len(args)} or kwargs.keys() != {keywords}:")
        source.add(f"    args, kwargs = {source.name(self._rebound)}(args, kwargs)")
        for index, (label, part) in enumerate(args.items()):
            self._take(f"args[{index}]", part, label)
        for label, part in kwargs.items():
            self._take(f"kwargs[{source.name(label)}]", part, label)
        source.add(f"return [{', '.join(self._tensors)}]")
        self.flatten = source.build()

    def unflatten(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = iter(tensors)

        def filled(part: Any) -> Any:
            if isinstance(part, Packed):
                return tree_unflatten(list(map(filled, part.leaves)), part.spec)
            if type(part) is dict:
                return {key: filled(item) for key, item in part.items()}
            if type(part) in (tuple, list):
                return type(part)(map(filled, part))
            return next(rest) if isinstance(part, Slot) else part

        return filled(tuple(self.args.values())), filled(self.kwargs)

    def find(self, name: Any) -> list[int]:
        """The tensors in the argument at a position or of a name, or under a dict key at any depth."""
        arguments = list(self.args)
        start = arguments[name] if type(name) is int and -len(arguments) <= name < len(arguments) else name
        return [
            at
            for at, label in enumerate(self.labels)
            if label == start
            or label.startswith((f"{start}[", f"{start}<"))
            or (type(name) is str and f"[{name!r}]" in label)
        ]

    def _take(self, expression: str, part: Any, label: str) -> None:
        source = self._source
        x = f"x{len(source.lines)}"
        source.add(f"{x} = {expression}")

        def require(condition: str) -> None:
            source.add(f"if not ({condition}): {source.name(_refuse)}({source.name(label)}, {source.name(part)}, {x})")

        if isinstance(part, Slot):
            placed = f"{x}.is_cpu" if part.device.type == "cpu" else f"{x}.device == {source.name(part.device)}"
            plain = f"(type({x}) is {source.name(Tensor)} or {source.name(_is_plain)}({x}))"
            plain += f" and {x}.layout is {source.name(torch.strided)}"
            require(f"{plain} and {x}.dtype is {source.name(part.dtype)} and {placed} and {x}.ndim == {part.rank}")
            self._tensors.append(x)
            self.labels.append(label)
            self.slots.append(part)
        elif isinstance(part, tuple | list):
            require(f"isinstance({x}, (tuple, list)) and len({x}) == {len(part)}")
            for index, item in enumerate(part):
                self._take(f"{x}[{index}]", item, f"{label}[{index}]")
        elif isinstance(part, dict):
            require(f"isinstance({x}, (dict, {source.name(Mapping)})) and {x}.keys() == {source.name(frozenset(part))}")
            if self.ordered:
                require(f"list({x}) == {source.name(list(part))}")
            for key, item in part.items():
                self._take(f"{x}[{source.name(key)}]", item, f"{label}[{key!r}]")
        elif isinstance(part, Packed):
            source.add(f"{x}_leaves, spec = {source.name(tree_flatten)}({x})")
            require(f"spec == {source.name(part.spec)}")
            for index, item in enumerate(part.leaves):
                self._take(f"{x}_leaves[{index}]", item, f"{label}<{index}>")
        else:
            require(f"type({x}) is {source.name(type(part))} and {x} == {source.name(part)}")

    def _rebound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call may name what the example gave by position, as `model(**batch)` does."""
        named = list(self.args)[len(args) :]
        if len(args) <= len(self.args) and kwargs.keys() == {*named, *self.kwargs}:
            return (*args, *map(kwargs.get, named)), kwargs
        expected = ", ".join([*self.args, *(f"{name}=" for name in self.kwargs)])
        given = ", ".join([f"{len(args)} by position", *(f"{name}=" for name in kwargs)])
        raise BadArgument(f"Pass the arguments as in the example: ({expected}). This call has {given}.")


def _is_plain(x: Any) -> bool:
    """A subclass that takes over dispatch has no memory of its own for native code to read."""
    return isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _refuse(label: str, expected: Any, given: Any) -> NoReturn:
    if isinstance(expected, dict) and isinstance(given, Mapping):
        missing, extra = [key for key in expected if key not in given], [key for key in given if key not in expected]
        problems = [f"lacks {missing}"] * bool(missing) + [f"has {extra}, which the example didn't"] * bool(extra)
        problems = problems or [f"has to be in the example's order, which the model depends on: {list(expected)}"]
        raise BadArgument(f"{label} {' and '.join(problems)}.")
    found = _describe(skeleton(given))
    if isinstance(given, Tensor) and not (_is_plain(given) and given.layout is torch.strided):
        found = f"a {type(given).__name__} with layout {given.layout}"
    raise BadArgument(f"{label} has to be {_describe(expected)}, as in the example, but it is {found}.")


def _describe(part: Any) -> str:
    if isinstance(part, Slot):
        return f"a {part.rank}-dimensional {str(part.dtype).removeprefix('torch.')} tensor on {part.device}"
    if isinstance(part, tuple | list | dict):
        return f"a {type(part).__name__} of {len(part)}"
    if isinstance(part, Packed):
        return f"a {part.spec.type.__name__} of {len(part.leaves)}"
    return repr(part) if isinstance(part, int | float | str | None) else f"a {type(part).__name__}"
