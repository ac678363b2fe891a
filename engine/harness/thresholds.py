"""How sure an answer must be: a probability, or what a calibration found for the question."""

from collections.abc import Mapping
from typing import Any

from engine.errors import SettingError
from engine.readout.calibration import Calibration
from engine.schema import Setup
from engine.schema.prompt_choices import choices_named

Threshold = float | Calibration


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_threshold(threshold: Threshold) -> None:
    if not isinstance(threshold, Calibration) and not (is_number(threshold) and 0 <= threshold <= 1):
        raise SettingError(f"a threshold is a probability from 0 to 1 or a Calibration, not {threshold!r}")


def require_calibrated(calibration: Calibration, source: Mapping[str, Any]) -> None:
    """A calibration's thresholds say nothing of probabilities that it did not adjust."""
    if source["calibration"] not in calibration.by_digest or not source["setup"]:
        raise SettingError(
            f"the threshold comes from a calibration that {source['decider']} did not apply; "
            "load the model with that calibration"
        )
    setup = Setup(**source["setup"])
    # The decider names its setup in today's form, and matched an older file to it when it loaded the file.
    older_choices = calibration.prompt not in (None, choices_named(setup.prompt))
    if older_choices or setup.prompt.rpartition("/")[0] == calibration.setup.prompt:
        setup = calibration.setup.model_copy(update={"precision": setup.precision})
    calibration.require(setup)  # two models' corrections can be the same, such as none
