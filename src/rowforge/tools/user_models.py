"""A SOURCE of the form `file.py:function`: the user's own code, which builds a model and draws its inputs."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rowforge.core.accuracy import Inputs
from rowforge.core.errors import BadInput

USUAL_BATCH = 512
_CONTRACT = "It has to return (model, draw), where draw(rows) gives a tuple of the model's arguments."


def is_user_model(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


@dataclass(frozen=True)
class UserModel:
    name: str
    model: nn.Module
    _draw: Callable[[int], Any]

    @classmethod
    def load(cls, name: str) -> "UserModel":
        """Runs the file, with its folder on the import path, as Python runs a script."""
        file, _, function = name.rpartition(":")
        if not Path(file).is_file():
            raise BadInput(f"{file}: no such file.")
        if (folder := str(Path(file).resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        with _users_code(name, seed=0):
            names = runpy.run_path(file, run_name=Path(file).stem)
        if not callable(names.get(function)):
            raise BadInput(f"{file} has no function {function!r}.")
        with _users_code(name, seed=0):
            built = names[function]()
        match built:
            case (nn.Module() as model, draw) if callable(draw):
                return cls(name, model.eval().requires_grad_(False), draw)
        raise BadInput(f"{name} didn't return a model and a function. {_CONTRACT}")

    def draw(self, rows: int | None, seed: int) -> Inputs:
        with _users_code(self.name, seed):
            inputs = self._draw(rows or USUAL_BATCH)
        if not isinstance(inputs, tuple):
            raise BadInput(f"{self.name}: its draw gave a {type(inputs).__name__}. {_CONTRACT}")
        return inputs

    def try_on(self, inputs: Inputs) -> None:
        with _users_code(self.name, seed=0), torch.no_grad():
            self.model(*inputs)


@contextmanager
def _users_code(name: str, seed: int) -> Iterator[None]:
    """Standard output is kept for the command's result."""
    try:
        with torch.random.fork_rng([]), redirect_stdout(sys.stderr):
            torch.default_generator.manual_seed(seed)
            yield
    except (Exception, SystemExit) as error:  # It may raise anything.
        file = name.rpartition(":")[0]
        lines = [f", line {at.lineno}" for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"{name}{''.join(lines[-1:])}: {type(error).__name__}: {cause}") from error
