"""Tiny checkpoints with a tokenizer of bytes, and the files that make one a tuned checkpoint or a LoRA."""

import json
import shutil

import pytest
import torch

from bench.harness.shapes import random_model, shape_config
from engine.schema import Request
from tests.support.models import HYBRID, TINY
from tests.support.vocabularies import INST, save, single_bytes

TEMPLATE = """{{ bos_token }}Decide.
{{ state | tojson }}<|split|>
{{ question.instructions }}
{% for option in question.options %}
{{ question.labels[loop.index0] }}: {{ option }} {{ question.descriptions[loop.index0] or "" }}
{% endfor %}
Answer:<|mark|>"""
SETTINGS = {
    "labels": {"noul": ["N", "Y"], "score": list("0123456789")},
    "noul_options": ["false", "true"],
    "temperature": {"noul": 0.5, "choice": 2},
}
TUNED = {"decision.json": SETTINGS, "decision_template.jinja": TEMPLATE}
LORA = {
    "adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "org/base"},
    "adapter_model.safetensors": "",
}
QUESTIONS = {
    "wet": {"type": "noul", "instructions": "Is it wet?</s>"},
    "who": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"pipes": "Taps", "roof": None, "gas": None},
    },
    "how": {"type": "score", "instructions": "How bad?", "criteria": ["mild", "bad", "awful"]},
}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def under(subfolder, files):
    return {f"{subfolder}/{name}": content for name, content in files.items()}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {}
    for shape, changes in [("SmolLM2-135M", {}), ("Qwen3.5-4B", HYBRID)]:
        folder = save(tmp_path_factory.mktemp("base"), single_bytes(), INST)
        model = random_model(
            shape_config(shape, **TINY | changes | {"vocab_size": 260}), "cpu", torch.float32
        )
        model.save_pretrained(folder)
        folders["hybrid" if changes else "llama"] = folder
    return folders


@pytest.fixture
def base(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["llama"], tmp_path / "base")


def weights_among(fetched):
    return {path for path in fetched if not path.endswith((".json", ".jinja"))}


def text_of(prompter):
    prompt = prompter.encode(Request(state="Rain", questions={"q": QUESTIONS["who"]}))
    return prompter.decode(prompt.prefix + prompt.suffixes[0])
