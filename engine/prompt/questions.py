"""One question of the built-in prompt as suffixes of text, and the labels to read at the end of each."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.errors import RequestError
from engine.prompt import listing, wording
from engine.prompt.listing import MAX_LETTERED, Label, Labeller
from engine.prompt.template import Ending, TemplateTokens
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.readout.answers import Correction
from engine.schema import Question, option_keys
from engine.schema.prompt_choices import PromptChoices


class SuffixText(NamedTuple):
    """One suffix: users' text that is not yet tokenised, then the template's tokens."""

    texts: tuple[str, ...]
    ending: Ending
    label_rows: list[list[int]]  # each has one token per option, and gives one row of logits

    @property
    def closed_texts(self) -> list[str]:
        """`texts`, with the ending's plain text joined to the last, since the two can share a token."""
        return [*self.texts[:-1], self.texts[-1] + self.ending.closing]


class QuestionWriter:
    """Writes questions under one set of choices. Thread-safe."""

    def __init__(self, encoder: TextEncoder, choices: PromptChoices, orders: int | None) -> None:
        self.choices, self._orders, self._encoder = choices, orders, encoder
        self.template = TemplateTokens.of(encoder.tokenizer, choices)
        self._labeller = Labeller(encoder, self.template.letters)
        # A vocabulary of single bytes has no token for these words; there, Yes and No get letters.
        spellings = [self._labeller.first_words(words) for words in (("Yes", "No"), ("yes", "no"))]
        self._yes_no_tokens = [tokens for tokens in spellings if tokens] if choices.yes_no_cue else []

    def write(self, name: str, question: Question) -> Iterator[SuffixText]:
        """The suffixes of the question whose id is `name`."""
        asked, options = wording.asking(question), wording.options(question)
        self._encoder.refuse_if_huge(f"Question {name!r}", asked + "\n".join(options))
        keys, count = option_keys(question), len(options)
        if count > len(self._labeller.letters):
            raise RequestError(
                f"Question {name!r} has {count} options, and this model's vocabulary has one-token "
                f"labels for only {len(self._labeller.letters)}."
            )
        if self._yes_no_tokens and (yes := listing.yes_index(keys)) is not None:
            return self._yes_or_no(question, asked, yes)
        wanted = self._orders or self._default_orders(question, count)
        orders = listing.option_orders(question.type, count, wanted, last=self._catch_all(question))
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
            return listing.catch_all_index(list(question.criteria)) if self.choices.catch_all_bias else None
        return None

    def _yes_or_no(self, question: Question, asked: str, yes: int) -> Iterator[SuffixText]:
        """The labels are the words Yes and No, so one order is enough. `yes` is that option's index."""
        step = -1 if yes else 1
        sides = list(zip(("Yes", "No"), wording.descriptions(question)[::step], strict=True))
        label_rows = [tokens[::step] for tokens in self._yes_no_tokens]
        for order in listing.option_orders("noul", 2, self._orders or 1):
            texts = wording.yes_or_no(asked, [sides[at] for at in order])
            yield SuffixText(texts, self.template.yes_no, label_rows)

    def _lettered(
        self, question: Question, asked: str, options: list[str], orders: list[tuple[int, ...]]
    ) -> Iterator[SuffixText]:
        keys, letters = option_keys(question), self._labeller.letters[:MAX_LETTERED]
        names = self._labeller.first_words(keys) if self.choices.read_names else None
        own: dict[int, Label] = {}
        if question.type == "choice" and self.choices.letter_keys_are_labels:
            # Otherwise the reversed list would read "A. B", "B. A".
            by_text = {label.text: label for label in letters}
            own = {at: by_text[x] for at, x in listing.own_letters(keys).items() if x in by_text}
        if own:
            options = wording.options(question, unnamed={at for at in own if own[at].text == keys[at]})
        for order in orders:
            free = (label for label in letters if label not in own.values())
            labels = {at: own.get(at) or next(free) for at in order}
            tokens = [labels[at].token for at in range(len(options))]
            texts = wording.listed(asked, ((labels[at].text, options[at]) for at in order))
            yield SuffixText(texts, self.template.answer, [tokens, names] if names else [tokens])

    def _labelled_by_words(
        self, question: Question, asked: str, options: list[str], orders: list[tuple[int, ...]]
    ) -> Iterator[SuffixText]:
        """Label rows are averaged, so they are repeated until the list and the keywords weigh the same."""
        keys = option_keys(question)
        labels = self._labeller.word_labels(keys)
        tokens = [label.token for label in labels]
        # The keyword suffix has no list of options, so it could not take descriptions into account.
        ends = [] if any(wording.descriptions(question)) else self._labeller.keywords(keys)
        for order in orders:
            texts = wording.listed(asked, ((labels[at].text, options[at]) for at in order))
            yield SuffixText(texts, self.template.answer, [tokens] * (len(ends) or 1))
        if ends:
            yield SuffixText((asked,), self.template.keywords, ends * len(orders))
