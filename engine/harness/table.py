"""Thresholds, and the table that maps one question's probabilities to the user's actions."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from engine.errors import SettingError
from engine.readout.calibration import Calibration
from engine.schema import Question, Setup, option_keys
from engine.schema.prompt_choices import choices_named

Threshold = float | Calibration  # a probability, or the one that a calibration found for the question
Option = str | int
Row = tuple[Option | tuple[Option, ...], Threshold, str]
"""(option, threshold, action). The probabilities of several options are added."""


class Rule(NamedTuple):
    """A checked row, with its threshold as a number."""

    options: frozenset[str]
    threshold: float
    action: str
    calibration: Calibration | None

    def met(self, probabilities: Mapping[str, float]) -> bool:
        """Whether the summed probability of the rule's options reaches its threshold."""
        chance = math.fsum(probabilities[option] for option in self.options)
        # A calibration's bound is on the top answer, and its threshold may be below one half.
        return chance >= self.threshold and (not self.calibration or chance == max(probabilities.values()))


class ActionTable:
    """A gate's rows, in order. A row that is invalid or can never be reached is refused."""

    def __init__(self, question: Question, rows: Iterable[Row]) -> None:
        self.rules: list[Rule] = []
        for row in rows:
            rule = _rule(question, row)
            for earlier in self.rules:
                if _hides(earlier, rule):
                    raise SettingError(f"the row {row!r} is never reached; put the higher threshold first")
            self.rules.append(rule)
        if not self.rules:
            raise SettingError("the table has no rows")

    def match(self, probabilities: Mapping[str, float], source: Mapping[str, Any]) -> Rule | None:
        """The first row that is met."""
        for rule in self.rules:
            if rule.calibration:
                require_calibrated(rule.calibration, source)
        return next((rule for rule in self.rules if rule.met(probabilities)), None)

    def missed(self, probabilities: Mapping[str, float]) -> float | None:
        """The lowest threshold that would have let the likeliest option act."""
        top = max(probabilities, key=probabilities.__getitem__)
        return min((rule.threshold for rule in self.rules if top in rule.options), default=None)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_threshold(threshold: Threshold) -> None:
    if not isinstance(threshold, Calibration) and not (is_number(threshold) and 0 <= threshold <= 1):
        raise SettingError(f"a threshold is a probability from 0 to 1 or a Calibration, not {threshold!r}")


def require_calibrated(calibration: Calibration, source: Mapping[str, Any]) -> None:
    """Raise unless `source` applied this calibration, whose thresholds hold for no other probabilities."""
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
    calibration.require(setup)  # the digest alone is not enough: two models can have the same fit


def check_action(action: object, what: str) -> None:
    if not (isinstance(action, str) and action):
        raise SettingError(f"{what} must be the name of an action, not {action!r}")


def _rule(question: Question, row: Row) -> Rule:
    if not isinstance(row, tuple | list) or len(row) != 3:
        raise SettingError(f"a row of the table is (option, threshold, action), not {row!r}")
    named, threshold, action = row
    options = frozenset(map(str, named if isinstance(named, tuple | list) else [named]))
    known = option_keys(question)
    if not options or not options.issubset(known):
        raise SettingError(f"{named!r} is not an option of the question, which has {', '.join(known)}")
    check_threshold(threshold)
    check_action(action, "the last item of a row")
    if not isinstance(threshold, Calibration):
        return Rule(options, threshold, action, None)
    if len(options) > 1:
        raise SettingError(f"a calibration's threshold is for one option, not for the sum of {named!r}")
    if (least := threshold.threshold(question)) is None:
        raise SettingError(
            "the calibration has no threshold for this question: its wording differs, "
            "or its labels were too few or too often wrong"
        )
    return Rule(options, least, action, threshold)


def _hides(earlier: Rule, later: Rule) -> bool:
    """Whether `later` is unreachable. Calibrated rows are exempt, so that a new fit breaks no table."""
    if earlier.calibration or later.calibration:
        return False
    return earlier.options >= later.options and earlier.threshold <= later.threshold
