"""What every request passes through: an id, the access checks, and one way to fail."""

import logging
import traceback
import uuid

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.server.access import Access
from engine.server.errors import error_response

logger = logging.getLogger("engine")

# Probes from a load balancer or an orchestrator carry no key.
_KEYLESS_PATHS = ("/health",)


class Gateway:
    """Plain ASGI, because Starlette's HTTP middleware adds a task per request and hides disconnects."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app = app
        self.access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request_id = uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-typesafe-request-id", request_id.encode())]
            await send(message)

        try:
            headers = Headers(scope=scope)
            self.access.check_site(headers)
            if scope["path"] not in _KEYLESS_PATHS:
                self.access.check_key(headers)
            await self.app(scope, receive, send_with_id)
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(error)
            if response.status_code >= 500:
                _log_failure(request_id, error)
            await response(scope, receive, send_with_id)


def _log_failure(request_id: str, error: Exception) -> None:
    # The stack without the message, which could quote the state.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("request %s failed with %s\n%s", request_id, type(error).__name__, stack.rstrip())
