"""The routes that run the model: System One, and first-token logprobs for clients that write prompts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from engine.core import Engine
from engine.prompt.raw import RawPrompter
from engine.prompt.tokenizing.cancel import off_loop
from engine.schema import Request, Response, openai

_CANDIDATES = 10 * openai.MAX_ALTERNATIVES  # leaves enough once those that differ only in spaces are gone


@dataclass(frozen=True)
class ModelRoute:
    """A POST route that runs the model."""

    summary: str
    request: type[BaseModel]
    reply: type[BaseModel]
    answer: Callable[[Engine, Any, str], Awaitable[BaseModel]]  # from a request and its cache scope
    prefix: Callable[[Any], object]  # the part of a request that a cache may hold, as JSON
    example: dict[str, Any]
    decides: bool = False  # whether it answers questions, and so leaves a receipt


async def _complete(engine: Engine, request: openai.CompletionRequest, scope: str) -> openai.Completion:
    prompt = await off_loop(engine.prompter.raw.text, request.prompt)
    ranked = await _next_tokens(engine, prompt, request.logprobs or 1, scope)
    logprobs = openai.CompletionLogprobs(
        tokens=[ranked[0].token],
        token_logprobs=[ranked[0].logprob],
        top_logprobs=[{each.token: each.logprob for each in ranked}],
        text_offset=[len(request.prompt)],
    )
    choice = openai.CompletionChoice(
        text=ranked[0].token, logprobs=None if request.logprobs is None else logprobs
    )
    return openai.Completion(model=engine.name, usage=_usage(prompt), choices=[choice])


async def _complete_chat(engine: Engine, request: openai.ChatRequest, scope: str) -> openai.ChatCompletion:
    turns = [(message.role, message.content) for message in request.messages]
    prompt = await off_loop(engine.prompter.raw.chat, turns)
    count = request.top_logprobs or 0
    ranked = await _next_tokens(engine, prompt, count or 1, scope)
    chosen = openai.ChosenToken(token=ranked[0].token, logprob=ranked[0].logprob, top_logprobs=ranked[:count])
    choice = openai.ChatChoice(
        message=openai.Message(role="assistant", content=chosen.token),
        logprobs=openai.ChatLogprobs(content=[chosen]) if request.logprobs else None,
    )
    return openai.ChatCompletion(model=engine.name, usage=_usage(prompt), choices=[choice])


async def _next_tokens(engine: Engine, prompt: list[int], count: int, scope: str) -> list[openai.Alternative]:
    raw = engine.prompter.raw
    logits = await engine.anext_token_logits([prompt], range(min(engine.vocab, raw.vocab)), scope=scope)
    return await off_loop(_likeliest, logits.numpy()[0], count, raw)


def _likeliest(logits: np.ndarray, count: int, raw: RawPrompter) -> list[openai.Alternative]:
    """The likeliest tokens, first to last, of which no two are the same once trimmed.

    Clients trim tokens and keep the last of equals, so a weak "A" would overwrite a strong " A".
    """
    peak = logits.max()
    normaliser = float(peak + np.log(np.exp(logits - peak).sum()))
    candidates = np.argpartition(logits, -min(_CANDIDATES, len(logits)))[-_CANDIDATES:]
    found: dict[str, openai.Alternative] = {}
    for token in candidates[np.argsort(-logits[candidates])].tolist():
        text, logprob = raw.spell(token), float(logits[token]) - normaliser
        found.setdefault(text.strip(), openai.Alternative(token=text, logprob=logprob))
        if len(found) == count:
            break
    return list(found.values())


def _usage(prompt: list[int]) -> openai.TokenUsage:
    return openai.TokenUsage(prompt_tokens=len(prompt), completion_tokens=1, total_tokens=len(prompt) + 1)


MODEL_ROUTES = {
    "/v1/systemone": ModelRoute(
        "Answer typed questions about a state",
        Request,
        Response,
        lambda engine, request, scope: engine.aanswer(request, scope=scope),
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
        _complete,
        lambda request: request.prompt,
        {"prompt": "Is ice cold?\nA. yes\nB. no\nAnswer:", "max_tokens": 1, "logprobs": 5},
    ),
    "/v1/chat/completions": ModelRoute(
        "Logprobs of the first token of a chat reply",
        openai.ChatRequest,
        openai.ChatCompletion,
        _complete_chat,
        lambda request: [(message.role, message.content) for message in request.messages],
        {
            "messages": [{"role": "user", "content": "Is ice cold? Reply yes or no."}],
            "max_tokens": 1,
            "logprobs": True,
            "top_logprobs": 5,
        },
    ),
}


def answer_on(engine: Engine, path: str, request: BaseModel, scope: str) -> Awaitable[BaseModel]:
    """The engine's reply to a request that came to `path`."""
    return MODEL_ROUTES[path].answer(engine, request, scope)
