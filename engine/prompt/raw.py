"""Prompts that the caller words: a finished text, or the turns of a chat."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jinja2 import TemplateError
from tokenizers import Encoding

from engine.errors import RequestError
from engine.prompt.template import added_bos, control_tokens, render_chat, with_bos
from engine.prompt.tokenizing.encoder import ANCHOR, TextEncoder

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_FIRST_SURROGATE = 0xD800


class RawPrompter:
    """Safe from many threads."""

    def __init__(self, tokenizer: "TokenizersBackend", encoder: TextEncoder, context: int) -> None:
        self._tokenizer, self._encoder, self._context = tokenizer, encoder, context
        self._backend = tokenizer.backend_tokenizer
        self.vocab: int = self._backend.get_vocab_size()  # a model's head may have further, unused rows
        self._bos = added_bos(tokenizer)
        self._anchor = self._tokenize(ANCHOR).ids
        # The unknown token too, because in many vocabularies it doubles as the end of a text.
        controls = filter(None, [*control_tokens(tokenizer), tokenizer.unk_token])
        self._controls = {self._backend.token_to_id(text): text for text in controls}
        # While the template runs, lone surrogates stand in for the users' characters that could open a
        # control token. Valid text has none of its own, so what is left can only be the template's.
        openers = {ord(text[0]) for text in self._controls.values()}
        self._mask = {opener: _FIRST_SURROGATE + index for index, opener in enumerate(openers)}
        self._unmask = {stand_in: opener for opener, stand_in in self._mask.items()}

    def text(self, prompt: str) -> list[int]:
        """Control tokens count here: the caller has applied a template already."""
        return with_bos(self._tokenize(prompt).ids, self._bos)

    def chat(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        """Turns of (role, content). Control tokens come only from the template."""
        masked = self._render(turns)
        text = masked.translate(self._unmask)
        encoding = self._tokenize(text)
        ids: list[int] = []
        run: list[int] = []  # the tokens since the template's last control token, which ended at `since`
        since = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._controls and self._controls[token] in masked[start:end]:
                ids += [*self._as_plain(run, text[since:start]), token]
                run, since = [], end
            else:
                run.append(token)
        return with_bos(ids + self._as_plain(run, text[since:]), self._bos)

    def spell(self, token: int) -> str:
        """A token's text, with the leading space that SentencePiece drops at the start of a text."""
        anchor, both = (
            self._backend.decode(ids, skip_special_tokens=False)
            for ids in (self._anchor, [*self._anchor, token])
        )
        return both.removeprefix(anchor)

    def _render(self, turns: Sequence[tuple[str, str]]) -> str:
        if self._tokenizer.chat_template is None:
            raise RequestError("This model has no chat template; send a plain prompt.")
        self._encoder.refuse_if_huge("The chat", ["".join(content for _, content in turns)], self._context)
        masked = [(role, content.translate(self._mask)) for role, content in turns]
        try:
            return render_chat(self._tokenizer, masked)
        except TemplateError as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}") from None

    def _as_plain(self, ids: list[int], text: str) -> list[int]:
        return ids if self._controls.keys().isdisjoint(ids) else next(self._encoder.encode([text]))

    def _tokenize(self, text: str) -> Encoding:
        self._encoder.refuse_if_huge("The prompt", [text], self._context)
        # As a batch, because `encode` holds the GIL.
        return self._backend.encode_batch([text], add_special_tokens=False)[0]
