"""How large a request may be, and how slow a client. Quick to import, since `--help` shows the defaults."""

from dataclasses import dataclass

from engine.options import MAX_DEPTH, MAX_QUESTIONS, MAX_REQUEST_TOKENS

MIB = 2**20
DEEPEST = 200  # pydantic cannot write a legend much deeper than this

MAX_HEADER_BYTES = 64 * 1024
MAX_CONTEXT_BYTES = 8 * 1024
ANSWERED_RECEIPT_BYTES = 4 * MIB  # over it, a receipt leaves out the request's text
UNANSWERED_RECEIPT_BYTES = 64 * 1024  # far less, since a refusal costs its sender nothing

MAX_CONNECTIONS = 10_000
STALL_SECONDS = 30  # for all the headers, or for the next piece of a body or a reply
IDLE_SECONDS = 120  # between requests; longer than most pools and proxies keep a connection
SHUTDOWN_SECONDS = 20


@dataclass(frozen=True)
class Limits:
    """Limits on one request.

    `tokens` should be the engine's `max_request_tokens`. A body with more JSON values is refused unparsed.
    """

    body_mib: int = 32
    depth: int = MAX_DEPTH
    questions: int = MAX_QUESTIONS
    tokens: int = MAX_REQUEST_TOKENS
