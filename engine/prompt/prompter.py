"""A request as one shared prefix and a suffix per question."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jinja2 import TemplateError

from engine.defaults import MAX_REQUEST_TOKENS
from engine.errors import ModelError, RequestError, TooLongError
from engine.prompt import wording
from engine.prompt.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder
from engine.prompt.raw import RawPrompter
from engine.prompt.tally import Tally
from engine.prompt.template import Template, control_tokens
from engine.schema import Question, Request

if TYPE_CHECKING:
    from transformers import TokenizersBackend


@dataclass(frozen=True, slots=True)
class Prompt:
    """Question `i` is answered by the logits of `labels[i]` after `prefix + suffixes[i]`."""

    prefix: list[int]
    suffixes: list[list[int]]
    labels: list[list[int]]
    marks: list[int]  # rising lengths of `prefix` that a later request is likely to share and then leave


class Prompter:
    """Writes prompts for one model. Safe from many threads."""

    def __init__(self, tokenizer: "TokenizersBackend", context: int) -> None:
        self.context = context
        self._tokenizer = tokenizer.backend_tokenizer
        self._template = Template.of(tokenizer)
        self.preamble = len(self._template.head)  # the tokens that every prompt starts with
        self._encoder = TextEncoder(self._tokenizer, control_tokens(tokenizer))
        self.raw = RawPrompter(tokenizer, self._encoder, context)

    @classmethod
    def load(cls, folder: Path, context: int) -> Self:
        """Use the tokenizer and chat template in `folder`, for prompts of at most `context` tokens."""
        from transformers import AutoTokenizer, TokenizersBackend  # slow, and it imports torch

        if not any(folder.glob("tokenizer*")):
            raise ModelError(f"{folder} has no tokenizer files.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # tokenizers raises the bare class for a damaged file
            raise ModelError(f"Cannot read the tokenizer in {folder}: {error}") from error
        if not isinstance(tokenizer, TokenizersBackend):
            raise ModelError(f"The tokenizer in {folder} is not supported: it has no tokenizer.json form.")
        try:
            return cls(tokenizer, context)
        except TemplateError as error:
            raise ModelError(f"Cannot use the chat template in {folder}: {error}") from error

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS) -> Prompt:
        """Raises TooLongError as soon as a prompt is over the context, or the tree over `max_tokens`."""
        # Writing out a huge state takes several copies of it, and its opening is nearly always proof enough.
        opening = wording.opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
        self._encoder.refuse_if_huge("The state", [opening], self.context)
        sections = wording.state_sections(request.state)
        self._encoder.refuse_if_huge("The state", sections, self.context)
        parts: list[str] = []
        labels = []
        for name, question in request.questions.items():
            stem, options, label_ids = self._write(name, question)
            parts += stem, options
            labels.append(label_ids)

        encoded = self._encoder.encode(sections + parts)
        prefix, ends = list(self._template.head), []
        for ids in islice(encoded, len(sections)):
            prefix += ids
            ends.append(len(prefix))
        suffixes, tally = [], Tally(len(prefix), max_tokens)
        for name in request.questions:
            suffix = next(encoded) + next(encoded) + self._template.tail
            if (length := len(prefix) + len(suffix)) > self.context:
                raise TooLongError(
                    f"The state and question {name!r} take {length:,} tokens ({len(prefix):,} + "
                    f"{len(suffix):,}), and the model's context is {self.context:,}."
                )
            tally.add(suffix)
            suffixes.append(suffix)
        return Prompt(prefix, suffixes, labels, marks=ends[:-1])

    def decode(self, ids: Sequence[int]) -> str:
        """The text the model reads, control tokens included."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def _write(self, name: str, question: Question) -> tuple[str, str, list[int]]:
        template, options = self._template, wording.options(question)
        if len(options) > len(template.labels):
            raise RequestError(
                f"Question {name!r} has {len(options)} options, and this model's vocabulary has one-token "
                f"labels for only {len(template.labels)}."
            )
        stem, listing = wording.question_parts(question.instructions, options, template.labels)
        self._encoder.refuse_if_huge(f"Question {name!r}", [stem + listing], self.context)
        return stem, listing + template.closing, template.label_ids[: len(options)]
