"""A policy's thresholds from a calibration. It needs pydantic, so only a policy that names one imports it."""

import math
from pathlib import Path
from typing import Any

from engine.harness.table import require_calibrated
from engine.readout.calibration import Calibration
from engine.receipts.records import source_of
from engine.schema import Noul


class CalibratedThresholds:
    """The calibration file that a policy names."""

    def __init__(self, path: Path) -> None:
        self.path, self._calibration = path, Calibration.load(path)

    def of(self, instructions: str) -> dict[str, float] | None:
        """For each action, the probability of yes from which it applies.

        The calibration's threshold is on the top probability. Only a no that reaches it lets the call
        through, and only a yes that reaches it can deny, so an unsure answer asks.
        """
        sure = self._calibration.threshold(Noul(instructions=instructions))
        if sure is None:
            return None
        return {"deny": max(sure, 0.5), "ask": min(math.nextafter(1 - sure, 1), 0.5)}

    def require(self, decider: str, reply: dict[str, Any]) -> None:
        """Raise unless the server applied this calibration to its reply."""
        require_calibrated(self._calibration, source_of(decider, reply, 0))
