"""Trying a layout at load, to refuse one whose prompts the next token does not answer."""

from itertools import product

from jinja2.exceptions import SecurityError

from engine.prompt.decision.config import KINDS, DecisionConfig
from engine.prompt.decision.fences import MARK, offsets, without_fences
from engine.prompt.decision.layout import Layout, Listing, State

MANY_MARKS = f"the template has more than one {MARK}, which only the checkpoint's own head can read"

# Digits, which come through any filter.
_EVIDENCE, _INSTRUCTIONS = "20417", "86153"
_STATES = (_EVIDENCE, "", {"text": _EVIDENCE}, [{"role": "user", "content": _EVIDENCE}])


def sample_prompts(layout: Layout, recipe: DecisionConfig) -> list[str]:
    """A template may turn some questions and states away. One that needs certain fields gives none."""
    prompts, failures = [], []
    for state, kind, bare in product(_STATES, KINDS, (False, True)):
        try:
            whole = layout.render(State(state), _sample(kind, recipe, bare))
        except SecurityError as error:
            raise recipe.refusal(f"the sandbox stopped the template: {error}") from None
        except Exception as error:  # a template can raise anything
            failures.append(error)
            continue
        end, *later_marks = offsets(MARK, whole) or [len(whole)]
        prompt = whole[:end]
        if later_marks:
            raise recipe.refusal(MANY_MARKS)
        if _EVIDENCE in whole and _EVIDENCE not in prompt:
            raise recipe.refusal(
                f"the template writes the state after {MARK}, where the answer cannot see it"
            )
        if prompt.rfind("<think>") > prompt.rfind("</think>"):
            raise recipe.refusal("the template leaves <think> open, so the next token is not an answer")
        prompts.append(prompt)
    if not prompts and not layout.picks_fields:
        raise recipe.refusal(f"the template fails with {describe(failures[0])}")
    if prompts and not any(_INSTRUCTIONS in prompt for prompt in prompts):
        raise recipe.refusal("the template never writes `question.instructions` before the answer")
    return prompts


def describe(error: Exception) -> str:
    return without_fences(f"{type(error).__name__}: {error}"[:300])


def _sample(kind: str, recipe: DecisionConfig, bare: bool) -> Listing:
    """The bare one differs from the other wherever a caller's questions can."""
    count = 1 if bare and kind != "noul" else 2
    options = {"noul": recipe.settings.noul_options, "choice": ["up", "down"][-count:], "score": ["0", "1"]}
    return Listing(
        name="bare" if bare else "sample",
        type=kind,
        instructions=None if bare else _INSTRUCTIONS,
        options=options[kind][:count],
        labels=recipe.labels(kind)[:count],
        descriptions=["only" if kind == "score" else None] * count if bare else ["low", "high"],
    )
