"""forkscore: probabilities for typed questions about a state, from one forward pass."""

from engine.core import Engine
from engine.errors import EngineError, ModelError, NumericalError, RequestError, TooLongError
from engine.schema import Choice, Noul, Request, Response, Score

__all__ = [
    "Choice",
    "Engine",
    "EngineError",
    "ModelError",
    "Noul",
    "NumericalError",
    "Request",
    "RequestError",
    "Response",
    "Score",
    "TooLongError",
]
