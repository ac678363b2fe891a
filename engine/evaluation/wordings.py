"""Interning the questions that a file repeats from row to row, to save memory and hashing."""

import sys
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from engine.schema import Question, Request, option_keys, wording_hash

_ModelT = TypeVar("_ModelT", bound=BaseModel)
REMEMBERED = 1000  # questions


class Wording(NamedTuple):
    """A question with its `wording_hash` and its `option_keys`."""

    question: Question
    hash: str
    options: list[str]


class Wordings:
    """Interned questions, criteria and option lists. What it returns is shared, and must not be changed."""

    def __init__(self) -> None:
        self._by_identity: dict[int, Wording] = {}  # an entry keeps its question alive, so ids are unique
        self._questions: dict[str, Question] = {}
        self._criteria: dict[str, Any] = {}
        self._options: dict[tuple[str, ...], list[str]] = {}
        self._fields: dict[frozenset[str], set[str]] = {}

    def of(self, question: Question) -> Wording:
        """The question's hash and options, cached for the last REMEMBERED question objects."""
        if (known := self._by_identity.get(id(question))) is None:
            if len(self._by_identity) >= REMEMBERED:
                self._by_identity.clear()
                self._options.clear()
            known = Wording(question, sys.intern(wording_hash(question)), self.options(option_keys(question)))
            self._by_identity[id(question)] = known
        return known

    def options(self, names: list[str]) -> list[str]:
        """The interned list that equals `names`."""
        return self._options.setdefault(tuple(names), names)

    def shared(self, request: Request) -> Request:
        """An equal request whose questions are interned."""
        questions = {sys.intern(name): self._question(asked) for name, asked in request.questions.items()}
        return self._rebuilt(request, questions=questions)

    def _question(self, question: Question) -> Question:
        criteria = repr(question.criteria)  # unlike ==, this tells one order of options from another
        key = f"{question.type} {question.instructions!r} {criteria}"
        if (known := self._questions.get(key)) is None:
            known = self._rebuilt(question, criteria=self._criteria.setdefault(criteria, question.criteria))
            self._questions[key] = known
        return known

    def _rebuilt(self, model: _ModelT, **changes: object) -> _ModelT:
        """A changed copy. Unlike `model_copy`, it also interns pydantic's set of given fields."""
        given = self._fields.setdefault(frozenset(model.model_fields_set), model.model_fields_set)
        return model.model_construct(given, **vars(model) | changes)
