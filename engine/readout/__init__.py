"""From label logits to answers."""

from engine.readout.answers import read_answers

__all__ = ["read_answers"]
