"""A request as one shared prefix and a suffix per reading of each question."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, islice, tee
from typing import TYPE_CHECKING, NamedTuple

from engine.defaults import MAX_REQUEST_TOKENS
from engine.digest import digest
from engine.errors import RequestError
from engine.prompt import wording
from engine.prompt.base import Prompt
from engine.prompt.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder
from engine.prompt.labels import MAX_LETTERED, Label, Labeller
from engine.prompt.memo import memo_scope
from engine.prompt.orders import option_orders
from engine.prompt.raw import RawPrompter
from engine.prompt.tally import Tally, require_within
from engine.prompt.template import Template, control_tokens
from engine.schema import Question, Request, option_keys

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class _Branch(NamedTuple):
    """One suffix, still as text, and the tokens that each of its readings compares."""

    question: str
    texts: tuple[str, ...]
    tail: list[int]
    readings: list[list[int]]


class Prompter:
    """Writes prompts for one model. Safe from many threads."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        context: int,
        orders: int | None = None,
        *,
        tokenizer_hash: str = "",
    ) -> None:
        self.context = context
        self._orders = orders
        self.temperatures: Mapping[str, float] = {}
        self._tokenizer = tokenizer.backend_tokenizer
        self._template = Template.of(tokenizer)
        self.preamble = len(self._template.head)  # the tokens that every prompt starts with
        self._encoder = TextEncoder(self._tokenizer, control_tokens(tokenizer))
        self._labeller = Labeller(self._tokenizer, self._encoder, self._template.letters)
        self.raw = RawPrompter(tokenizer, self._encoder, context)
        tokens = digest([tokenizer_hash, control_tokens(tokenizer), asdict(self._template)])
        self.version = f"{wording.PROMPT_VERSION}/orders={orders or 'default'}/{tokens[:12]}"

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS, *, scope: str = "") -> Prompt:
        """Raises TooLongError as soon as a prompt is over the context, or the tree over `max_tokens`."""
        with memo_scope(scope):
            return self._encode(request, max_tokens)

    def _encode(self, request: Request, max_tokens: int) -> Prompt:
        # Writing out a huge state takes several copies of it, and its opening is nearly always proof enough.
        opening = wording.opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
        self._encoder.refuse_if_huge("The state", [opening], self.context)
        sections = wording.state_sections(request.state)
        self._encoder.refuse_if_huge("The state", sections, self.context)
        # Lazy, so that little is written past a limit. The encoder reads ahead to fill its batches.
        branches, ahead = tee(branch for item in request.questions.items() for branch in self._write(*item))
        encoded = self._encoder.encode(chain(sections, (text for branch in ahead for text in branch.texts)))
        prefix, ends = list(self._template.head), []
        for ids in islice(encoded, len(sections)):
            prefix += ids
            ends.append(len(prefix))
        suffixes: list[list[int]] = []
        labels: list[list[int]] = []
        counts, tally = dict.fromkeys(request.questions, 0), Tally(len(prefix), max_tokens)
        for name, texts, tail, readings in branches:
            suffix = [*chain.from_iterable(islice(encoded, len(texts))), *tail]
            require_within(self.context, name, len(prefix), len(suffix))
            tally.add(suffix)
            suffixes += [suffix] * len(readings)  # one leaf of the tree
            labels += readings
            counts[name] += len(readings)
        return Prompt(prefix, suffixes, labels, list(counts.values()), marks=ends[:-1])

    def decode(self, ids: Sequence[int]) -> str:
        """The text the model reads, control tokens included."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def _write(self, name: str, question: Question) -> Iterator[_Branch]:
        """Readings are averaged. Where the options' names are read too, labels make up half of them."""
        asked, options, keys = wording.asking(question), wording.options(question), option_keys(question)
        self._encoder.refuse_if_huge(f"Question {name!r}", [asked + "\n".join(options)], self.context)
        labeller, answer, keywords = self._labeller, self._template.answer, self._template.keywords
        if len(options) > len(labeller.letters):
            raise RequestError(
                f"Question {name!r} has {len(options)} options, and this model's vocabulary has one-token "
                f"labels for only {len(labeller.letters)}."
            )
        orders = option_orders(question.type, len(options), self._orders)

        def listing(order: Sequence[int], labels: Sequence[Label], readings: list[list[int]]) -> _Branch:
            stem, rest = wording.listed(asked, ((labels[at].text, options[at]) for at in order))
            return _Branch(name, (stem, rest + answer.closing), answer.tail, readings)

        if len(options) <= MAX_LETTERED:
            words = labeller.first_words(keys)
            for order in orders:
                labels = [labeller.letters[order.index(at)] for at in range(len(options))]
                tokens = [label.token for label in labels]
                yield listing(order, labels, [tokens, words] if words else [tokens])
        else:
            labels = labeller.word_labels(keys)
            tokens = [label.token for label in labels]
            # A branch without the list could not weigh descriptions.
            is_bare = question.type == "choice" and not any(question.criteria.values())
            ends = labeller.keywords(keys) if is_bare else []
            for order in orders:
                yield listing(order, labels, [tokens] * (len(ends) or 1))
            if ends:
                yield _Branch(name, (asked + keywords.closing,), keywords.tail, ends * len(orders))
