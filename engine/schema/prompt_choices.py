"""The choices that shape the built-in prompt, as data. A calibration records those that it was fitted under.

They cover how a question is written and read. The text around the state is the same under all of them, so
questions written under different choices still share a request's prefix.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class PromptChoices(BaseModel):
    """One version of the built-in prompt. Calibration files store these fields by name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: int  # a setup's `prompt` starts with it
    cue: str  # opens the reply to a lettered list
    yes_no_cue: str  # opens the reply to a yes/no question; if empty, Yes and No are a lettered list
    read_names: bool  # whether the first word of each key is read beside its letter
    letter_keys_are_labels: bool  # whether the key `B` has the label B in every order
    catch_all_bias: float  # the most that a key such as `other` gains; unless 0, that key is listed last
    score_orders: Annotated[int, Field(ge=1, le=2)]
    score_temperature: Annotated[float, Field(gt=0)]


# A change to the prompt is a new entry, with a new version. Logged answers name their choices by that alone.
_VERSIONS = (
    PromptChoices(
        version=2,
        cue="The answer is",
        yes_no_cue="",
        read_names=True,
        letter_keys_are_labels=False,
        catch_all_bias=0.0,
        score_orders=1,
        score_temperature=1.0,
    ),
    PromptChoices(
        version=3,
        cue="The answer is",
        yes_no_cue="Answer:",
        read_names=False,
        letter_keys_are_labels=True,
        catch_all_bias=1.5,
        score_orders=2,
        score_temperature=2.0,
    ),
)
DEFAULT_CHOICES = _VERSIONS[-1]


def choices_named(prompt: str) -> PromptChoices | None:
    """The choices that a setup's `prompt` names. None for a checkpoint's own prompt, or a later release's."""
    return next((choices for choices in _VERSIONS if prompt.startswith(f"{choices.version}/")), None)
