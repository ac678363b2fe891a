"""The request that a command was given: in a file, on standard input or as flags."""

import sys
from pathlib import Path

from engine.cli.inputs.flags import request_from_flags
from engine.datafiles.text import read_whole, refuse_binary
from engine.errors import RequestError
from engine.schema import Request
from engine.schema.decode import decode_request


def read_request(
    file: Path | None, state: str | None, nouls: list[str], choices: list[str], scores: list[str]
) -> Request:
    has_questions = bool(nouls or choices or scores)
    if state is not None or has_questions:
        if file is not None:
            raise RequestError("give either a request file or --state with questions, not both")
        if state is None or not has_questions:
            raise RequestError("--state and at least one --noul, --choice or --score go together")
        return request_from_flags(state, nouls, choices, scores)
    if file is not None and str(file) != "-":
        return decode_request(read_whole(file))
    if file is None and sys.stdin.isatty():
        raise RequestError("nothing to ask: give a request file, pipe one in, or use --state; see --help")
    refuse_binary("standard input", data := sys.stdin.buffer.read())
    return decode_request(data)
