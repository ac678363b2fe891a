"""Decisions in an agent loop: deciders, gates and receipts."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.deciders.decider import Decider as Decider
    from engine.deciders.decider import open_decider as open_decider
    from engine.harness.cascade import Cascade as Cascade
    from engine.harness.gate import Gate as Gate
    from engine.harness.gate import Verdict as Verdict
    from engine.readout.calibration import Calibration as Calibration
    from engine.receipts.labels import add_labels as add_labels
    from engine.receipts.recorded import Recorded as Recorded
    from engine.receipts.records import Receipts as Receipts
    from engine.receipts.records import read_decisions as read_decisions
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
    __all__ = list(_MODULES)

    # Imported on first use, because the hook starts afresh for every tool call and needs few of them.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
