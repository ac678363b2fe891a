"""A state and one question as the text of a prompt."""

import json
import re
from dataclasses import dataclass, field
from itertools import pairwise
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, TypedDict

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.runtime import Context

from engine.prompt.date import with_fixed_date
from engine.prompt.decision.config import DecisionConfig
from engine.prompt.decision.fences import FORGED, Fences, restore_fences
from engine.prompt.decision.sandbox import limited, render, sandbox
from engine.prompt.template import control_tokens, render_chat

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_STATE = "the state"  # a variable that no template can name
_UNCLOSED = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_JOINT = "\ud802"  # like a fence, no valid text holds it
_TYPE = nodes.Getattr(nodes.Name("question", "load"), "type", "load")


class Listing(TypedDict):
    """A template's `question`. The last three lists run in step."""

    name: str
    type: str
    instructions: Any
    options: list[str]
    labels: list[str]
    descriptions: list[Any]


@dataclass(frozen=True)
class State:
    """A state that is written out as JSON once, however many questions it gets."""

    value: Any
    _written: dict[str, str] = field(default_factory=dict)

    def json(self, *positional: Any, **named: Any) -> str:
        key = repr((positional, named))
        if key not in self._written:
            self._written[key] = _json(self.value, *positional, **named)
        return self._written[key]


class TemplateLayout:
    """The recipe's own template, which writes the whole prompt."""

    def __init__(self, recipe: DecisionConfig, source: str, tokenizer: "TokenizersBackend") -> None:
        self.source, environment = source, sandbox()
        environment.filters["tojson"] = _tojson
        self._fences = Fences(control_tokens(tokenizer))
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = limited(environment, _with_joints(environment.parse(with_fixed_date(source))))
        except TemplateSyntaxError as error:
            raise recipe.refusal(f"line {error.lineno} of the template: {error.message}") from None
        if "questions" in variables:
            raise recipe.refusal("it puts all questions in one prompt, where each would sway the others")
        if missing := {"state", "question"} - variables:
            raise recipe.refusal(f"the template never uses `{max(missing)}`")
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

    def render(self, state: State, question: Listing) -> str:
        variables = {_STATE: state, "state": state.value, "question": question}
        jointed = render(self._template, self._constants | variables)
        text = jointed.replace(_JOINT, "")
        if text != jointed and self._fences.count_outside(text) > self._fences.count_outside(jointed):
            raise TemplateError(FORGED)
        return text


class ChatLayout:
    """The convention's wording for a recipe with no template, as a user's turn."""

    picks_fields = False

    def __init__(self, recipe: DecisionConfig, tokenizer: "TokenizersBackend") -> None:
        if tokenizer.chat_template is None:
            raise recipe.refusal("it has no template, and the model has no chat template either")
        self.source, self._tokenizer = tokenizer.get_chat_template(), tokenizer

    def render(self, state: State, question: Listing) -> str:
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


Layout = TemplateLayout | ChatLayout


def literal_text(source: str) -> str:
    """All that a template spells out, apart from its comments."""
    tree = sandbox().parse(source)
    pieces = [node.data for node in tree.find_all(nodes.TemplateData)]
    pieces += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join(pieces)


def _with_joints(tree: nodes.Template) -> nodes.Template:
    """Mark where the template leaves a tag for other text to finish, as in `</{{ key }}>`."""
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
    return restore_fences(text) if ensure_ascii else text


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)
