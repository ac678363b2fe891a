"""A receipt for each System One request, answered or not, and whether receipts can be stored."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from engine.receipts.recorded import Call
from engine.receipts.records import Receipts
from engine.schema.errors import Refusal
from engine.server.access import Key
from engine.server.limits import ANSWERED_RECEIPT_BYTES, MAX_CONTEXT_BYTES, UNANSWERED_RECEIPT_BYTES

logger = logging.getLogger("engine")

CONTEXT_HEADER = "x-forkscore-context"
PROBE_SECONDS = 5
_CANNOT_STORE = "receipts cannot be stored; see the log"


class Recorder:
    """Stores a server's receipts. It uses threads, as a large state is slow to hash and a disk can stall."""

    def __init__(self, receipts: Receipts) -> None:
        self._receipts = receipts
        self._failing = False
        self._prober = ThreadPoolExecutor(1, "forkscore-health")  # a probe never waits behind requests

    @asynccontextmanager
    async def recording(self, decider: str, http: Request) -> AsyncIterator[Call]:
        """The receipt takes the request's id, and is stored before the reply is sent."""
        call = Call(decider)
        try:
            context = http.headers.get(CONTEXT_HEADER)
            if context and len(context) > MAX_CONTEXT_BYTES:
                raise Refusal(431, f"{CONTEXT_HEADER} is over the limit of {MAX_CONTEXT_BYTES:,} bytes")
            call.context = context
            yield call
        except Exception as error:
            call.error = error
            raise
        finally:
            try:
                await run_in_threadpool(self._store, call, http.state.request_id, http.state.key)
            except OSError as error:
                self._set_failure(error)
                raise Refusal(500, _CANNOT_STORE, "server_error") from None
            finally:
                call.error = None  # its traceback leads back here, and the cycle would keep the body
            self._set_failure(None)

    async def check(self) -> None:
        """Raise a 503 unless a receipt could be stored now. This also notices recovery, with no traffic."""
        recovering = self._failing
        probe = self._prober.submit(self._receipts.check, room=recovering)
        try:
            await asyncio.wait_for(asyncio.wrap_future(probe), PROBE_SECONDS)
        except OSError as error:  # a timeout is one too
            self._set_failure(error)
            raise Refusal(503, _CANNOT_STORE, "unavailable") from None
        if recovering:
            self._set_failure(None)

    def _store(self, call: Call, request_id: str, key: Key | None) -> None:
        limit = ANSWERED_RECEIPT_BYTES if call.reply else UNANSWERED_RECEIPT_BYTES
        call.record(self._receipts, id=request_id, key=key.label if key else None, limit=limit)

    def _set_failure(self, error: OSError | None) -> None:
        """Log when storing starts or stops failing, and not on every request."""
        path = self._receipts.path
        if error and not self._failing:
            logger.error("cannot store receipts in %s: %s", path, error.strerror or "it does not respond")
        elif self._failing and not error:
            logger.warning("receipts can be stored in %s again", path)
        self._failing = error is not None
