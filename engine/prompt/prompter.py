"""The built-in prompt: the state as a shared prefix, and one or more suffixes for each question."""

from collections.abc import Callable
from copy import copy
from dataclasses import asdict
from itertools import chain, islice, tee
from typing import TYPE_CHECKING, Self

from engine.prompt.base import Prompt, PromptBuilder, PromptWriter, full_version, version_name
from engine.prompt.questions import QuestionWriter
from engine.prompt.state import state_sections
from engine.prompt.tokenizing.escaping import Escaper, control_tokens
from engine.readout.calibration import Calibration
from engine.schema import Question, Request, Setup
from engine.schema.prompt_choices import DEFAULT_CHOICES, PromptChoices

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class Prompter(PromptWriter):
    """Writes the built-in prompt. `orders` is how many orders of each question's options to average."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        context: int,
        orders: int | None = None,
        *,
        tokenizer_hash: str = "",
    ) -> None:
        super().__init__(Escaper(tokenizer), context)
        self._orders, self._tokenizer_hash = orders, tokenizer_hash
        self._default = default = QuestionWriter(self._encoder, DEFAULT_CHOICES, orders)
        self._writer_of: Callable[[Question], QuestionWriter] = lambda _: default
        self.preamble = len(default.template.head)
        self.version = self._version(default)

    def with_choices(self, choices: PromptChoices, applies: Callable[[Question], bool]) -> tuple[Self, str]:
        """A copy that uses `choices` for the questions that `applies` picks, and their prompt's version."""
        default, other = self._default, QuestionWriter(self._encoder, choices, self._orders)
        mixed = copy(self)
        mixed._writer_of = lambda question: other if applies(question) else default
        return mixed, self._version(other)

    def _write(self, request: Request, builder: PromptBuilder) -> Prompt:
        sections = state_sections(request.state)
        self._encoder.refuse_if_huge("The state", *sections)
        writers = {name: self._writer_of(question) for name, question in request.questions.items()}
        # Suffixes are written lazily, so that little work is done past a limit. The encoder reads ahead.
        suffixes, ahead = tee(
            (name, suffix)
            for name, question in request.questions.items()
            for suffix in writers[name].write(name, question)
        )
        texts = (text for _, suffix in ahead for text in suffix.closed_texts)
        encoded = self._encoder.encode(chain(sections, texts))
        prefix, ends = list(self._default.template.head), []
        for ids in islice(encoded, len(sections)):
            prefix += ids
            ends.append(len(prefix))
        for name, suffix in suffixes:
            ids = [*chain.from_iterable(islice(encoded, len(suffix.texts))), *suffix.ending.tail]
            builder.add(name, prefix, ids, suffix.label_rows)
        corrections = [writers[name].correction(question) for name, question in request.questions.items()]
        return builder.build(corrections, cache_points=ends[:-1])

    def _version(self, writer: QuestionWriter) -> str:
        name = f"{writer.choices.version}/orders={self._orders or 'default'}"
        tokens = [self._tokenizer_hash, control_tokens(self._encoder.tokenizer), asdict(writer.template)]
        return full_version(name, [*tokens, writer.choices.model_dump(exclude_defaults=True)])


class CalibratedPrompts:
    """A calibration, and the prompter to use with it."""

    def __init__(self, prompter: PromptWriter, calibration: Calibration) -> None:
        self.prompter, self.calibration = prompter, calibration
        self._fitted_version = prompter.version  # of the prompt that its fitted questions get
        choices = calibration.prompt
        if isinstance(prompter, Prompter) and choices and choices != DEFAULT_CHOICES:
            self.prompter, self._fitted_version = prompter.with_choices(choices, calibration.applies_to)

    def require(self, setup: Setup, sampled_revision: Callable[[], str]) -> None:
        """Raise SettingError unless the calibration was fitted on this model, precision and prompt.

        sampled_revision: the weights' fingerprint in the form that release 0.1.0 recorded.
        """
        revision, prompt, recorded = setup.revision, self._fitted_version, self.calibration.setup.prompt
        if version_name(recorded) == recorded:  # from 0.1.0, which did not hash the tokenizer
            revision, prompt = sampled_revision(), version_name(prompt)
        self.calibration.require(Setup(revision=revision, precision=setup.precision, prompt=prompt))
