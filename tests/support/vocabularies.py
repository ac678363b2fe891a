"""Small tokenizers of each kind."""

from string import ascii_letters, ascii_uppercase

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

INST = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ raise_exception('No system turns') }}{% endif %}"
    "[INST] {{ turn.content }} [/INST]{% endfor %}"
)
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def save(folder, backend, template, adds_bos=True):
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def sentencepiece():
    """Like Llama 2's: a space goes before every text, and both `A` and `▁A` are tokens."""
    merges = [("▁", "▁"), *(("▁", letter) for letter in ascii_letters)]
    merges += [("▁" + first, second) for first in ascii_uppercase[:12] for second in ascii_uppercase[::-1]]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ascii_letters]
    vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return backend


def single_bytes():
    vocab = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def unigram():
    """Its model matches `<s>` and `</s>` even without the added tokens."""
    pieces = ["<s>", "</s>", "\n", *map(chr, range(32, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    backend.decoder = decoders.Fuse()
    return backend


def chatml():
    """A tokenizer of single bytes with SmolLM2's special tokens, and some of Qwen's that are not special."""
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": "<|endoftext|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=single_bytes(), chat_template=CHATML, **special)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    return tokenizer
