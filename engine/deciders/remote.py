"""What the deciders behind a URL share: connections, a timeout, and the mapping of failures to errors."""

import asyncio
import math
import os
import ssl
import weakref
from abc import abstractmethod
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError
from typesafe_sdk import RetryPolicy, TypeSafeAPIError, TypeSafeAPIResponseValidationError, TypeSafeError

from engine.deciders.decider import AnyRequest, RequestDecider
from engine.deciders.keys import key_for, key_sent_to, origin_of, refuses_key
from engine.deciders.spec import Spec
from engine.errors import (
    BusyError,
    EngineError,
    ModelError,
    RequestError,
    SettingError,
    TooLongError,
    UnavailableError,
)
from engine.schema import Request, Response, parse_request

TIMEOUT_VARIABLE = "FORKSCORE_TIMEOUT"
DEFAULT_TIMEOUT = 60.0

_BUSY = {429, 529}
_MAX_MESSAGE_CHARS = 500
_TOO_LONG = ("max_tokens_exceeded", "context_length_exceeded", "exceed_context_size_error")
# Servers commonly close a connection after 5 idle seconds, and a request sent just then would be lost.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=3)

_ReplyT = TypeVar("_ReplyT", bound=BaseModel)


class RemoteDecider(RequestDecider):
    """A decider behind a URL, for any thread or event loop. `timeout` bounds a call with its retries.

    Connections belong to one event loop, so every call runs on a loop of the decider's own.
    """

    untimed_concurrency = 8  # calls at once in an evaluation, once its latency has been measured

    def __init__(self, spec: Spec, timeout: float | None = None) -> None:
        self.name, self.timeout = str(spec), _timeout_seconds(timeout)
        self._spec, self._key, self._key_sent = spec, key_for(spec.url), key_sent_to(spec.url)
        # A server that is down or slow is reported at once: the caller's fallback is waiting.
        self._retry = RetryPolicy(
            http_statuses=_BUSY, api_connection_error=False, api_timeout_error=False, timeout=self.timeout
        )
        # A proxy from the environment could read plain HTTP, key and all. HTTPS it can only tunnel.
        secure = origin_of(spec.url).startswith("https:")
        # An http URL gets an empty TLS context, because loading the certificates takes 30 ms.
        verify = secure or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._http = httpx2.AsyncClient(
            timeout=None, limits=_LIMITS, follow_redirects=False, trust_env=secure, verify=verify
        )
        self._loop, self._lock, closing = asyncio.new_event_loop(), Lock(), asyncio.Event()
        self._thread = Thread(
            target=_run_loop, args=(self._loop, self._http, closing), name="decider", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, closing.set)

    def answer(self, request: AnyRequest) -> Response:
        call = self._submit(parse_request(request))
        try:
            return call.result()
        finally:
            call.cancel()  # has an effect only when the wait was interrupted

    async def aanswer(self, request: AnyRequest) -> Response:
        """Cancelling the task closes its connection."""
        return await asyncio.wrap_future(self._submit(parse_request(request)))

    def close(self) -> None:
        """Calls under way fail with UnavailableError."""
        with self._lock:
            self._stop()
        self._thread.join()

    @abstractmethod
    async def _answer(self, request: Request) -> Response: ...

    async def _post(self, route: str, body: dict[str, Any], kind: type[_ReplyT]) -> _ReplyT:
        """Call an OpenAI-style route. Raises the SDK's errors, so that `_translate` serves all deciders."""
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        reply = await self._http.post(self._spec.url + route, json=body, headers=headers)
        if not reply.is_success:
            try:
                failure = reply.json()
            except ValueError:
                failure = reply.text
            raise TypeSafeAPIError(reply.status_code, failure, reply.headers)
        try:
            return kind.model_validate_json(reply.content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise TypeSafeAPIResponseValidationError(reply.status_code, None, reply.headers, field) from None

    def _submit(self, request: Request) -> Future[Response]:
        with self._lock:
            if not (self._stop.alive and self._thread.is_alive()):
                raise UnavailableError(f"{self.name} is closed, or was opened before the process forked")
            return asyncio.run_coroutine_threadsafe(self._call(request), self._loop)

    async def _call(self, request: Request) -> Response:
        try:
            async with asyncio.timeout(self.timeout):
                return await self._answer(request)
        except (TypeSafeError, httpx2.RequestError) as error:
            raise self._translate(error) from None
        except TimeoutError:
            message = f"{self.name} did not answer within {self.timeout:g} s; see {TIMEOUT_VARIABLE}"
            raise UnavailableError(message) from None
        except asyncio.CancelledError:
            if self._stop.alive:
                raise
            raise UnavailableError(f"{self.name} was closed during the call") from None

    def _translate(self, error: Exception) -> EngineError:
        detail = str(error) or type(error).__name__
        detail = (detail.replace(self._key, "[key]") if self._key else detail)[:_MAX_MESSAGE_CHARS]
        if not isinstance(error, TypeSafeAPIError):
            return UnavailableError(f"cannot reach {self.name}: {detail}")
        # The SDK's messages name the URL already.
        status, message = error.status, detail if error.endpoint else f"{self.name}: {detail}"
        if refuses_key(status, str(error.body)):
            if status == 401 and not self._key:  # the server calls the SDK's placeholder a wrong key
                message = f"{self.name} needs an API key"
            return SettingError(f"{message}. {self._key_sent}")
        if 300 <= status < 400:
            return SettingError(f"{message}. Redirects are not followed; give the final URL")
        if status in (402, 403, 404, 405):
            return SettingError(message)
        if status in _BUSY:
            return BusyError(message)
        if status == 408 or status > 500:
            return UnavailableError(message)
        if 400 <= status < 500:
            too_long = any(code in str(error.body) for code in _TOO_LONG)
            return TooLongError(message) if too_long else RequestError(message)
        return ModelError(message)


def _run_loop(loop: asyncio.AbstractEventLoop, http: httpx2.AsyncClient, closing: asyncio.Event) -> None:
    async def until_closed() -> None:
        await closing.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await http.aclose()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_closed())


def _timeout_seconds(timeout: float | None) -> float:
    given = (os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT) if timeout is None else timeout
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        source = TIMEOUT_VARIABLE if timeout is None else "timeout"
        raise SettingError(f"{source} should be a positive number of seconds, not {given!r}")
    return seconds
