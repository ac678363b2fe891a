"""The routes that run the model: what each takes and gives, and the function that answers it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel

from engine.core import Engine
from engine.schema import Request, Response, Setup, openai
from engine.server.completions import complete, complete_chat


class Digested(Protocol):
    """A calibration, as far as `/v1/models` needs it."""

    @property
    def digest(self) -> str: ...


class Served(Protocol):
    """What the app asks of an engine, apart from the answers."""

    name: str

    @property
    def unavailable(self) -> str | None: ...

    @property
    def setup(self) -> Setup | None: ...

    @property
    def calibration(self) -> Digested | None: ...

    def stats(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class ModelRoute:
    """A POST route that runs the model."""

    summary: str
    request: type[BaseModel]
    reply: type[BaseModel]
    answer: Callable[..., Coroutine[Any, Any, Any]]  # from (engine, request, scope=) to a `reply`
    prefix: Callable[[Any], object]  # the part of a request that a cache may hold, as JSON
    example: dict[str, Any]
    decides: bool = False  # whether it answers questions, and so leaves a receipt


async def _system_one(engine: Engine, request: Request, *, scope: str) -> Response:
    return await engine.aanswer(request, scope=scope)


MODEL_ROUTES = {
    "/v1/systemone": ModelRoute(
        "Answer typed questions about a state",
        Request,
        Response,
        _system_one,
        lambda request: request.state,
        {
            "state": {"ticket": "I was charged twice for March."},
            "questions": {
                "refund": {"type": "noul", "instructions": "Is money owed to the customer?"},
                "team": {"type": "choice", "criteria": {"billing": "Invoices", "support": None}},
                "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "high"]},
            },
        },
        decides=True,
    ),
    "/v1/completions": ModelRoute(
        "Logprobs of the token after a prompt",
        openai.CompletionRequest,
        openai.Completion,
        complete,
        lambda request: request.prompt,
        {"prompt": "Is ice cold?\nA. yes\nB. no\nAnswer:", "max_tokens": 1, "logprobs": 5},
    ),
    "/v1/chat/completions": ModelRoute(
        "Logprobs of the first token of a chat reply",
        openai.ChatRequest,
        openai.ChatCompletion,
        complete_chat,
        lambda request: [(message.role, message.content) for message in request.messages],
        {
            "messages": [{"role": "user", "content": "Is ice cold? Reply yes or no."}],
            "max_tokens": 1,
            "logprobs": True,
            "top_logprobs": 5,
        },
    ),
}
