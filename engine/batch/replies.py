"""Rows in, reply lines out. Nothing here knows of a file."""

import json
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from engine.batch.items import Item
from engine.batch.outcomes import outcomes, probe
from engine.datafiles.log import encode
from engine.deciders.decider import Decider
from engine.errors import EngineError
from engine.schema.errors import error_response

# What decides the answers, apart from the requests. Each key is a name for users.
Origin = dict[str, Any]

OPENING = b'{"id":'  # how every line begins


class Line(NamedTuple):
    text: bytes  # ASCII JSON, with its newline
    failed: bool


def origin_of(decider: Decider) -> Origin:
    reply = probe(decider)
    origin = origin_in(reply.model_dump())
    if reply.x_setup is None:  # names are then all there is to go by
        prompter = getattr(decider, "prompter", None)
        origin |= {"decider": decider.name, "prompt": prompter and prompter.version}
    return origin


def origin_in(reply: Mapping[str, Any]) -> Origin:
    """A setup names the weights by their contents, so they may move to another folder or server."""
    calibration = {"calibration": reply["x_calibration"] or reply["x_calibrated"] or None}
    if (setup := reply["x_setup"]) is None:
        return {"model": reply["model"]} | calibration
    return {
        "model": setup["revision"],
        "precision": setup["precision"],
        "prompt": setup["prompt"],
    } | calibration


def changes(old: Origin, new: Origin) -> str:
    """Empty if `new` says nothing that `old` does not."""
    return ", ".join(
        f"{name} ({old.get(name) or 'none'}, now {value or 'none'})"
        for name, value in new.items()
        if value != old.get(name)
    )


def reply_lines(
    decider: Decider, items: Iterable[Item], origin: Origin, concurrency: int
) -> Generator[Line, None, None]:
    """One line per item, in order. Raises at a fault that is not the row's, or a reply of another origin."""
    with closing(outcomes(decider, items, concurrency)) as stream:
        for item, outcome in stream:
            if isinstance(outcome, EngineError):
                detail = json.loads(bytes(error_response(outcome).body))["detail"]
                fields = {"error": detail}
            else:
                fields = outcome.model_dump(mode="json")
                if changed := changes(origin, origin_in(fields)):
                    raise EngineError(f"{decider.name} now answers with a different {changed}")
            yield Line(encode_line(item.id, item.line, fields), "error" in fields)


def encode_line(identity: object, line: int, fields: Mapping[str, Any]) -> bytes:
    rest = encode({"line": line, **fields})[1:]
    return OPENING + f"{encode_id(identity)},{rest}\n".encode()


def encode_id(identity: object) -> str:
    try:
        return encode(identity)
    except (ValueError, RecursionError):  # JSON has no NaN
        return "null"
