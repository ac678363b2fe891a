"""A request as one shared prefix and a suffix per reading of each question."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import asdict
from itertools import chain, islice, tee
from typing import TYPE_CHECKING, Self

from engine.options import MAX_REQUEST_TOKENS
from engine.prompt import wording
from engine.prompt.base import Prompt, full_version
from engine.prompt.questions import Branch, QuestionWriter
from engine.prompt.raw import RawPrompter
from engine.prompt.tally import Tally, require_within
from engine.prompt.template import control_tokens
from engine.prompt.tokenizing.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder
from engine.prompt.tokenizing.memo import memo_scope
from engine.schema import Question, Request
from engine.schema.prompt_choices import DEFAULT_CHOICES, PromptChoices

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class Prompter:
    """Writes the built-in prompt for one model. Safe from many threads."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        context: int,
        orders: int | None = None,
        *,
        tokenizer_hash: str = "",
    ) -> None:
        self.context, self._orders = context, orders
        self._tokenizer, self._tokenizer_hash = tokenizer, tokenizer_hash
        self._encoder = TextEncoder(tokenizer.backend_tokenizer, control_tokens(tokenizer))
        self._default = default = QuestionWriter(tokenizer, self._encoder, DEFAULT_CHOICES, orders)
        self._writer_of: Callable[[Question], QuestionWriter] = lambda _: default
        self.preamble = len(default.template.head)  # the tokens that every prompt starts with
        self.raw = RawPrompter(tokenizer, self._encoder, context)
        self.version = self._version(default)

    def keeping(self, choices: PromptChoices, is_kept: Callable[[Question], bool]) -> tuple[Self, str]:
        """A prompter that writes some questions under other choices, and the version of their prompt."""
        default, kept = self._default, QuestionWriter(self._tokenizer, self._encoder, choices, self._orders)
        mixed = copy(self)
        mixed._writer_of = lambda question: kept if is_kept(question) else default
        return mixed, self._version(kept)

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS, *, scope: str = "") -> Prompt:
        """Raises TooLongError as soon as a prompt is over the context, or the tree over `max_tokens`."""
        with memo_scope(scope):
            return self._encode(request, max_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        """The text the model reads, control tokens included."""
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _encode(self, request: Request, max_tokens: int) -> Prompt:
        # Writing out a huge state takes several copies of it, and its opening is nearly always proof enough.
        opening = wording.opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
        self._encoder.refuse_if_huge("The state", [opening], self.context)
        sections = wording.state_sections(request.state)
        self._encoder.refuse_if_huge("The state", sections, self.context)
        questions = [(name, each, self._writer_of(each)) for name, each in request.questions.items()]
        # Lazy, so that little is written past a limit. The encoder reads ahead to fill its batches.
        branches, ahead = tee(self._branches(questions))
        texts = (text for _, branch in ahead for text in branch.texts)
        encoded = self._encoder.encode(chain(sections, texts))
        prefix, ends = list(self._default.template.head), []
        for ids in islice(encoded, len(sections)):
            prefix += ids
            ends.append(len(prefix))
        suffixes: list[list[int]] = []
        labels: list[list[int]] = []
        counts, tally = dict.fromkeys(request.questions, 0), Tally(len(prefix), max_tokens)
        for name, branch in branches:
            suffix = [*chain.from_iterable(islice(encoded, len(branch.texts))), *branch.tail]
            require_within(self.context, name, len(prefix), len(suffix))
            tally.add(suffix)
            suffixes += [suffix] * len(branch.readings)  # one leaf of the tree
            labels += map(list, branch.readings)
            counts[name] += len(branch.readings)
        corrections = [writer.correction(question) for _, question, writer in questions]
        return Prompt(prefix, suffixes, labels, list(counts.values()), corrections, cache_points=ends[:-1])

    def _branches(
        self, questions: list[tuple[str, Question, QuestionWriter]]
    ) -> Iterator[tuple[str, Branch]]:
        for name, question, writer in questions:
            asked, options = wording.asking(question), wording.options(question)
            self._encoder.refuse_if_huge(f"Question {name!r}", [asked + "\n".join(options)], self.context)
            for branch in writer.write(name, question, asked, options):
                yield name, branch

    def _version(self, writer: QuestionWriter) -> str:
        name = f"{writer.choices.version}/orders={self._orders or 'default'}"
        tokens = [self._tokenizer_hash, control_tokens(self._tokenizer), asdict(writer.template)]
        return full_version(name, [*tokens, writer.choices.model_dump(exclude_defaults=True)])
