"""Scores the pieces of a table on Ray Data. Tasks read, actors hold the model, and the driver gets rows in order."""

import logging
import os
import pickle
import secrets
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import pyarrow as pa

from rowforge.core.errors import RowforgeError, Unsupported
from rowforge.tools.score.parts import Piece
from rowforge.tools.score.work import Recipe, scored
from rowforge.tools.train.rows import Rows

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # Despite its name, 0 keeps Ray on loopback on every system.


def on_ray(address: str, recipe: Recipe, pieces: Sequence[Piece]) -> Generator[Rows, None, None]:
    with _local_cluster() if address == "local" else _joined(address) as ray:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1 << 20  # So that a batch moves on as soon as it is made.
        context.max_consecutive_actor_init_deaths = 3  # By default, one killed while it loads ends the run.
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        on_gpus = str(recipe.options.get("device")).startswith("cuda")
        # Ray shows an actor its own GPU as the first, may show every GPU to one that claims none, and keeps the
        # user's OMP_NUM_THREADS.
        recipe = replace(recipe, options=recipe.options | {"device": "cuda" if on_gpus else "cpu", "threads": 1})
        if not (workers := int(ray.cluster_resources().get("GPU" if on_gpus else "CPU", 0))):
            raise Unsupported(f"The Ray cluster has no {'GPU' if on_gpus else 'CPU'} to score on.")
        parcels = ray.data.from_arrow([_parcel(piece) for piece in pieces])
        # Readers claim no CPU, or the actors would leave them none.
        readers = ray.data.TaskPoolStrategy(size=workers)
        read = parcels.map_batches(_read, compute=readers, num_cpus=0, **_ONE_BY_ONE)
        results = read.map_batches(
            Worker,
            fn_constructor_args=(recipe,),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            **{"num_gpus" if on_gpus else "num_cpus": 1},
            **_ONE_BY_ONE,
        )
        try:
            for parcel in results.iter_batches(**_ONE_BY_ONE):
                if isinstance(content := _open(parcel), RowforgeError):
                    raise content
                yield content
        except ray.exceptions.RayError as error:
            raise Unsupported(f"Ray couldn't finish the run: {error}") from None


_ONE_BY_ONE: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}


def _parcel(content: Any) -> pa.Table:
    """Files may differ in their types, so Ray gets one opaque cell. An error travels as one too, and keeps its turn."""
    return pa.table({"parcel": pa.array([pickle.dumps(content)], pa.large_binary())})


def _open(parcel: pa.Table) -> Any:
    return pickle.loads(parcel["parcel"][0].as_buffer())


def _read(parcel: pa.Table) -> Iterator[pa.Table]:
    try:
        yield from map(_parcel, _open(parcel))
    except RowforgeError as error:
        yield _parcel(error)


class Worker:
    def __init__(self, recipe: Recipe) -> None:
        self.keep = recipe.keep
        try:
            self.scorer: Any = recipe.scorer()
        except RowforgeError as error:
            self.scorer = error

    def __call__(self, parcel: pa.Table) -> pa.Table:
        content = _open(parcel)
        try:
            if errors := [x for x in (self.scorer, content) if isinstance(x, RowforgeError)]:
                raise errors[0]
            return _parcel(scored(self.scorer, self.keep, content))
        except RowforgeError as error:
            return _parcel(error)


@contextmanager
def _joined(address: str, **options: Any) -> Iterator[Any]:
    with mock.patch.dict(os.environ, _QUIET):
        import ray.data

        try:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise Unsupported(f"--ray {address}: {error}") from None
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _local_cluster() -> Iterator[Any]:
    """One that only this user can reach, and that contacts nothing else.

    By default Ray listens on every interface, without a password. Even with the dashboard and usage statistics off, its
    API server asks cloud metadata services where it is, and no option leaves that server out.
    """
    private = {_LOOPBACK: "0", **_QUIET}
    private |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        mock.patch.dict(os.environ, private),
        tempfile.TemporaryDirectory(None, "ray", ignore_cleanup_errors=True) as tmp,
    ):
        from ray._private import node, ray_constants

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise Unsupported(f"Ray was imported before, and would listen on the network. Set {_LOOPBACK}=0 first.")
        no_tpus = {"TPU": 0}  # Looking for them also asks a metadata service.
        with (
            mock.patch.object(node.Node, "start_api_server"),
            _joined("local", resources=no_tpus, include_dashboard=False, _temp_dir=tmp) as ray,
        ):
            yield ray
