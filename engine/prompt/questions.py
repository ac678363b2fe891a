"""One question of the built-in prompt as suffixes of text, and the labels to read at the end of each."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from engine.errors import RequestError
from engine.prompt import wording
from engine.prompt.labels import MAX_LETTERED, Label, Labeller, own_letters, yes_index
from engine.prompt.orders import catch_all_index, option_orders
from engine.prompt.template import TemplateTokens
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.readout.answers import Correction
from engine.schema import Question, option_keys
from engine.schema.prompt_choices import PromptChoices

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class SuffixText(NamedTuple):
    """One suffix: users' text that is not yet tokenised, then the template's tokens."""

    texts: tuple[str, ...]
    tail: list[int]
    label_rows: list[list[int]]  # each has one token per option, and gives one row of logits


class QuestionWriter:
    """Writes questions under one set of choices. Thread-safe."""

    def __init__(
        self, tokenizer: "TokenizersBackend", encoder: TextEncoder, choices: PromptChoices, orders: int | None
    ) -> None:
        self.choices, self._orders = choices, orders
        self.template = TemplateTokens.of(tokenizer, choices)
        self._labeller = Labeller(tokenizer.backend_tokenizer, encoder, self.template.letters)
        # A vocabulary of single bytes has no token for these words; there, Yes and No get letters.
        spellings = [self._labeller.first_words(words) for words in (("Yes", "No"), ("yes", "no"))]
        self._yes_no_tokens = [tokens for tokens in spellings if tokens] if choices.yes_no_cue else []

    def write(self, name: str, question: Question, asked: str, options: list[str]) -> Iterator[SuffixText]:
        """The question's suffixes. `asked` and `options` are its text, from `wording`."""
        keys, count = option_keys(question), len(options)
        if count > len(self._labeller.letters):
            raise RequestError(
                f"Question {name!r} has {count} options, and this model's vocabulary has one-token "
                f"labels for only {len(self._labeller.letters)}."
            )
        if self._yes_no_tokens and (yes := yes_index(keys)) is not None:
            return self._yes_or_no(question, asked, yes)
        wanted = self._orders or self._default_orders(question, count)
        orders = option_orders(question.type, count, wanted, last=self._catch_all(question))
        if count <= MAX_LETTERED:
            return self._lettered(question, asked, options, orders)
        return self._labelled_by_words(question, asked, options, orders)

    def correction(self, question: Question) -> Correction:
        if question.type == "score":
            return Correction(temperature=self.choices.score_temperature)
        return Correction(catch_all=self._catch_all(question), catch_all_bias=self.choices.catch_all_bias)

    def _default_orders(self, question: Question, options: int) -> int:
        if question.type == "score":
            return self.choices.score_orders
        return 2 if options <= MAX_LETTERED else 1

    def _catch_all(self, question: Question) -> int | None:
        if question.type == "choice" and len(question.criteria) <= MAX_LETTERED:
            return catch_all_index(list(question.criteria)) if self.choices.catch_all_bias else None
        return None

    def _yes_or_no(self, question: Question, asked: str, yes: int) -> Iterator[SuffixText]:
        """The labels are the words Yes and No, so one order is enough. `yes` is that option's index."""
        step, ending = -1 if yes else 1, self.template.yes_no
        sides = list(zip(("Yes", "No"), wording.descriptions(question)[::step], strict=True))
        label_rows = [tokens[::step] for tokens in self._yes_no_tokens]
        for order in option_orders("noul", 2, self._orders or 1):
            stem, rest = wording.yes_or_no(asked, [sides[at] for at in order])
            yield SuffixText((stem, rest + ending.closing), ending.tail, label_rows)

    def _lettered(
        self, question: Question, asked: str, options: list[str], orders: list[tuple[int, ...]]
    ) -> Iterator[SuffixText]:
        keys, letters = option_keys(question), self._labeller.letters[:MAX_LETTERED]
        names = self._labeller.first_words(keys) if self.choices.read_names else None
        own: dict[int, Label] = {}
        if question.type == "choice" and self.choices.letter_keys_are_labels:
            # Otherwise the reversed list would read "A. B", "B. A".
            by_text = {label.text: label for label in letters}
            own = {at: by_text[x] for at, x in own_letters(keys).items() if x in by_text}
        if own:
            options = wording.options(question, unnamed={at for at in own if own[at].text == keys[at]})
        for order in orders:
            free = (label for label in letters if label not in own.values())
            by_option = {at: own.get(at) or next(free) for at in order}
            labels = [by_option[at] for at in range(len(options))]
            tokens = [label.token for label in labels]
            yield self._listing(asked, options, order, labels, [tokens, names] if names else [tokens])

    def _labelled_by_words(
        self, question: Question, asked: str, options: list[str], orders: list[tuple[int, ...]]
    ) -> Iterator[SuffixText]:
        """Label rows are averaged, so they are repeated until the list and the keywords weigh the same."""
        keys, ending = option_keys(question), self.template.keywords
        labels = self._labeller.word_labels(keys)
        tokens = [label.token for label in labels]
        # The keyword suffix has no list of options, so it could not take descriptions into account.
        ends = [] if any(wording.descriptions(question)) else self._labeller.keywords(keys)
        for order in orders:
            yield self._listing(asked, options, order, labels, [tokens] * (len(ends) or 1))
        if ends:
            yield SuffixText((asked + ending.closing,), ending.tail, ends * len(orders))

    def _listing(
        self,
        asked: str,
        options: list[str],
        order: Sequence[int],
        labels: Sequence[Label],
        label_rows: list[list[int]],
    ) -> SuffixText:
        stem, rest = wording.listed(asked, ((labels[at].text, options[at]) for at in order))
        return SuffixText((stem, rest + self.template.answer.closing), self.template.answer.tail, label_rows)
