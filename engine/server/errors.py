"""Failures as the wire contract spells them."""

import json
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import Response

from engine.errors import EngineError, RequestError, TooLongError
from engine.schema import InvalidRequest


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


def error_response(error: Exception) -> Response:
    match error:
        case InvalidRequest():
            return _reply(422, [{**detail, "loc": ["body", *detail["loc"]]} for detail in error.details])
        case TooLongError():
            return _typed(400, "max_tokens_exceeded", str(error))
        case RequestError():
            return _typed(400, "api_usage_error", str(error))
        case Refusal():
            return _typed(error.status, error.error_type, str(error), error.headers)
        case HTTPException():
            return _typed(error.status_code, "api_usage_error", error.detail, error.headers)
        case EngineError():
            return _typed(500, "server_error", str(error))
        case _:
            return _typed(500, "server_error", "the server failed; its log has this request's id")


def _typed(status: int, error_type: str, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _reply(status, {"error_type": error_type, "message": message}, headers)


def _reply(status: int, detail: object, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII escapes, because a message can quote a lone surrogate, which UTF-8 cannot carry.
    return Response(json.dumps({"detail": detail}), status, headers, media_type="application/json")
