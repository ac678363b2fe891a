"""Decisions in an agent loop: deciders, gates and receipts."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Calibration",
    "Cascade",
    "Decider",
    "Gate",
    "Receipts",
    "Recorded",
    "Verdict",
    "add_labels",
    "open_decider",
    "read_decisions",
]

if TYPE_CHECKING:
    from engine.deciders.decider import Decider, open_decider
    from engine.harness.cascade import Cascade
    from engine.harness.gate import Gate, Verdict
    from engine.readout.calibration import Calibration
    from engine.receipts.labels import add_labels
    from engine.receipts.recorded import Recorded
    from engine.receipts.records import Receipts, read_decisions
else:
    _MODULES = {
        "Calibration": "..readout.calibration",
        "Cascade": ".cascade",
        "Decider": "..deciders.decider",
        "Gate": ".gate",
        "Receipts": "..receipts.records",
        "Recorded": "..receipts.recorded",
        "Verdict": ".gate",
        "add_labels": "..receipts.labels",
        "open_decider": "..deciders.decider",
        "read_decisions": "..receipts.records",
    }

    # On first use, because the hook starts afresh for every tool call and needs few of them.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
