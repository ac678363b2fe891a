"""A request as a shared prefix and suffixes, in a tuned checkpoint's own words."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from engine.digest import digest
from engine.errors import RequestError
from engine.prompt import wording
from engine.prompt.base import PromptWriter, full_version
from engine.prompt.builder import Prompt, PromptBuilder
from engine.prompt.decision.config import KINDS, DecisionConfig
from engine.prompt.decision.encoder import RenderedEncoder
from engine.prompt.decision.rendering import ChatRenderer, QuestionVars, TemplateRenderer, sample_prompts
from engine.prompt.decision.sharing import RequestPrompts, shared_chars
from engine.prompt.orders import option_orders
from engine.readout.answers import Correction
from engine.schema import Question, Request, option_keys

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
        samples = sample_prompts(renderer, config)
        super().__init__(tokenizer, renderer.escaper, context)
        self._rendered_encoder = encoder = RenderedEncoder(tokenizer, renderer.escaper, self._encoder)
        # What the alphabetically first and last samples share, all of them share.
        first, last = min(samples, default=""), max(samples, default="")
        self.preamble = len(encoder.encode(first[: encoder.last_cut(first, shared_chars(first, last))]))
        words = [config.template is None, renderer.source, sorted(tokenizer.special_tokens_map.items())]
        labels = [self._labels, self._label_ids, self._noul_options]
        escaped = renderer.escaper.escaped
        name = digest([WRITER_VERSION, words, escaped, labels, self.temperatures, self._orders])
        self.version = full_version(name, [tokenizer_hash, encoder.encode(first)])

    def _write(self, request: Request, builder: PromptBuilder) -> Prompt:
        prompts = RequestPrompts(request.state, self._renderer, self._rendered_encoder, self._encoder)
        for name, question in request.questions.items():
            for variables, label_row in self._in_each_order(name, question, prompts):
                stem, rest = prompts.tokens(variables)
                if not (stem or rest):
                    raise RequestError(f"The decision template writes nothing for question {name!r}.")
                builder.add(name, stem, rest, [label_row])
        corrections = [Correction(self.temperatures.get(q.type, 1)) for q in request.questions.values()]
        return builder.build(corrections, prompts.cache_points(variables, builder.prefix))

    def _in_each_order(
        self, name: str, question: Question, prompts: RequestPrompts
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


def _label_ids(tokenizer: "TokenizersBackend", labels: list[str]) -> list[int]:
    """The labels' token ids, up to the first label that is not one distinct token."""
    found: list[int] = []
    for ids in (tokenizer.encode(label, add_special_tokens=False) for label in labels):
        if len(ids) != 1 or ids[0] in found or ids[0] == tokenizer.unk_token_id:
            break
        found += ids
    return found
