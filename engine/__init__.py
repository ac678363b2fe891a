"""forkscore: probabilities for typed questions about a state, from one forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import (
    BusyError,
    EngineError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
    RequestError,
    SettingError,
    TooLongError,
    UnavailableError,
)

__all__ = [
    "BusyError",
    "Choice",
    "Engine",
    "EngineError",
    "ModelError",
    "Noul",
    "NumericalError",
    "OutOfMemoryError",
    "Request",
    "RequestError",
    "Response",
    "Score",
    "SettingError",
    "TooLongError",
    "UnavailableError",
]

if TYPE_CHECKING:
    from engine.core import Engine
    from engine.schema import Choice, Noul, Request, Response, Score
else:
    # Imported on first use, because numpy and pydantic would take most of the time of `--help`.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("engine.core" if name == "Engine" else "engine.schema"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
