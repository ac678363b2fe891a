"""What the built-in prompt and a checkpoint's own prompt have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.digest import digest
from engine.options import MAX_REQUEST_TOKENS
from engine.prompt.builder import Prompt, PromptBuilder
from engine.prompt.raw import RawPrompter
from engine.prompt.state import opening
from engine.prompt.tokenizing.encoder import SUSPECT_BYTES_PER_TOKEN, TextEncoder, memo_scope
from engine.prompt.tokenizing.escaping import Escaper
from engine.schema import Request

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class PromptWriter(ABC):
    """Turns requests into token ids for one model. Thread-safe."""

    version: str  # changes with anything that changes the prompts or the way they are read
    preamble: int  # the number of tokens that every prompt starts with

    def __init__(self, tokenizer: "TokenizersBackend", escaper: Escaper, context: int) -> None:
        self.context, self._tokenizer = context, tokenizer
        self._encoder = TextEncoder(escaper, context)
        self.raw = RawPrompter(tokenizer, escaper, self._encoder)

    def encode(self, request: Request, max_tokens: int = MAX_REQUEST_TOKENS, *, scope: str = "") -> Prompt:
        """Tokenise a request. Calls in different scopes share no memoised text.

        Raises TooLongError as soon as one prompt is over the context, or the tree is over `max_tokens`.
        """
        with memo_scope(scope):
            # Serialising a huge state takes several copies of it, and its opening is usually proof enough.
            start = opening(request.state, 2 * SUSPECT_BYTES_PER_TOKEN * self.context)
            self._encoder.refuse_if_huge("The state", start)
            return self._write(request, PromptBuilder(self.context, max_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        """The text that the model reads, control tokens included."""
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    @abstractmethod
    def _write(self, request: Request, builder: PromptBuilder) -> Prompt:
        """Add every question's prompts to `builder`, and build the result."""


def full_version(name: str, tokens: object) -> str:
    """A prompt's version: its name, and a hash of everything else that decides its tokens."""
    return f"{name}/{digest(tokens)[:12]}"


def version_name(version: str) -> str:
    """The version without that hash."""
    return re.sub(r"/[0-9a-f]{12}$", "", version)
