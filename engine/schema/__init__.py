"""The System One wire contract: requests, answers and their limits."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from engine.digest import wording_digest
from engine.errors import RequestError
from engine.options import MAX_DEPTH, MAX_QUESTIONS

MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_NAME_CHARS = 1024
MAX_NAMES_BYTES = 2**20
MAX_REPORTED_ERRORS = 10
MAX_QUOTED_CHARS = 200

Text = str | dict[str, Any] | list[Any]
_ModelT = TypeVar("_ModelT", bound=BaseModel)


@dataclass(frozen=True)
class Bounds:
    """The limits of the contract that an operator may change."""

    depth: int = MAX_DEPTH
    questions: int = MAX_QUESTIONS
    short_names: bool = False  # for a server, whose receipts store the ids and option names of strangers


DEFAULT_BOUNDS = Bounds()


class InvalidRequest(RequestError):
    """The request breaks the contract.

    `details` has one `{"loc", "msg", "type"}` per fault; `loc` is the path from the request's root.
    """

    def __init__(self, details: list[dict[str, Any]]) -> None:
        super().__init__(details)
        self.details = details

    def __str__(self) -> str:
        return "; ".join(
            f"{'.'.join(map(str, fault['loc'])) or 'request'}: {fault['msg']}" for fault in self.details
        )


def _unicode(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise PydanticCustomError("string_unicode", "Text has a lone surrogate") from None
    return text


def _bounds(info: ValidationInfo) -> Bounds:
    return info.context if isinstance(info.context, Bounds) else DEFAULT_BOUNDS


def too_deep(limit: int) -> PydanticCustomError:
    return PydanticCustomError("too_deep", f"JSON should be nested at most {limit} levels deep")


def _at_most(limit: int, items: object) -> object:
    """Check the length first. pydantic checks it last, after collecting an error for every bad item."""
    if isinstance(items, Mapping | list) and len(items) > limit:
        raise PydanticCustomError("too_long", f"There should be at most {limit} items, not {len(items)}")
    return items


def few_fields(value: object) -> object:
    """Refuse an object with many fields at once, where pydantic would report each unknown one."""
    return _at_most(MAX_REPORTED_ERRORS, value)


def _json(value: object, limit: int, depth: int = 0) -> Any:
    """A checked copy in plain dicts and lists, which the caller's later edits cannot reach."""
    if isinstance(value, str):
        return _unicode(value)
    if isinstance(value, (dict, list, tuple, Mapping)):  # a test for Mapping alone would be slow
        if depth == limit:
            raise too_deep(limit)
        if isinstance(value, (list, tuple)):
            return [_json(item, limit, depth + 1) for item in value]
        return {_key(key): _json(item, limit, depth + 1) for key, item in value.items()}
    if value is None:
        return None
    if isinstance(value, int | float):
        if not abs(value) <= sys.float_info.max:
            raise PydanticCustomError("finite_number", "Numbers should be finite")
        return value
    raise PydanticCustomError("json_type", f"A value of type {type(value).__name__} is not JSON")


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise PydanticCustomError("string_type", "Object keys should be strings")
    return key if key.isascii() else _unicode(key)


def _text(value: object, info: ValidationInfo) -> Text:
    if value is None or isinstance(value, int | float):
        raise PydanticCustomError("text_type", "Input should be a string, an object or an array")
    return _json(value, _bounds(info).depth)


def _description(value: object, info: ValidationInfo) -> Text:
    # LangChain's client sends bare numbers, and the official SDK refuses them in a score's legend.
    return json.dumps(_json(value, 0)) if isinstance(value, int | float) else _text(value, info)


String = Annotated[StrictStr, AfterValidator(_unicode)]
_Description = Annotated[Text, PlainValidator(_description, json_schema_input_type=Text)]


class _Question(BaseModel):
    # A misspelt field would otherwise be dropped, and a different question answered.
    model_config = ConfigDict(frozen=True, extra="forbid")

    instructions: _Description | None = None

    @field_validator("criteria", mode="before", check_fields=False)
    @classmethod
    def _not_endless(cls, criteria: object) -> object:
        return _at_most(MAX_OPTIONS, criteria)


class Noul(_Question):
    """A yes/no question. `criteria` may describe the `true` side, the `false` side or both."""

    type: Literal["noul"] = "noul"
    criteria: Mapping[Literal["true", "false"], _Description | None] | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.instructions is None and all(side is None for side in (self.criteria or {}).values()):
            raise PydanticCustomError("missing", "A noul needs instructions or a described side in criteria")
        return self


class Choice(_Question):
    """A pick among named options. `criteria` maps each name to a description or `None`."""

    type: Literal["choice"] = "choice"
    criteria: Mapping[String, _Description | None] = Field(min_length=1, max_length=MAX_OPTIONS)


class Score(_Question):
    """A rating. `criteria` describes the levels, lowest first."""

    type: Literal["score"] = "score"
    criteria: Sequence[_Description] = Field(min_length=1, max_length=MAX_LEVELS)


Question = Noul | Choice | Score


def wording_hash(question: Question) -> str:
    """The hash by which calibrations and receipts identify a question, whatever its id."""
    return wording_digest(question.type, question.instructions, question.criteria)


def option_keys(question: Question) -> list[str]:
    """The names of a question's options, in the order of its probabilities. Levels are "0", "1", …"""
    if question.type == "noul":
        return ["yes", "no"]
    return list(question.criteria if question.type == "choice" else map(str, range(len(question.criteria))))


def _question_fields(value: object) -> object:
    if isinstance(value, _Question):
        return value
    if isinstance(value, BaseModel):  # another client's class, such as the official SDK's
        value = dict(value)
    if not isinstance(value, Mapping):
        raise PydanticCustomError("dict_type", "A question should be an object")
    kind = value.get("type")
    if kind == "box":
        raise PydanticCustomError("unsupported", "Type 'box' needs an image, and this engine reads only text")
    if kind not in ("noul", "choice", "score"):
        raise PydanticCustomError("question_type", "'type' should be 'noul', 'choice' or 'score'")
    return few_fields(value)


def _require_short(names: list[str]) -> None:
    if (longest := max(map(len, names))) > MAX_NAME_CHARS:
        limit = f"at most {MAX_NAME_CHARS:,} characters, not {longest:,}"
        raise PydanticCustomError("too_long", f"A question's id or an option's name should have {limit}")
    if (size := len(json.dumps(names))) > MAX_NAMES_BYTES:
        limit = f"at most {MAX_NAMES_BYTES:,} bytes of JSON, not {size:,}"
        raise PydanticCustomError("too_long", f"Ids and option names should together take {limit}")


class Request(BaseModel):
    """A state and the questions to ask about it, by id."""

    model_config = ConfigDict(frozen=True)

    state: Annotated[Text, PlainValidator(_text, json_schema_input_type=Text)]
    questions: Mapping[
        Annotated[StrictStr, Field(min_length=1)],
        Annotated[Question, Field(discriminator="type"), BeforeValidator(_question_fields)],
    ] = Field(min_length=1)
    model: String | None = None

    @field_validator("questions", mode="before")
    @classmethod
    def _not_too_many(cls, questions: object, info: ValidationInfo) -> object:
        return _at_most(_bounds(info).questions, questions)

    @field_validator("questions")
    @classmethod
    def _names_fit(cls, questions: Mapping[str, Question], info: ValidationInfo) -> Mapping[str, Question]:
        if _bounds(info).short_names:
            choices = (question for question in questions.values() if question.type == "choice")
            _require_short([*questions, *(name for choice in choices for name in choice.criteria)])
        return questions

    @model_validator(mode="before")
    @classmethod
    def _has_no_images(cls, value: object) -> object:
        if isinstance(value, Mapping) and value.get("assets"):
            raise PydanticCustomError("unsupported", "'assets' holds images, and this engine reads only text")
        return value


def parse_request(value: object) -> Request:
    """Check a request whose questions are this module's classes, the official SDK's or wire dicts."""
    return value if isinstance(value, Request) else validate(Request, value)


def validate(kind: type[_ModelT], value: object, bounds: Bounds = DEFAULT_BOUNDS) -> _ModelT:
    """Validate, or raise InvalidRequest. Unlike pydantic's error it is short, and quotes no input values."""
    try:
        return kind.model_validate(value, context=bounds)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:MAX_REPORTED_ERRORS]
        raise InvalidRequest([_detail(fault) for fault in faults]) from None


def _detail(fault: ErrorDetails) -> dict[str, Any]:
    loc = [part[:MAX_QUOTED_CHARS] if isinstance(part, str) else part for part in fault["loc"]]
    if len(loc) > 2 and loc[0] == "questions" and loc[2] != "[key]":
        del loc[2]  # pydantic puts the question's type in the path
    return {"loc": loc, "msg": fault["msg"], "type": fault["type"]}


class _Reply(BaseModel):
    model_config = ConfigDict(frozen=True)


class NoulAnswer(_Reply):
    """`noul` is the probability of yes."""

    type: Literal["noul"] = "noul"
    noul: float
    x_calibrated: bool = False  # whether a calibration's fit applied to this answer


class ChoiceAnswer(_Reply):
    """`choice` is the most likely option."""

    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    x_calibrated: bool = False


class ScoreAnswer(_Reply):
    """`score` is the expected level, from 0. Levels are integers here and strings on the wire."""

    type: Literal["score"] = "score"
    score: float
    confidence: float
    legend: dict[int, Text]
    probabilities: dict[int, float]
    x_calibrated: bool = False


Answer = NoulAnswer | ChoiceAnswer | ScoreAnswer
_AnswerT = TypeVar("_AnswerT", bound=Answer)


def probabilities_of(answer: Answer) -> dict[str, float]:
    """An answer's probabilities, by the names that `option_keys` gives."""
    if answer.type == "noul":
        return {"yes": answer.noul, "no": 1 - answer.noul}
    return {str(key): probability for key, probability in answer.probabilities.items()}


class Usage(_Reply):
    """`input_tokens` counts the request's distinct tokens; `x_cached_tokens` of them came from the cache."""

    input_tokens: int
    output_tokens: int = 0
    x_cached_tokens: int = 0


class Setup(_Reply):
    """All that decides an engine's probabilities before calibration, apart from the request."""

    revision: str  # a fingerprint of the weights
    precision: str
    prompt: str


class Response(_Reply):
    """One answer per question id. `model_dump(mode="json")` is the wire response."""

    model: str
    usage: Usage
    answers: dict[str, Annotated[Answer, Field(discriminator="type")]]
    x_calibrated: bool = False  # whether every answer is
    x_calibration: str | None = None  # a digest of the loaded calibration, which may cover only some answers
    x_setup: Setup | None = None  # unknown for other deciders

    @model_validator(mode="after")
    def _flag_answers(self) -> Self:
        """Copy `x_calibrated` to the answers: other deciders and stored replies may set it only here."""
        if self.x_calibrated:
            for name, answer in self.answers.items():
                if "x_calibrated" not in answer.model_fields_set:
                    self.answers[name] = answer.model_copy(update={"x_calibrated": True})
        return self

    @property
    def nouls(self) -> dict[str, NoulAnswer]:
        """The answers to noul questions, by id."""
        return self._only(NoulAnswer)

    @property
    def choices(self) -> dict[str, ChoiceAnswer]:
        """The answers to choice questions, by id."""
        return self._only(ChoiceAnswer)

    @property
    def scores(self) -> dict[str, ScoreAnswer]:
        """The answers to score questions, by id."""
        return self._only(ScoreAnswer)

    def _only(self, kind: type[_AnswerT]) -> dict[str, _AnswerT]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, kind)}
