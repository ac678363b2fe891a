"""Prompts that the caller words: a finished text, or the turns of a chat."""

from collections.abc import Sequence

from jinja2 import TemplateError
from tokenizers import Encoding

from engine.errors import RequestError
from engine.prompt.template import added_bos, render_chat, with_bos
from engine.prompt.tokenizing.encoder import ANCHOR, TextEncoder


class RawPrompter:
    """Tokenises prompts for `Engine.next_token_logits` and the completion routes. Thread-safe."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder, self._tokenizer, self._escaper = encoder, encoder.tokenizer, encoder.escaper
        self._backend = self._tokenizer.backend_tokenizer
        self.vocab: int = self._backend.get_vocab_size()  # a model's head may have further, unused rows
        self._bos = added_bos(self._tokenizer)
        self._anchor = self._tokenize(ANCHOR).ids

    def text(self, prompt: str) -> list[int]:
        """Tokenise a prompt with its control tokens, for a caller who has already applied a template."""
        return with_bos(self._tokenize(prompt).ids, self._bos)

    def chat(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        """Render and tokenise (role, content) turns. Control tokens come only from the template."""
        masked, controls = self._render(turns), self._escaper.masked
        text = self._escaper.unmask(masked)
        encoding = self._tokenize(text)
        ids: list[int] = []
        run: list[int] = []  # the tokens since the template's last control token, which ended at `since`
        since = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in controls and controls[token] in masked[start:end]:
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
        self._encoder.refuse_if_huge("The chat", "".join(content for _, content in turns))
        masked = [(role, self._escaper.mask(content)) for role, content in turns]
        try:
            return render_chat(self._tokenizer, masked)
        except TemplateError as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}") from None

    def _as_plain(self, ids: list[int], text: str) -> list[int]:
        return ids if self._escaper.masked.keys().isdisjoint(ids) else next(self._encoder.encode([text]))

    def _tokenize(self, text: str) -> Encoding:
        self._encoder.refuse_if_huge("The prompt", text)
        # As a batch, because `encode` holds the GIL.
        return self._backend.encode_batch([text], add_special_tokens=False)[0]
