"""A chat model as a decider: it writes its probabilities out as JSON, by way of system-one-adapter."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field
from system_one_adapter import AsyncSystemOneAdapterClient
from system_one_adapter.providers import Message, ProviderResult
from typesafe_sdk import TypeSafeError

from engine.deciders.null import uniform
from engine.deciders.remote import RemoteDecider
from engine.deciders.system_one import wire_questions
from engine.errors import ModelError
from engine.readout import answer_from
from engine.schema import Request, Response, Usage, option_keys, probabilities_of


class _ChatMessage(BaseModel):
    content: str | None = None


class _ChatChoice(BaseModel):
    message: _ChatMessage
    finish_reason: str | None = None


class _ChatUsage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ChatCompletion(BaseModel):
    model: str
    choices: list[_ChatChoice] = Field(min_length=1)
    usage: _ChatUsage | None = None


@dataclass
class _Provider:
    """Sends one call for the adapter, whose own providers would choose their keys and follow redirects."""

    model_name: str
    post: Callable[[str, dict[str, Any], type[_ChatCompletion]], Awaitable[_ChatCompletion]]

    async def request(
        self, messages: list[Message], *, schema: dict[str, Any], structured: bool
    ) -> ProviderResult:
        form = {"type": "json_schema", "json_schema": {"name": "answers", "schema": schema, "strict": True}}
        body = {"model": self.model_name, "messages": list(map(_escaped, messages)), "response_format": form}
        reply = await self.post("/chat/completions", body, _ChatCompletion)
        choice, usage, self.model_name = reply.choices[0], reply.usage or _ChatUsage(), reply.model
        if choice.finish_reason not in ("stop", None):
            raise ModelError(f"{reply.model} did not finish its reply: {choice.finish_reason}")
        return ProviderResult(choice.message.content or "", usage.prompt_tokens, usage.completion_tokens)

    def translate_error(self, error: Exception) -> TypeSafeError:
        return TypeSafeError(str(error))


class ChatDecider(RemoteDecider):
    """Selected by `chat:MODEL@URL`."""

    async def _answer(self, request: Request) -> Response:
        answers = {name: uniform(question) for name, question in request.questions.items()}
        # The adapter refuses a question with one option, whose answer is known anyway.
        asked = {
            name: question for name, question in request.questions.items() if len(option_keys(question)) > 1
        }
        provider, usage = _Provider(self._spec.model, self._post), Usage(input_tokens=0)
        if asked:
            adapter = AsyncSystemOneAdapterClient(
                # The questions are in the schema. This puts it in the prompt too, since llama-server and
                # vLLM use `response_format` only as a grammar, and the model would never see them.
                structured_outputs=False,
                llm_answer_mode="probabilities",
                normalize_probabilities=True,
                retry=self._retry,
                model=provider,
            )
            reply = await adapter.system_one(request.state, wire_questions(asked))
            for name, question in asked.items():
                given = probabilities_of(reply.answers[name])  # type: ignore[arg-type]
                answers[name] = answer_from(question, [given[key] for key in option_keys(question)])
            usage = Usage(
                input_tokens=reply.usage.input_tokens or 0, output_tokens=reply.usage.output_tokens or 0
            )
        return Response(model=provider.model_name, usage=usage, answers=answers)


def _escaped(message: Message) -> dict[str, str]:
    """The adapter escapes the state's "<", which opens most control tokens, but not the questions'."""
    content = message.content.replace("<", r"\u003c") if message.role == "system" else message.content
    return {"role": message.role, "content": content}
