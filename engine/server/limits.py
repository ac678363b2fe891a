"""How large one request may be. Quick to import, since `--help` shows the defaults."""

from dataclasses import dataclass

from engine.defaults import MAX_DEPTH, MAX_QUESTIONS, MAX_REQUEST_TOKENS

MIB = 2**20
DEEPEST = 200  # pydantic cannot write a legend much deeper than this


@dataclass(frozen=True)
class Limits:
    """`tokens` should be the engine's `max_request_tokens`: by it, a hopeless body is refused unparsed."""

    body_mib: int = 32
    depth: int = MAX_DEPTH
    questions: int = MAX_QUESTIONS
    tokens: int = MAX_REQUEST_TOKENS
