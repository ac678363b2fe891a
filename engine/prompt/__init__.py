"""From a request to token ids."""

from engine.prompt.base import Prompt, PromptWriter
from engine.prompt.prompter import Prompter

__all__ = ["Prompt", "PromptWriter", "Prompter"]
