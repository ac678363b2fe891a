"""Prompts in transformers' convention for decision models: `decision.json` and `decision_template.jinja`."""

from engine.prompt.decision.config import DecisionConfig
from engine.prompt.decision.prompter import DecisionPrompter

__all__ = ["DecisionConfig", "DecisionPrompter"]
