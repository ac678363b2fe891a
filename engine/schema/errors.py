"""Exceptions as the wire contract's status codes and bodies."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel

from engine.errors import (
    BusyError,
    EngineError,
    OutOfMemoryError,
    RequestError,
    TooLongError,
    UnavailableError,
)
from engine.schema import InvalidRequest

RETRY_AFTER_SECONDS = 1


class Fault(BaseModel):
    """`loc` is the path to a field that breaks the contract."""

    loc: list[str | int]
    msg: str
    type: str


class Reason(BaseModel):
    """`error_type` is for programs, and `message` is for people."""

    error_type: str
    message: str


class Failure(BaseModel):
    """A 422 lists its faults. Every other error gives one reason."""

    detail: list[Fault] | Reason


class Refusal(EngineError):
    """A request turned away by the HTTP layer, before the engine sees it."""

    def __init__(
        self,
        status: int,
        message: str,
        error_type: str = "api_usage_error",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type
        self.headers = headers


class WireError(NamedTuple):
    """An error as it is sent, in no web framework's types."""

    status: int
    body: bytes  # a `Failure`, as JSON
    headers: Mapping[str, str] | None


def wire_error(error: Exception) -> WireError:
    """The status, body and headers that report an exception to a client."""
    match error:
        case InvalidRequest():
            located = [detail | {"loc": ["body", *detail["loc"]]} for detail in error.details]
            return _reply(422, list(map(Fault.model_validate, located)))
        case TooLongError():
            return _typed(400, "max_tokens_exceeded", str(error))
        case RequestError():
            return _typed(400, "api_usage_error", str(error))
        case OutOfMemoryError():  # the SDKs retry every 5xx, and this would fail the same way again
            return _typed(413, "out_of_memory", f"{error}; send a shorter state or fewer questions")
        case BusyError():
            return _typed(429, "rate_limit_error", str(error), {"retry-after": str(RETRY_AFTER_SECONDS)})
        case UnavailableError():  # without its cause, because /health shows this to callers with no key
            return _typed(503, "unavailable", "the model is stopped or has failed; see the log")
        case Refusal():
            return _typed(error.status, error.error_type, str(error), error.headers)
        case EngineError():
            return _typed(500, "server_error", str(error))
        case _:
            return _typed(500, "server_error", "the server failed; its log has this request's id")


def _typed(status: int, error_type: str, message: str, headers: Mapping[str, str] | None = None) -> WireError:
    return _reply(status, Reason(error_type=error_type, message=message), headers)


def _reply(status: int, detail: list[Fault] | Reason, headers: Mapping[str, str] | None = None) -> WireError:
    # ASCII escapes, because a message can quote a lone surrogate, which UTF-8 cannot carry.
    return WireError(status, json.dumps(Failure(detail=detail).model_dump()).encode(), headers)
