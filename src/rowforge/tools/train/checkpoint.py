"""The state of an unfinished run, kept beside its output. It is safetensors, so resuming runs no code from it."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.runtime.saved import write_tensors
from rowforge.tools.train.options import Job

VERSION = 1


class Checkpoint:
    def __init__(self, job: Job) -> None:
        self.path = job.out.with_name(f"{job.out.name}.checkpoint")
        with job.table.open("rb") as table:
            digest = hashlib.file_digest(table, "sha256")
        # When to stop may change between runs. All else decides the weights.
        recipe = replace(job.recipe, epochs=1, patience=1)
        digest.update(repr((VERSION, job.model, job.task, job.layout, recipe, job.test is None)).encode())
        self.run = digest.hexdigest()

    def read(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if not self.path.exists():
            return None
        advice = "Pass --restart to discard it, or choose another --out."
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("run") != self.run:
                    raise BadInput(f"{self.path} is from an unfinished run with another table or options. {advice}")
                return {name: file.get_tensor(name).clone() for name in file.keys()}, json.loads(metadata["position"])  # noqa: SIM118
        except SafetensorError as error:
            raise BadInput(f"{self.path} is damaged ({error}). {advice}") from None

    def write(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        write_tensors(self.path, tensors, {"run": self.run, "position": json.dumps(position)})

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
