"""Rendering a state and one question as the text of a prompt, and checking a template at load."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, TypedDict

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context

from engine.prompt.decision.config import KINDS, DecisionConfig, Kind
from engine.prompt.decision.sandbox import limited, render, sandbox
from engine.prompt.template import leaves_think_open, render_chat, with_fixed_date
from engine.prompt.tokenizing.escaping import Escaper, find_unescaped, restore_tags, unescape
from engine.prompt.wording import as_text

if TYPE_CHECKING:
    from transformers import TokenizersBackend

MARK, SPLIT = "<|mark|>", "<|split|>"  # in a template: where the answer is read, and a forced token boundary
FORGED = "it turns the request's text into a control token"

_MARK = re.compile(re.escape(MARK))
_STATE = "the state"  # a variable that no template can name
_UNCLOSED = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_JOINT = "\ud802"  # a lone surrogate, which no valid text holds
_TYPE = nodes.Getattr(nodes.Name("question", "load"), "type", "load")

# The samples for the load check are digits, which come through any filter.
_EVIDENCE, _INSTRUCTIONS = "20417", "86153"
_STATES = (_EVIDENCE, "", {"text": _EVIDENCE}, [{"role": "user", "content": _EVIDENCE}])


class QuestionVars(TypedDict):
    """A template's `question` variable. The three lists have one item per option."""

    name: str
    type: str
    instructions: Any
    options: list[str]
    labels: list[str]
    descriptions: list[Any]


@dataclass(frozen=True)
class StateVar:
    """A template's `state` variable. It is serialised once, however many questions the request has."""

    value: Any
    _written: dict[str, str] = field(default_factory=dict)

    def json(self, *positional: Any, **named: Any) -> str:
        key = repr((positional, named))
        if key not in self._written:
            self._written[key] = _json(self.value, *positional, **named)
        return self._written[key]


class Renderer(ABC):
    """Renders prompts from the Jinja template `source`."""

    picks_fields = False  # whether the template looks up fields of the state

    def __init__(self, source: str, tokenizer: "TokenizersBackend") -> None:
        self.source, self._tokenizer = source, tokenizer

    @abstractmethod
    def render(self, state: StateVar, question: QuestionVars) -> str:
        """One prompt, from a state and a question whose control tokens are already escaped."""

    @cached_property
    def escaper(self) -> Escaper:
        """Escapes the tokens that transformers does, and those such as `<tool_call>` that it lets through."""
        listed, literals = self._tokenizer.init_kwargs.get("chat_control_tokens"), _literal_text(self.source)

        def is_control(text: str) -> bool:
            return text in literals and not text.isspace() if listed is None else text in listed

        added = self._tokenizer.added_tokens_decoder.values()
        extra = [token.content for token in added if token.special or is_control(token.content)]
        return Escaper(self._tokenizer, [MARK, SPLIT, *extra])


class TemplateRenderer(Renderer):
    """Renders a decision template, which writes the whole prompt."""

    def __init__(self, config: DecisionConfig, source: str, tokenizer: "TokenizersBackend") -> None:
        super().__init__(source, tokenizer)
        environment = sandbox()
        environment.filters["tojson"] = _tojson
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = limited(environment, _with_joints(environment.parse(with_fixed_date(source))))
        except TemplateSyntaxError as error:
            raise config.refusal(f"line {error.lineno} of the template: {error.message}") from None
        if "questions" in variables:
            raise config.refusal("it puts all questions in one prompt, where each would sway the others")
        if missing := {"state", "question"} - variables:
            raise config.refusal(f"the template never uses `{max(missing)}`")
        lookups = [at.node for at in tree.find_all(nodes.Getattr)]
        lookups += [at.node for at in tree.find_all(nodes.Getitem)]
        self.picks_fields = nodes.Name("state", "load") in lookups
        self._constants = tokenizer.special_tokens_map | {
            "messages": [{"role": "user", "content": ""}],
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "enable_thinking": False,
        }

    def render(self, state: StateVar, question: QuestionVars) -> str:
        variables = {_STATE: state, "state": state.value, "question": question}
        jointed = render(self._template, self._constants | variables)
        text = jointed.replace(_JOINT, "")
        if text != jointed and self._controls_in(text) != self._controls_in(jointed):
            raise TemplateError(FORGED)
        return text

    def _controls_in(self, text: str) -> list[str]:
        return [found[0] for found in find_unescaped(self.escaper.pattern, text)]


class ChatRenderer(Renderer):
    """Renders transformers' default wording as a user's turn, for a checkpoint with no decision template."""

    def __init__(self, config: DecisionConfig, tokenizer: "TokenizersBackend") -> None:
        if tokenizer.chat_template is None:
            raise config.refusal("it has no template, and the model has no chat template either")
        super().__init__(tokenizer.get_chat_template(), tokenizer)

    def render(self, state: StateVar, question: QuestionVars) -> str:
        kind, labels = question["type"], question["labels"]
        lines = [_text(question["instructions"])]
        for option, label, description in zip(
            question["options"], labels, map(_text, question["descriptions"]), strict=True
        ):
            if kind == "noul":
                meaning = description or ("" if labels == ["Yes", "No"] else option)
                lines.append(meaning and f"{label}: {meaning}")
            elif kind == "choice":
                lines.append(f"{label}. {option}: {description}" if description else f"{label}. {option}")
            else:
                lines.append(f"{label}. {description}")
        if kind == "noul":
            cue = f"Answer {labels[0]} or {labels[1]} only."
        else:
            sign = "letter" if labels == list(ascii_uppercase[: len(labels)]) else "label"
            thing = "option" if kind == "choice" else "level"
            cue = f"Answer with the {sign} of the {thing} that fits best ({labels[0]} to {labels[-1]}) only."
        evidence = state.value if isinstance(state.value, str) else state.json()
        body = "\n".join(filter(None, lines))
        return render_chat(self._tokenizer, [("user", f"{evidence}\n\n{body}\n{cue}")])


def up_to_answer(text: str, refusal: Callable[[str], Exception]) -> str:
    """The text before MARK, or all of it if it has no MARK. Raises `refusal(reason)` if it has several."""
    marks = find_unescaped(_MARK, text)
    if len(marks) > 1:
        raise refusal(f"the template has more than one {MARK}, which only the checkpoint's own head can read")
    return text[: marks[0].start()] if marks else text


def sample_prompts(renderer: Renderer, config: DecisionConfig) -> list[str]:
    """Render sample requests, and refuse a template whose prompts the next token would not answer.

    A template may reject some of the samples, or all of them if it needs certain fields in the state.
    """
    prompts, failures = [], []
    for state, kind, bare in product(_STATES, KINDS, (False, True)):
        try:
            whole = renderer.render(StateVar(state), _sample(kind, config, bare))
        except SecurityError as error:
            raise config.refusal(f"the sandbox stopped the template: {error}") from None
        except Exception as error:  # a template can raise anything
            failures.append(error)
            continue
        prompt = up_to_answer(whole, config.refusal)
        if _EVIDENCE in whole and _EVIDENCE not in prompt:
            raise config.refusal(
                f"the template writes the state after {MARK}, where the answer cannot see it"
            )
        if leaves_think_open(prompt):
            raise config.refusal("the template leaves <think> open, so the next token is not an answer")
        prompts.append(prompt)
    if not prompts and not renderer.picks_fields:
        raise config.refusal(f"the template fails with {describe(failures[0])}")
    if prompts and not any(_INSTRUCTIONS in prompt for prompt in prompts):
        raise config.refusal("the template never writes `question.instructions` before the answer")
    return prompts


def describe(error: Exception) -> str:
    return unescape(f"{type(error).__name__}: {error}"[:300])


def _sample(kind: Kind, config: DecisionConfig, bare: bool) -> QuestionVars:
    """A sample question. The bare one differs from the other in every way that a caller's questions can."""
    count = 1 if bare and kind != "noul" else 2
    options = {"noul": config.settings.noul_options, "choice": ["up", "down"][-count:], "score": ["0", "1"]}
    return QuestionVars(
        name="bare" if bare else "sample",
        type=kind,
        instructions=None if bare else _INSTRUCTIONS,
        options=options[kind][:count],
        labels=config.labels(kind)[:count],
        descriptions=["only" if kind == "score" else None] * count if bare else ["low", "high"],
    )


def _literal_text(source: str) -> str:
    """All that a template spells out, apart from its comments."""
    tree = sandbox().parse(source)
    pieces = [node.data for node in tree.find_all(nodes.TemplateData)]
    pieces += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join(pieces)


def _with_joints(tree: nodes.Template) -> nodes.Template:
    """Insert _JOINT where the template opens a tag that a request could finish, as in `</{{ key }}>`."""
    for parent in tree.find_all((nodes.Output, nodes.Concat, nodes.Add)):
        for node, following in pairwise([*parent.iter_child_nodes(), None]):
            if isinstance(node, nodes.TemplateData | nodes.Const) and following != _TYPE:
                (name,) = node.fields
                if isinstance(text := getattr(node, name), str) and _UNCLOSED.search(text):
                    setattr(node, name, text + _JOINT)
    return tree


@pass_context
def _tojson(context: Context, value: Any, *positional: Any, **named: Any) -> str:
    state = context[_STATE]
    return state.json(*positional, **named) if value is state.value else _json(value, *positional, **named)


def _json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return restore_tags(text) if ensure_ascii else text


def _text(value: Any) -> str:
    return "" if value is None else as_text(value)
