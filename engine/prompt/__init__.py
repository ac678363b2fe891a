"""From a request to token ids."""

from engine.prompt.prompter import Prompt, Prompter
from engine.prompt.wording import PROMPT_VERSION

__all__ = ["PROMPT_VERSION", "Prompt", "Prompter"]
