"""Prompts for a calibrated model: each fitted question is written as it was when it was fitted."""

from collections.abc import Callable

from engine.prompt.base import PromptWriter, version_name
from engine.prompt.prompter import Prompter
from engine.readout.calibration import Calibration
from engine.schema import Setup
from engine.schema.prompt_choices import DEFAULT_CHOICES


class CalibratedPrompts:
    """A calibration, and the prompter to use with it."""

    def __init__(self, prompter: PromptWriter, calibration: Calibration) -> None:
        self.prompter, self.calibration = prompter, calibration
        self._fitted_version = prompter.version  # of the prompt that its fitted questions get
        choices = calibration.prompt
        if isinstance(prompter, Prompter) and choices and choices != DEFAULT_CHOICES:
            self.prompter, self._fitted_version = prompter.with_choices(choices, calibration.applies_to)

    def require(self, setup: Setup, sampled_revision: Callable[[], str]) -> None:
        """Raise SettingError unless the calibration was fitted on this model, precision and prompt.

        sampled_revision: the weights' fingerprint in the form that release 0.1.0 recorded.
        """
        revision, prompt, recorded = setup.revision, self._fitted_version, self.calibration.setup.prompt
        if version_name(recorded) == recorded:  # from 0.1.0, which did not hash the tokenizer
            revision, prompt = sampled_revision(), version_name(prompt)
        self.calibration.require(Setup(revision=revision, precision=setup.precision, prompt=prompt))
