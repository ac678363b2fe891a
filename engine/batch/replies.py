"""Asking a decider about rows, and encoding its replies as lines. It opens no file."""

import json
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

from engine.batch.items import Item
from engine.datafiles.log import encode
from engine.deciders.decider import Decider, adapted
from engine.deciders.many import answer_many
from engine.errors import (
    EngineError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
    RequestError,
    TooLongError,
)
from engine.schema import Noul, Request, Response
from engine.schema.errors import error_response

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
    decider: Decider, items: Iterable[Item], origin: Origin, concurrency: int
) -> Generator[Line, None, None]:
    """One line per item, in order. Raises at a fault that is not the row's, or a reply of another origin."""
    items, read_ahead = tee(items)
    requests = (item.request for item in read_ahead)
    with closing(answer_many(decider, requests, concurrency, partial(_retry, decider))) as outcomes:
        for item, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, EngineError):
                detail = json.loads(bytes(error_response(outcome).body))["detail"]
                fields = {"error": detail}
            else:
                fields = outcome.model_dump(mode="json")
                if changed := changes(origin, origin_in(fields)):
                    raise EngineError(f"{decider.name} now answers with a different {changed}")
            yield Line(encode_line(item.id, item.line, fields), "error" in fields)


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
