"""Asking a decider about rows, and encoding its replies as lines. It opens no file."""

import json
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any, NamedTuple, cast

from engine.datafiles.log import encode
from engine.datafiles.rows import Row
from engine.deciders.decider import Decider, adapted
from engine.deciders.many import in_threads
from engine.errors import (
    EngineError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
    RequestError,
    TooLongError,
)
from engine.schema import Noul, Request, Response
from engine.schema.errors import wire_error

# What decides the answers, apart from the requests. Its keys appear in messages.
Origin = dict[str, Any]

OPENING = b'{"id":'  # how every line begins

# A request that any working decider answers.
_PROBE = Request(state="The door is open.", questions={"open": Noul(instructions="Is the door open?")})
# A row can cause these, but so can a broken model, a full device or a server's own settings.
_ROW_ERRORS = (RequestError, OutOfMemoryError, NumericalError, ModelError)


class Line(NamedTuple):
    """One row's reply or error, as the output holds it."""

    text: bytes  # ASCII JSON, with its newline
    failed: bool


def origin_of(decider: Decider) -> Origin:
    """Find out, with a request of its own, what decides this decider's answers."""
    reply = adapted(decider).answer(_PROBE)
    origin = origin_in(reply.model_dump())
    if reply.x_setup is None:  # names are then all there is to go by
        prompter = getattr(decider, "prompter", None)
        origin |= {"decider": decider.name, "prompt": prompter and prompter.version}
    return origin


def origin_in(reply: Mapping[str, Any]) -> Origin:
    """A reply's origin. A setup identifies weights by content, so they may move between runs."""
    calibration = {"calibration": reply["x_calibration"] or reply["x_calibrated"] or None}
    if (setup := reply["x_setup"]) is None:
        return {"model": reply["model"]} | calibration
    return {
        "model": setup["revision"],
        "precision": setup["precision"],
        "prompt": setup["prompt"],
    } | calibration


def changes(old: Origin, new: Origin) -> str:
    """Describe for a message how `new` differs from `old`. Empty if it does not."""
    return ", ".join(
        f"{name} ({old.get(name) or 'none'}, now {value or 'none'})"
        for name, value in new.items()
        if value != old.get(name)
    )


def reply_lines(
    decider: Decider, rows: Iterable[Row], origin: Origin, concurrency: int
) -> Generator[Line, None, None]:
    """One line per row, in order. Raises at a fault that is not the row's, or a reply of another origin.

    concurrency: the most calls at once. An engine ignores it, and fills its own forward passes.
    """
    rows, read_ahead = tee(rows)
    requests = (row.request for row in read_ahead)
    if is_engine := hasattr(decider, "outcomes"):
        outcomes = decider.outcomes(requests)
    else:
        outcomes = in_threads(partial(_ask, decider), requests, concurrency)
    with closing(outcomes):
        for row, outcome in zip(rows, outcomes, strict=True):
            # An engine refuses a request before any compute, so only its other errors are retried.
            if is_engine and not isinstance(outcome, Response | RequestError):
                outcome = _retry(decider, cast(Request, row.request), outcome)
            if isinstance(outcome, EngineError):
                fields = {"error": json.loads(wire_error(outcome).body)["detail"]}
            else:
                fields = outcome.model_dump(mode="json")
                if changed := changes(origin, origin_in(fields)):
                    raise EngineError(f"{decider.name} now answers with a different {changed}")
            yield Line(encode_line(row.id, row.line, fields), "error" in fields)


def _ask(decider: Decider, request: Request | RequestError) -> Response | EngineError:
    if isinstance(request, RequestError):
        return request
    try:
        return adapted(decider).answer(request)
    except EngineError as error:
        return _retry(decider, request, error)


def _retry(decider: Decider, request: Request, error: EngineError) -> Response | EngineError:
    """An error is the row's only if the decider works and the row fails again. Any other is raised."""
    if not isinstance(error, _ROW_ERRORS):
        raise error
    if isinstance(error, TooLongError):
        return error
    ask = adapted(decider).answer
    ask(_PROBE)
    try:
        return ask(request)
    except _ROW_ERRORS as again:
        ask(_PROBE)  # the decider may have broken just now
        return again


def encode_line(row_id: object, line: int, fields: Mapping[str, Any]) -> bytes:
    rest = encode({"line": line, **fields})[1:]
    return OPENING + f"{encode_id(row_id)},{rest}\n".encode()


def encode_id(row_id: object) -> str:
    try:
        return encode(row_id)
    except (ValueError, RecursionError):  # JSON has no NaN
        return "null"
