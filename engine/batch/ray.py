"""Rows answered on Ray Data: one task reads the file here, and a pool of actors holds the model."""

import logging
import pickle
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import ray
from ray.data import ActorPoolStrategy, DataContext, ExecutionResources
from ray.exceptions import RayError

from engine.batch.replies import Line, Origin, changes, origin_of, reply_lines
from engine.batch.run import Replies, RowReader
from engine.cluster import Share
from engine.core import Engine
from engine.errors import EngineError

CHUNK_ROWS = 64
CHUNK_BYTES = 2**20
BUFFER_BYTES = 64 * 2**20  # of chunks on their way, which bounds how far the reader runs ahead
ATTEMPTS = 3  # the run stops after this many pools in a row have answered nothing

# To Ray, a chunk is a row of one cell. Arrow could not hold ids and states of every shape.
_Block = dict[str, Any]


class _ChunkReply(NamedTuple):
    """A worker's reply to one chunk of rows."""

    origin: Origin | None  # None if the model did not load
    lines: list[Line]
    fault: EngineError | None = None  # what stopped it after these lines


@contextmanager
def on_ray(load: dict[str, Any], share: Share, rows: RowReader) -> Iterator[Replies]:
    """Yield the workers' origin and the rows' output lines. `load` holds `Engine.load`'s arguments."""
    with closing(_chunks(load, share, rows)) as chunks:
        origin, _, fault = next(chunks)
        if origin is None:
            raise EngineError(str(fault))
        yield origin, _lines(chunks, origin)


def _lines(chunks: Iterator[_ChunkReply], origin: Origin) -> Iterator[Line]:
    for chunk in chunks:
        if changed := changes(origin, chunk.origin or {}):
            raise EngineError(f"a worker answers with a different {changed}")
        yield from chunk.lines
        if chunk.fault:
            raise chunk.fault


def _chunks(load: dict[str, Any], share: Share, rows: RowReader) -> Generator[_ChunkReply, None, None]:
    """The replies, in the order of the rows. When a worker is lost, a new pool takes the rest.

    Ray could restart the one actor, but its chunks would wait for as long as the cluster has no room for it.
    """
    done = failures = 0
    while True:
        try:
            for block in _dataset(load, share, rows, done).iter_batches(batch_size=None, prefetch_batches=0):
                for cell in block["cell"]:
                    yield (chunk := pickle.loads(cell))
                    if chunk.lines:
                        done, failures = done + len(chunk.lines), 0
            return
        except RayError as error:
            if (failures := failures + 1) == ATTEMPTS:
                raise EngineError(f"the workers failed {ATTEMPTS} times in a row: {error}") from None
            print(f"A worker failed ({type(error).__name__}); starting again from its rows.", file=sys.stderr)


def _dataset(load: dict[str, Any], share: Share, rows: RowReader, skip: int) -> ray.data.Dataset:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # so that each chunk moves on as soon as it is ready
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ExecutionResources.for_limits(
        object_store_memory=BUFFER_BYTES
    )
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return (
        ray.data.from_items([0])
        .map_batches(partial(_read, rows, skip), num_cpus=0, label_selector=here)
        .map_batches(
            _ModelActor,
            fn_constructor_args=(load,),
            batch_size=None,
            # Two chunks at once, so that the passes stay full as one ends.
            compute=ActorPoolStrategy(
                size=share.replicas,
                max_tasks_in_flight_per_actor=2,
                max_concurrent_calls_per_actor=2,
                enable_true_multi_threading=True,
            ),
            max_restarts=0,
            **share.actor_options,
        )
    )


def _read(rows: RowReader, skip: int, _: _Block) -> Iterator[_Block]:
    yield _block([])  # the reply to an empty chunk gives the origin before any row is asked
    chunk, size = [], 0
    for row in islice(rows(), skip, None):
        chunk.append(packed := pickle.dumps(replace(row, cells=None)))  # a worker needs only the request
        size += len(packed)
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield _block(chunk)
            chunk, size = [], 0
    yield _block(chunk)


class _ModelActor:
    """A Ray Data actor that holds one copy of the model, and answers chunks."""

    def __init__(self, load: dict[str, Any]) -> None:
        self._fault: EngineError | None = None
        try:
            self._engine = Engine.load(**load)
            self._origin = origin_of(self._engine)
        except EngineError as error:  # to reach the user as a message, not as a dead actor
            self._fault = error

    def __call__(self, block: _Block) -> _Block:
        if self._fault:
            return _block(_ChunkReply(None, [], self._fault))
        rows = (pickle.loads(row) for cell in block["cell"] for row in pickle.loads(cell))
        lines: list[Line] = []
        try:
            lines.extend(reply_lines(self._engine, rows, self._origin, concurrency=1))
        except EngineError as error:
            return _block(_ChunkReply(self._origin, lines, error))
        return _block(_ChunkReply(self._origin, lines))


def _block(value: object) -> _Block:
    return {"cell": [pickle.dumps(value)]}
