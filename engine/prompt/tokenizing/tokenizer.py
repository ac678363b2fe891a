"""Reading a model's tokenizer."""

import json
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer
from tokenizers.models import BPE, Unigram

from engine.errors import ModelError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_FILE, _CONFIG = "tokenizer.json", "tokenizer_config.json"
# What transformers builds a tokenizer from when there is no tokenizer.json.
_OTHER_FORMS = ("*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt", _CONFIG)


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder has any tokenizer file."""
    return any(folder.glob("tokenizer*"))


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> "TokenizersBackend":
    """The checkpoint's tokenizer.json as it is written.

    `AutoTokenizer` takes only the vocabulary from that file, and splits text by the rules of a Python class.
    Those are wrong for SmolLM2's digits, and in transformers 5.17 for Qwen3.5's combining marks.
    """
    from transformers import AutoTokenizer, TokenizersBackend  # slow, and it imports torch

    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer files.")
    try:
        loader = TokenizersBackend if (folder / _FILE).exists() and not _has_code(folder) else AutoTokenizer
        tokenizer = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises the bare class for a damaged file
        raise ModelError(f"Cannot read the tokenizer in {folder}: {error}") from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise ModelError(f"The tokenizer in {folder} is not supported: it has no tokenizer.json form.")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # a file saved during training can ask for either
    backend.no_padding()
    if isinstance(backend.model, BPE | Unigram):
        _drop_word_cache(backend)
    return tokenizer


def tokenizer_hash(folder: Path) -> str:
    """A hash of the files that decide how text is split into tokens."""
    forms = (_FILE,) if (folder / _FILE).exists() else _OTHER_FORMS
    hashed = sha256()
    for path in sorted(path for form in forms for path in folder.glob(form)):
        hashed.update(path.read_bytes())
    return hashed.hexdigest()


def _drop_word_cache(backend: Tokenizer) -> None:
    """Turn off the tokenizer's word cache: scopes would share it, and could time it to learn others' text."""
    from engine_kernels.private import try_private

    is_bpe = isinstance(backend.model, BPE)
    instead = "the model is rebuilt without a cache" if is_bpe else "all scopes share its cache of words"
    fault = try_private("tokenizers' _resize_cache", lambda: backend.model._resize_cache(0), instead=instead)
    if fault and is_bpe:
        saved = json.loads(backend.to_str())["model"]
        options = {name: value for name, value in saved.items() if name != "type" and value is not None}
        options["merges"] = list(map(tuple, saved["merges"]))
        backend.model = BPE(**options, cache_capacity=0)


def _has_code(folder: Path) -> bool:
    return (folder / _CONFIG).exists() and "auto_map" in json.loads((folder / _CONFIG).read_bytes())
