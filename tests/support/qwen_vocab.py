"""A tokenizer folder with the real Qwen2.5/Qwen3 vocabulary, from the ranks that qwen-agent ships."""

import base64
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

RANKS = "qwen_agent/utils/qwen.tiktoken"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Qwen flags these as not special, so `split_special_tokens` would still match them in a user's text.
ADDED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

# Like the larger hybrids' template: it trims content and thinks unless told not to.
TEMPLATE = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content | trim ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)


def qwen_folder(cache: Path) -> Path:
    """Build the folder under `cache`, such as `request.config.cache.mkdir("qwen")`."""
    ranks = {
        base64.b64decode(token): int(rank)
        for token, rank in map(
            bytes.split, _packaged(cache, "qwen-agent", "0.0.34", RANKS).read_bytes().splitlines()
        )
    }
    backend = Tokenizer(_bpe(ranks))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(cache / "tokenizer")
    return cache / "tokenizer"


def published_template(cache: Path, name: str) -> str:
    """A model's own chat template, as trl ships it. `qwen3_5_think` is Qwen3.5-4B's."""
    return _packaged(cache, "trl", "1.21.0", f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def _packaged(cache: Path, package: str, version: str, file: str) -> Path:
    for installed in distributions(name=package):
        if installed.version == version:
            return Path(installed.locate_file(file))
    target = cache / package
    if not target.exists():
        with TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, package)
            install = ["install", "--quiet", "--no-deps", "--target", draft, f"{package}=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
            with suppress(OSError):  # another test process got there first
                draft.rename(target)
    return target / file


def _bpe(ranks: dict[bytes, int]) -> models.BPE:
    # Byte-level BPE writes each byte as a visible character, moving the others up to U+0100.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    visible = {byte: 0x100 + index for index, byte in enumerate(hidden)}
    vocab = {token.decode("latin-1").translate(visible): rank for token, rank in ranks.items()}
    # tiktoken joins the neighbours whose union ranks lowest, so every split of a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.get)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    return models.BPE(vocab, merges)
