"""Users' text to token ids, none of them a control token."""

from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer

from engine.errors import TooLongError
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.memo import current_scope
from engine.prompt.tokenizing.seams import split

# Goes before each piece and is then dropped, so that SentencePiece does not take the piece for the start
# of a text and add a space.
ANCHOR = "a"
MEMO_BYTES = 16 << 20
PARALLEL_CHARS = 2048
BATCH_CHARS = 65_536
# Real text takes fewer bytes a token than this. Longer text is counted in windows before it is tokenised.
SUSPECT_BYTES_PER_TOKEN = 8
WINDOW_CHARS = 8192
WINDOW_SLACK_TOKENS = 8  # more than a cut at an arbitrary place adds


class TextEncoder:
    """Tokenises text that starts at a seam. Safe from many threads.

    Recent pieces are remembered for each scope, because questions repeat and conversations grow.
    """

    def __init__(self, tokenizer: Tokenizer, control_tokens: Sequence[str]) -> None:
        # Without the added tokens. `split_special_tokens` would still match those not flagged as special.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._anchor_length = len(self._plain.encode(ANCHOR))
        # A Unigram or word-level model can also match a control token from its own vocabulary.
        self._spellings = {
            control: [token.id for character in text for token in tokenizer.model.tokenize(character)]
            for text in control_tokens
            if (control := tokenizer.model.token_to_id(text)) is not None
        }
        self._memos: dict[str, dict[str, list[int]]] = {}  # by scope
        self._memo_bytes = 0

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """A new list of ids per text. Lazy, so that a caller who has seen too many can stop."""
        for batch in _batches(texts):
            split_texts = [split(text) for text in batch]
            known = self._look_up([piece for pieces in split_texts for piece in pieces])
            for pieces in split_texts:
                ids: list[int] = []
                for piece in pieces:
                    ids += known[piece]
                yield ids

    def refuse_if_huge(self, what: str, texts: Sequence[str], context: int) -> None:
        """Refuse huge texts that are sure to overrun the context. Reads only as much as it takes to know."""
        if sum(len(text.encode()) for text in texts) <= SUSPECT_BYTES_PER_TOKEN * context:
            return
        count = 0
        for text in texts:
            for start in range(0, len(text), WINDOW_CHARS):
                count += len(self._tokenize([text[start : start + WINDOW_CHARS]])[0]) - WINDOW_SLACK_TOKENS
                if count > context:
                    raise TooLongError(
                        f"{what} alone takes more than the model's context, {context:,} tokens."
                    )

    def _look_up(self, pieces: list[str]) -> dict[str, list[int]]:
        scope = current_scope()
        # A memo is only ever added to; another thread may swap in a fresh set of them.
        memo = {} if scope is None else self._memos.setdefault(scope, {})
        for new in _batches({piece for piece in pieces if piece not in memo}):
            for piece, ids in zip(new, self._tokenize(new), strict=True):
                memo[piece] = ids
                self._memo_bytes += 160 + len(piece) + 40 * len(ids)  # as Python objects
            if self._memo_bytes > MEMO_BYTES:
                self._memos, self._memo_bytes = {}, 0
        return memo

    def _tokenize(self, pieces: list[str]) -> list[list[int]]:
        stop_if_abandoned()
        texts = [ANCHOR + piece for piece in pieces]
        # A batch of one runs on this thread; a larger one wakes the tokenizer's thread pool.
        batches = [texts] if sum(map(len, texts)) >= PARALLEL_CHARS else [[text] for text in texts]
        return [
            self._spell_out(encoding.ids[self._anchor_length :])
            for batch in batches
            for encoding in self._plain.encode_batch_fast(batch)
        ]

    def _spell_out(self, ids: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._spellings.get(token, [token])]


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, chars = [], 0
    for text in texts:
        batch.append(text)
        chars += len(text)
        if chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
