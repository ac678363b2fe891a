"""A request as a shared prefix and suffixes, in a tuned checkpoint's own words."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.digest import digest
from engine.errors import RequestError
from engine.options import MAX_REQUEST_TOKENS
from engine.prompt import wording
from engine.prompt.base import Prompt, full_version
from engine.prompt.decision.config import KINDS, DecisionConfig
from engine.prompt.decision.draft import Draft, shared_chars
from engine.prompt.decision.encoder import FencedEncoder
from engine.prompt.decision.fences import Fences
from engine.prompt.decision.layout import ChatLayout, Layout, Listing, TemplateLayout, literal_text
from engine.prompt.decision.trial import sample_prompts
from engine.prompt.orders import option_orders
from engine.prompt.raw import RawPrompter
from engine.prompt.tally import Tally, require_within
from engine.prompt.template import control_tokens
from engine.prompt.tokenizing.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder
from engine.prompt.tokenizing.memo import memo_scope
from engine.readout.answers import Correction
from engine.schema import Question, Request
from engine.tokens import shared_length

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Raise it with any change to the tokens that a recipe gives: a calibration holds only for its own prompt.
WRITER_VERSION = 2

_SIDE_WORDS = {"yes", "no", "true", "false"}


class DecisionPrompter:
    """Writes the prompts that transformers' decision pipeline would. Safe from many threads."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        recipe: DecisionConfig,
        context: int,
        orders: int | None = None,
        *,
        tokenizer_hash: str = "",
    ) -> None:
        self.context, self._orders = context, orders or 1
        self._tokenizer, self._noul_options = tokenizer.backend_tokenizer, recipe.settings.noul_options
        self._labels = {kind: recipe.labels(kind) for kind in KINDS}
        self._label_ids = {kind: _label_ids(tokenizer, labels) for kind, labels in self._labels.items()}
        for kind, given in recipe.settings.labels.items():
            if given and kind in KINDS and len(self._label_ids[kind]) < 2:
                raise recipe.refusal(f"the {kind} labels {given[:2]} are not two distinct single tokens")
        self.temperatures: Mapping[str, float] = {
            kind: value for kind, value in sorted(recipe.settings.temperature.items()) if value != 1
        }

        layout: Layout = (
            ChatLayout(recipe, tokenizer)
            if recipe.template is None
            else TemplateLayout(recipe, recipe.template, tokenizer)
        )
        samples = sample_prompts(layout, recipe)
        self._fences = fences = Fences(_escaped_tokens(tokenizer, layout.source))
        self._plain = TextEncoder(self._tokenizer, control_tokens(tokenizer))
        encoder = FencedEncoder(tokenizer, fences, self._plain)
        self._draft = partial(
            Draft, layout=layout, fences=fences, encoder=encoder, refuse_if_huge=self._refuse_if_huge
        )
        self.raw = RawPrompter(tokenizer, self._plain, context)
        first, last = min(samples, default=""), max(samples, default="")
        self.preamble = len(encoder.encode(first[: encoder.last_cut(first, shared_chars(first, last))]))
        words = [recipe.template is None, layout.source, sorted(tokenizer.special_tokens_map.items())]
        labels = [self._labels, self._label_ids, self._noul_options]
        name = digest([WRITER_VERSION, words, fences.controls, labels, self.temperatures, self._orders])
        self.version = full_version(name, [tokenizer_hash, encoder.encode(first)])

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS, *, scope: str = "") -> Prompt:
        """Raises TooLongError as soon as a prompt is over the context, or the tree over `max_tokens`."""
        with memo_scope(scope):
            return self._encode(request, max_tokens)

    def _encode(self, request: Request, max_tokens: int) -> Prompt:
        opening = wording.opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
        self._refuse_if_huge("The state", opening)
        draft, fork = self._draft(request.state), _Fork(max_tokens)
        labels: list[list[int]] = []
        readings = []
        for name, question in request.questions.items():
            before = len(labels)
            for listing, label_ids in self._readings(name, question, draft):
                stem, rest = draft.tokens(listing)
                require_within(self.context, name, len(stem), len(rest))
                if not (stem or rest):
                    raise RequestError(f"The decision template writes nothing for question {name!r}.")
                fork.add(stem, rest)
                labels.append(label_ids)
            readings.append(len(labels) - before)
        corrections = [Correction(self.temperatures.get(q.type, 1)) for q in request.questions.values()]
        return Prompt(
            fork.prefix,
            fork.suffixes,
            labels,
            readings,
            corrections,
            draft.cache_points(listing, fork.prefix),
        )

    def decode(self, ids: Sequence[int]) -> str:
        """The text the model reads, control tokens included."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def _refuse_if_huge(self, what: str, text: str) -> None:
        self._plain.refuse_if_huge(what, [text], self.context)

    def _readings(self, name: str, question: Question, draft: Draft) -> Iterable[tuple[Listing, list[int]]]:
        """Each order of a question as the template gets it, and its labels in the question's own order."""
        kind, described = question.type, _described(question)
        labels, label_ids, count = self._labels[kind], self._label_ids[kind], len(described)
        if count > len(label_ids):
            raise RequestError(
                f"Question {name!r} has {count} options, and this model's decision prompt has distinct "
                f"one-token {kind} labels for only {len(label_ids)}."
            )
        keys = self._noul_options if kind == "noul" else list(described)
        # Yes stays with its side wherever that goes. A letter stays in its place.
        named = kind == "noul" and {label.strip().lower() for label in labels[:2]} <= _SIDE_WORDS
        lettered = kind != "noul" or labels[:2] in (["A", "B"], self._labels["choice"][:2])

        def reading(order: Sequence[int]) -> tuple[Listing, list[int]]:
            label_at = {keys[at]: at if named else place for place, at in enumerate(order)}
            listing = Listing(
                name=name,
                type=kind,
                instructions=question.instructions,
                options=keys if kind == "score" else list(label_at),
                labels=[labels[at] for at in label_at.values()],
                descriptions=[described[key] for key in label_at],
            )
            return listing, [label_ids[label_at[key]] for key in described]

        first = reading(range(count))
        if self._orders > 1 and (named or lettered) and draft.lists_options(first[0]):
            return map(reading, sorted(option_orders(kind, count, self._orders)))  # the given one first
        return [first]


class _Fork:
    """Prompts, as the longest prefix that all their stems share and a suffix each."""

    def __init__(self, max_tokens: int) -> None:
        self.prefix: list[int] = []
        self.suffixes: list[list[int]] = []
        self._max_tokens = max_tokens

    def add(self, stem: list[int], rest: list[int]) -> None:
        known = self.prefix if self.suffixes else stem
        kept = min(len(stem) if stem is known else shared_length(known, stem), len(stem) + len(rest) - 1)
        if kept < len(known) or not self.suffixes:
            self.prefix = known if kept == len(known) else known[:kept]
            self.suffixes = [known[kept:] + suffix for suffix in self.suffixes]
            self._tally = Tally(kept, self._max_tokens)
            for suffix in self.suffixes:
                self._tally.add(suffix)
        self.suffixes.append(stem[kept:] + rest)
        self._tally.add(self.suffixes[-1])


def _described(question: Question) -> dict[str, Any]:
    """Descriptions by the convention's names for the options, in the order of the answer's probabilities."""
    if question.type == "noul":
        sides = question.criteria or {}
        return {"true": sides.get("true"), "false": sides.get("false")}
    if question.type == "choice":
        return dict(question.criteria)
    return {str(level): description for level, description in enumerate(question.criteria)}


def _label_ids(tokenizer: "TokenizersBackend", labels: list[str]) -> list[int]:
    """Up to the first label that is not a single token of its own."""
    found: list[int] = []
    for ids in (tokenizer.encode(label, add_special_tokens=False) for label in labels):
        if len(ids) != 1 or ids[0] in found or ids[0] == tokenizer.unk_token_id:
            break
        found += ids
    return found


def _escaped_tokens(tokenizer: "TokenizersBackend", template: str) -> list[str]:
    """The convention's control tokens, and those such as `<tool_call>` that it would let through."""
    listed, literals = tokenizer.init_kwargs.get("chat_control_tokens"), literal_text(template)

    def is_control(text: str) -> bool:
        return text in literals and not text.isspace() if listed is None else text in listed

    added = tokenizer.added_tokens_decoder.values()
    return control_tokens(tokenizer) + [x.content for x in added if x.special or is_control(x.content)]
