"""From a request to token ids: `Prompter` writes the built-in prompt, and `decision` a checkpoint's own."""

from engine.prompt.base import Prompt, PromptWriter
from engine.prompt.prompter import Prompter

__all__ = ["Prompt", "PromptWriter", "Prompter"]
