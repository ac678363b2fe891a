"""A request as a shared prefix and suffixes, in a tuned checkpoint's own words."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from engine.digest import digest
from engine.errors import RequestError
from engine.prompt import wording
from engine.prompt.base import Prompt, PromptBuilder, PromptWriter, full_version
from engine.prompt.decision import rendering
from engine.prompt.decision.config import KINDS, DecisionConfig
from engine.prompt.decision.encoder import RenderedEncoder
from engine.prompt.decision.rendering import ChatRenderer, QuestionVars, Renderer, StateVar, TemplateRenderer
from engine.prompt.listing import option_orders
from engine.prompt.state import UNUSED_CHAR, grown_states
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.escaping import find_unescaped, unescape
from engine.readout.answers import Correction
from engine.schema import Question, Request, Text, option_keys
from engine.tokens import shared_length

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Raise it with any change to the tokens that a config gives: a calibration holds only for its own prompt.
WRITER_VERSION = 2

_SIDE_WORDS = {"yes", "no", "true", "false"}


class DecisionPrompter(PromptWriter):
    """Writes the prompts that transformers' decision pipeline would."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        config: DecisionConfig,
        context: int,
        orders: int | None = None,
        *,
        tokenizer_hash: str = "",
    ) -> None:
        self._orders, self._noul_options = orders or 1, config.settings.noul_options
        self._labels = {kind: config.labels(kind) for kind in KINDS}
        self._label_ids = {kind: _label_ids(tokenizer, labels) for kind, labels in self._labels.items()}
        for kind, given in config.settings.labels.items():
            if given and kind in KINDS and len(self._label_ids[kind]) < 2:
                raise config.refusal(f"the {kind} labels {given[:2]} are not two distinct single tokens")
        self.temperatures: Mapping[str, float] = {
            kind: value for kind, value in sorted(config.settings.temperature.items()) if value != 1
        }

        self._renderer = renderer = (
            ChatRenderer(config, tokenizer)
            if config.template is None
            else TemplateRenderer(config, config.template, tokenizer)
        )
        samples = rendering.sample_prompts(renderer, config)
        super().__init__(renderer.escaper, context)
        self._rendered_encoder = encoder = RenderedEncoder(self._encoder)
        # What the alphabetically first and last samples share, all of them share.
        first, last = min(samples, default=""), max(samples, default="")
        self.preamble = len(encoder.encode(encoder.shared_start(first, last)))
        words = [config.template is None, renderer.source, sorted(tokenizer.special_tokens_map.items())]
        labels = [self._labels, self._label_ids, self._noul_options]
        escaped = renderer.escaper.escaped
        name = digest([WRITER_VERSION, words, escaped, labels, self.temperatures, self._orders])
        self.version = full_version(name, [tokenizer_hash, encoder.encode(first)])

    def _write(self, request: Request, builder: PromptBuilder) -> Prompt:
        prompts = _RequestPrompts(request.state, self._renderer, self._rendered_encoder)
        for name, question in request.questions.items():
            for variables, label_row in self._in_each_order(name, question, prompts):
                stem, rest = prompts.tokens(variables)
                if not (stem or rest):
                    raise RequestError(f"The decision template writes nothing for question {name!r}.")
                builder.add(name, stem, rest, [label_row])
        corrections = [Correction(self.temperatures.get(q.type, 1)) for q in request.questions.values()]
        return builder.build(corrections, prompts.cache_points(variables, builder.prefix))

    def _in_each_order(
        self, name: str, question: Question, prompts: "_RequestPrompts"
    ) -> Iterable[tuple[QuestionVars, list[int]]]:
        """For each order of the options: the template's variables, and the labels in the question's order."""
        kind = question.type
        names = ["true", "false"] if kind == "noul" else option_keys(question)
        described = dict(zip(names, wording.descriptions(question), strict=True))
        labels, label_ids, count = self._labels[kind], self._label_ids[kind], len(described)
        if count > len(label_ids):
            raise RequestError(
                f"Question {name!r} has {count} options, and this model's decision prompt has distinct "
                f"one-token {kind} labels for only {len(label_ids)}."
            )
        keys = self._noul_options if kind == "noul" else names
        # When options are reordered, a label such as Yes moves with its option, and a letter stays in place.
        named = kind == "noul" and {label.strip().lower() for label in labels[:2]} <= _SIDE_WORDS
        lettered = kind != "noul" or labels[:2] in (["A", "B"], self._labels["choice"][:2])

        def ordered(order: Sequence[int]) -> tuple[QuestionVars, list[int]]:
            label_at = {keys[at]: at if named else place for place, at in enumerate(order)}
            variables = QuestionVars(
                name=name,
                type=kind,
                instructions=question.instructions,
                options=keys if kind == "score" else list(label_at),
                labels=[labels[at] for at in label_at.values()],
                descriptions=[described[key] for key in label_at],
            )
            return variables, [label_ids[label_at[key]] for key in described]

        first = ordered(range(count))
        if self._orders > 1 and (named or lettered) and prompts.lists_options(first[0]):
            return map(ordered, sorted(option_orders(kind, count, self._orders)))  # the given one first
        return [first]


class _RequestPrompts:
    """Renders the prompts for one state, and tokenises what they share once.

    A template can write anything anywhere, so what prompts share is found by rendering: with other words in
    the question, to see where the question starts, and with a longer state, to see where a chat grows.
    """

    def __init__(self, state: Text, renderer: Renderer, encoder: RenderedEncoder) -> None:
        self._renderer, self._escaper, self._encoder = renderer, renderer.escaper, encoder
        self._state = StateVar(self._escaper.escape(state))
        redacted = self._escaper.redact(self._state.value)
        self._redacted_state = self._state if redacted == self._state.value else StateVar(redacted)
        # Each stem (the text before a question) and its tokens. There are several if, say, the question's
        # type comes before the state.
        self._stems: dict[str, list[int]] = {}

    def tokens(self, given: QuestionVars) -> tuple[list[int], list[int]]:
        """A prompt's stem and the rest of it. Other prompts share the stem, so it must not be modified."""
        question, encoder = self._escaper.escape(given), self._encoder
        whole = self._render(self._state, question)
        text = rendering.up_to_answer(whole, partial(_refusal, question))
        fitting = (stem for stem in self._stems if text.startswith(stem) and encoder.can_cut(text, len(stem)))
        stem = next(fitting, None)
        self._refuse_forgery(whole, question, max(len(stem or "") - encoder.reach, 0))
        if stem is None:
            stem = self._shared(text, self._state, _reworded(question))
            encoder.text_encoder.refuse_if_huge("The state", unescape(stem))
            self._stems[stem] = encoder.encode(stem)
        encoder.text_encoder.refuse_if_huge(f"Question {given['name']!r}", unescape(text[len(stem) :]))
        return self._stems[stem], encoder.encode(text, len(stem))

    def cache_points(self, given: QuestionVars, prefix: list[int]) -> list[int]:
        """The lengths of `prefix` at which a longer state, or a longer large field, would diverge."""
        question = self._escaper.escape(given)
        text = rendering.up_to_answer(self._render(self._state, question), partial(_refusal, question))
        kept = (self._shared(text, StateVar(later), question) for later in grown_states(self._state.value))
        return sorted({shared_length(prefix, self._encoder.encode(part)) for part in kept} - {0, len(prefix)})

    def lists_options(self, given: QuestionVars) -> bool:
        """Whether the prompt says which option is where. If not, the labels mean the same in any order."""
        question = _reworded(self._escaper.escape(given))
        key = "descriptions" if given["type"] == "score" else "options"
        reverse = cast(QuestionVars, question | {key: cast(Any, question)[key][::-1]})
        with suppress(RequestError):
            return isinstance(self._renderer, ChatRenderer) or (
                self._render(self._state, question) != self._render(self._state, reverse)
            )
        return False

    def _render(self, state: StateVar, question: QuestionVars) -> str:
        stop_if_abandoned()
        try:
            return self._renderer.render(state, question)
        except Exception as error:  # a template can raise anything
            reason = f"the decision template fails with {rendering.describe(error)}"
            raise _refusal(question, reason) from None

    def _shared(self, text: str, state: StateVar, question: QuestionVars) -> str:
        """The part of `text`, up to a cut, that another prompt also starts with."""
        with suppress(RequestError):  # the other prompt is made up, so the template may refuse it
            return self._encoder.shared_start(text, self._render(state, question))
        return ""

    def _refuse_forgery(self, text: str, question: QuestionVars, start: int) -> None:
        """Refuse a prompt whose template has joined or changed users' text into a control token."""
        redacted = self._escaper.redact(question)
        if self._redacted_state is self._state and redacted == question:
            return
        harmless = self._render(self._redacted_state, redacted)
        start = start if len(harmless) == len(text) else 0
        controls = self._escaper.pattern
        if len(find_unescaped(controls, text, start)) > len(find_unescaped(controls, harmless, start)):
            raise _refusal(question, f"the decision template fails, as {rendering.FORGED}")


def _refusal(question: QuestionVars, reason: str) -> RequestError:
    return RequestError(f"Cannot ask question {unescape(question['name'])!r}: {reason}.")


def _reworded(question: QuestionVars) -> QuestionVars:
    """A question of the same shape, with none of the caller's words."""
    others = [f"{UNUSED_CHAR}{at}" for at in range(len(question["options"]))]
    options = others if question["type"] == "choice" else question["options"]
    return question | {
        "name": UNUSED_CHAR,
        "instructions": UNUSED_CHAR,
        "options": options,
        "descriptions": others,
    }


def _label_ids(tokenizer: "TokenizersBackend", labels: list[str]) -> list[int]:
    """The labels' token ids, up to the first label that is not one distinct token."""
    found: list[int] = []
    for ids in (tokenizer.encode(label, add_special_tokens=False) for label in labels):
        if len(ids) != 1 or ids[0] in found or ids[0] == tokenizer.unk_token_id:
            break
        found += ids
    return found
