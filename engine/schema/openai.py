"""The part of OpenAI's wire format that asks for one token and its alternatives."""

import time
import uuid
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import PydanticCustomError

from engine.schema import String, few_fields

MAX_ALTERNATIVES = 100

# Ignoring any other value of these would answer a different question from the one asked.
_NEUTRAL: dict[str, object] = {
    "stream": False,
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logit_bias": {},
    "tools": [],
    "functions": [],
    "response_format": {"type": "text"},
    "continue_final_message": False,
    "add_generation_prompt": True,
}

_Alternatives = Annotated[StrictInt, Field(ge=0, le=MAX_ALTERNATIVES)]


def _unsupported(message: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", message)


class _OneToken(BaseModel):
    model: String | None = None
    max_tokens: Literal[1] | None = Field(None, description="This or max_completion_tokens must be given.")
    max_completion_tokens: Literal[1] | None = None

    @model_validator(mode="before")
    @classmethod
    def _generates_nothing(cls, value: object) -> object:
        if isinstance(value, Mapping):
            lengths = [value.get("max_tokens"), value.get("max_completion_tokens")]
            if lengths not in ([1, None], [None, 1], [1, 1]):
                raise _unsupported("This engine scores one token and generates no text; send max_tokens: 1")
            for name, neutral in _NEUTRAL.items():
                if value.get(name) not in (None, neutral):
                    raise _unsupported(f"'{name}' is not supported: this engine only scores the next token")
        return value


class CompletionRequest(_OneToken):
    """`prompt` is read as it is, control tokens included."""

    prompt: String
    logprobs: _Alternatives | None = None


def _joined_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise _unsupported("Every part should be text; this engine reads no images, audio or files")
    return "\n".join(part["text"] for part in content)


class Message(BaseModel):
    """One turn of a chat."""

    # A field such as tool_calls would otherwise be dropped, and never reach the model.
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: Annotated[
        String, BeforeValidator(_joined_parts, json_schema_input_type=str | list[dict[str, str]])
    ]


class ChatRequest(_OneToken):
    """`messages` go through the model's chat template, with thinking off."""

    messages: list[Annotated[Message, BeforeValidator(few_fields)]] = Field(min_length=1, fail_fast=True)
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise PydanticCustomError("missing", "top_logprobs needs logprobs: true")
        return self


class TokenUsage(BaseModel):
    """The tokens that a completion read and gave."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Choice(BaseModel):
    index: int = 0
    finish_reason: Literal["length"] = "length"


class _CompletionReply(BaseModel):
    id: str = Field(default_factory=lambda: f"cmpl-{uuid.uuid4().hex}")
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: TokenUsage


class CompletionLogprobs(BaseModel):
    """Parallel lists with one item each, for the one token."""

    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(_Choice):
    """`text` is the likeliest next token."""

    text: str
    logprobs: CompletionLogprobs | None


class Completion(_CompletionReply):
    """The reply to a completion request."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class Alternative(BaseModel):
    """A candidate for the next token."""

    token: str
    logprob: float
    bytes: None = None


class ChosenToken(Alternative):
    """The likeliest next token, with the top candidates."""

    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    """`content` has one item, for the one token."""

    content: list[ChosenToken]


class ChatChoice(_Choice):
    """`message` holds the likeliest next token."""

    message: Message
    logprobs: ChatLogprobs | None


class ChatCompletion(_CompletionReply):
    """The reply to a chat request."""

    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]
