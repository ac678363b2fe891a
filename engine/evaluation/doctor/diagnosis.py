"""The report of `doctor`: its measurements, and the faults and warnings that follow from them."""

from typing import Literal

from pydantic import BaseModel, computed_field

# In float32 the logits must agree. In half precision two right passes round differently, by a few percent.
EXACT_LOGIT, ROUNDED_LOGIT, ROUNDED_PROBABILITY = 1e-3, 1.0, 0.1
LEAST_ACCURACY = 0.75
LEAST_LABEL_MASS = 0.5
MOST_BIAS = 0.25
MOST_MEAN_DRIFT, MOST_WORST_DRIFT = 0.05, 0.25


class MemoryUse(BaseModel):
    """Memory after the probes, in bytes."""

    weights: int
    process: int
    device_free: int
    device_total: int


class Parity(BaseModel):
    """The largest differences between forked and whole prompts, over their labels."""

    prompts: int
    logit: float
    probability: float


class ProbeResults(BaseModel):
    """How well the model answered the probes."""

    questions: int
    accuracy: float
    chance: float
    on_right: float  # the mean probability of the right option
    label_mass: float
    least_label_mass: float
    first_option_bias: float  # in single prompts, before option orders are averaged


class Drift(BaseModel):
    """How far quantisation moves the answers: each question's largest change in a probability."""

    mean: float
    worst: float


class Finding(BaseModel):
    """A failed check. A fault is the engine's, and a warning is about the model."""

    level: Literal["warning", "fault"]
    check: str
    message: str


class DoctorReport(BaseModel):
    """What `doctor` prints. Its fields are the JSON format."""

    version: int = 1
    model: str
    device: str
    precision: str
    kernels: str
    memory: MemoryUse
    parity: Parity
    answers: ProbeResults
    drift: Drift | None = None
    drift_skipped: str | None = None  # why it could not be measured

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        return [
            Finding(level="fault" if check == "parity" else "warning", check=check, message=message)
            for check, message in self._failed_checks().items()
        ]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["ok", "warning", "fault"]:
        return self.findings[0].level if self.findings else "ok"

    def _failed_checks(self) -> dict[str, str]:
        """A message for each check that failed, with the fault first."""
        answers, failed = self.answers, {}
        most = EXACT_LOGIT if self.precision.startswith("float32") else ROUNDED_LOGIT
        if self.parity.logit > most or self.parity.probability > ROUNDED_PROBABILITY:
            failed["parity"] = (
                "Forked and whole prompts disagree by more than rounding explains. "
                "Compare with --dtype float32, --no-tune and --device cpu to find the cause."
            )
        if answers.accuracy < LEAST_ACCURACY:
            failed["accuracy"] = (
                f"The model gets only {answers.accuracy:.0%} of easy questions right, where chance gets "
                f"{answers.chance:.0%}. Use a larger or instruction-tuned one."
            )
        if answers.label_mass < LEAST_LABEL_MASS:
            failed["label_mass"] = (
                f"Only {answers.label_mass:.0%} of the probability lands on the labels, so the model would "
                "rather write something else. It may be a base model, or need another template."
            )
        if abs(answers.first_option_bias) > MOST_BIAS:
            leaning = "favours" if answers.first_option_bias > 0 else "avoids"
            failed["first_option_bias"] = (
                f"The model {leaning} the first option, whatever it says. "
                "Averaging --orders or a calibration lessens that."
            )
        if self.drift and (self.drift.mean > MOST_MEAN_DRIFT or self.drift.worst > MOST_WORST_DRIFT):
            failed["drift"] = (
                f"Quantisation moves probabilities by up to {self.drift.worst:.2f}. "
                "Calibrate the quantised model, and set thresholds on it."
            )
        if self.drift_skipped:
            failed["drift"] = f"Drift from the unquantised model was not measured: {self.drift_skipped}"
        return failed
