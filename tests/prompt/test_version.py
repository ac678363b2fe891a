"""One version is one prompt: the same tokens on any day, and another version for any other tokens."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers.utils import chat_template_utils

from engine.checkpoint.source import ModelSource
from engine.files import ModelFiles
from engine.prompt.decision import DecisionConfig
from engine.schema import Noul, Request
from tests.conftest import SMOL

pytestmark = pytest.mark.hub

DECISION = "{{ state }}\n{{ question.instructions }}{{ eos_token }}"
DATED = "{{ strftime_now('%A %d %B %Y, %d %b, %Y-%m-%d %H:%M') }}\n"
THAI = "น้ำรั่วใต้อ่างล้างจาน"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(
        snapshot_download(SMOL, allow_patterns="*.json"),
        tmp_path / "model",
        ignore=lambda _, names: [name for name in names if not name.startswith("tokenizer")],
    )


def prompter(folder, decision=None):
    if decision:
        (folder.parent / "own.jinja").write_text(decision)
    decision = decision and DecisionConfig.of_user(folder.parent / "own.jinja")
    return ModelFiles(ModelSource("model", Path(folder)), decision, None, False).prompter(4096)


def tokens(prompter, state="It is 12 and wet"):
    prompt = prompter.encode(Request(state=state, questions={"q": Noul(instructions="Wet?")}))
    return prompt.prefix + prompt.suffixes[0]


def edit(path, change):
    stored = json.loads(path.read_bytes())
    change(stored)
    path.write_text(json.dumps(stored))


def in_config(change):
    return lambda folder: edit(folder / "tokenizer_config.json", change)


def in_tokenizer(change):
    return lambda folder: edit(folder / "tokenizer.json", change)


VOCABULARY_EDITS = {
    "a merge is gone": in_tokenizer(lambda t: t["model"]["merges"].remove("i s")),
    "a normaliser": in_tokenizer(lambda t: t.update(normalizer={"type": "Lowercase"})),
    "a BOS": in_tokenizer(
        lambda t: t.update(post_processor={"type": "BertProcessing", "cls": ["a", 0], "sep": ["b", 2]})
    ),
}
TEMPLATE_EDITS = {
    "no config": lambda folder: (folder / "tokenizer_config.json").unlink(),
    "no template": in_config(lambda c: c.pop("chat_template")),
    "another opening": in_config(lambda c: c.update(chat_template="Hi. " + c["chat_template"])),
    "another ending": in_config(lambda c: c.update(chat_template=c["chat_template"] + "Sure.\n")),
    "a template file": lambda folder: (folder / "chat_template.jinja").write_text(
        "{{ messages[-1].content }}\n\n"
    ),
}


@pytest.mark.parametrize(
    ("change", "decision"),
    [
        *((change, None) for change in [*VOCABULARY_EDITS.values(), *TEMPLATE_EDITS.values()]),
        *((change, DECISION) for change in VOCABULARY_EDITS.values()),
        (in_config(lambda c: c.update(eos_token="<|endoftext|>")), DECISION),
    ],
)
def test_whatever_changes_the_tokens_changes_the_version(folder, change, decision):
    before = prompter(folder, decision)
    change(folder)
    assert prompter(folder, decision).version != before.version


def test_a_copy_elsewhere_has_the_same_version(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "elsewhere")
    edit(copy / "tokenizer_config.json", lambda config: config.update(padding_side="left"))
    assert prompter(copy).version == prompter(folder).version


@pytest.mark.parametrize("decision", [None, DATED + DECISION], ids=["chat", "decision"])
def test_a_template_with_a_date_gives_the_same_prompt_on_any_day(folder, decision, monkeypatch):
    edit(folder / "tokenizer_config.json", lambda c: c.update(chat_template=DATED + c["chat_template"]))

    def on(day):
        class Clock:
            now = staticmethod(lambda: day)

        monkeypatch.setattr(chat_template_utils, "datetime", Clock)
        own = prompter(folder, decision)
        return own.version, own.decode(tokens(own)), own.decode(own.raw.chat([("user", "Hi")]))

    first, second = on(datetime(2027, 3, 9, 8, 15)), on(datetime(2031, 11, 30))
    assert first == second
    assert all(text.startswith("Thursday 01 January 2026, 01 Jan, 2026-01-01 12:00\n") for text in first[1:])


def test_text_is_split_by_the_checkpoints_own_rule_and_not_its_class(folder):
    """Qwen3.5's file keeps a combining mark with its letter. Its class, Qwen2's, does not."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((word, _),) = to_bytes.pre_tokenize_str(THAI)
    merges = [(word[2], word[3])]  # the first letter's last byte, and its mark's first
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    words = pre_tokenizers.Split(Regex(r"[\p{L}\p{M}]+|[^\p{L}\p{M}]"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert backend.token_to_id(word[2:4]) in tokens(prompter(folder), THAI)


def test_smollm2s_digits_are_split_as_its_file_says(folder):
    text, written = "Total:   42\n\n7 items", Tokenizer.from_file(str(folder / "tokenizer.json"))
    own = prompter(folder)
    assert own.raw.text(text) == written.encode(text).ids
    assert tokens(own, text) == written.encode(own.decode(tokens(own, text))).ids


def test_truncation_and_padding_saved_in_the_file_are_not_applied(folder):
    expected = prompter(folder).raw.text("word " * 20)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    assert prompter(folder).raw.text("word " * 20) == expected
