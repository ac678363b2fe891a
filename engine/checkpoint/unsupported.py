"""Refusing tuned checkpoints that would load and run, but whose answers are not their label logits.

Each is recognised by its small files and the names of the others, before anything large is downloaded.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from engine.checkpoint.hub import Repo
from engine.errors import ModelError

_HEAD_FILES = (
    "head.safetensors",
    "head.pt",
    "head.bin",
    "readout.safetensors",
    "readout.json",
    "joint_head.safetensors",
    "joint_head_config.json",
    "judge_config.json",
    "strands_decider_config.json",
)
_JOINT_FILES = ("joint_config.json", "joint_head_config.json")
_PROMPT_FILES = ("serve_config.json", "decider_config.json")  # prompts for other runtimes
_LANGUAGE_MODEL = re.compile("CausalLM|ConditionalGeneration|LMHead")
_TASK_HEAD = re.compile(r"For[A-Z]")
_ABOUT_ATTENTION = re.compile("attention|attn|mask")
_BOTH_WAYS = re.compile("non.?causal|bidir|two.?way", re.IGNORECASE)


def refuse_unreadable(
    repo: Repo, adapter_settings: dict[str, Any], *, has_prompt: bool, has_template: bool = False
) -> None:
    """Raise if the checkpoint needs a head, an attention mask or a prompt that this engine lacks.

    has_prompt: whether it comes with a prompt in transformers' convention.
    has_template: whether the user gave a prompt, which then takes the place of the checkpoint's.
    """
    config, readout = repo.read_json("config.json"), repo.read_json("decision_config.json")
    others = map(repo.read_json, ("decision.json", "readout.json", *_PROMPT_FILES))
    levels = [config, readout, adapter_settings, *others]
    signs = {
        "needs its own head": _own_head_signs(repo, config, readout, adapter_settings, has_prompt),
        "needs bidirectional attention": (sign for level in levels for sign in bidirectional_signs(level)),
        "puts all questions in one prompt": filter(repo.has, _JOINT_FILES),
    }
    if reasons := [f"{fault} ({sign})" for fault, found in signs.items() if (sign := next(found, None))]:
        raise ModelError(
            f"{repo.name} {' and '.join(reasons)}. This engine reads a causal language model's next token, "
            "one question at a time, so it would not give that checkpoint's answers."
        )
    if not (has_prompt or has_template) and (name := next(filter(repo.has, _PROMPT_FILES), None)):
        raise ModelError(
            f"{repo.name} was tuned on a prompt of its own ({name}), which this engine cannot read. "
            "Write that prompt as a template, and give it with --template (in Python, template=)."
        )


def _own_head_signs(
    repo: Repo, config: dict[str, Any], readout: dict[str, Any], adapter: dict[str, Any], has_prompt: bool
) -> Iterator[str]:
    yield from filter(repo.has, _HEAD_FILES)
    if "codes" in readout or (readout and not has_prompt):
        yield "decision_config.json"
    if config.get("model_type") == "jev":
        yield "model_type is jev"
    if "decision" in (config.get("custom_pipelines") or ()):
        yield "it brings its own decision pipeline"
    # A bare `XxxModel` was saved with no head; if its embeddings are tied, one would be made up from them.
    bare_is_whole = has_prompt or "AutoModelForCausalLM" in (config.get("auto_map") or ())
    for name in map(str, config.get("architectures") or ()):
        if not _LANGUAGE_MODEL.search(name) and (_TASK_HEAD.search(name) or not bare_is_whole):
            yield f"its class is {name}"
    if adapter.get("task_type") not in (None, "CAUSAL_LM"):
        yield f"the adapter's task_type is {adapter['task_type']}"


def bidirectional_signs(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The settings, at any depth, that let a token of text attend to later ones."""
    for key, value in settings.items():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping):
            if not str(key).endswith("_config") or key == "text_config":  # a vision tower is never causal
                yield from bidirectional_signs(value, f"{path}.")
        elif (
            (key == "is_causal" and value is False)
            or (_BOTH_WAYS.search(path) and value in (True, "all"))
            or (_ABOUT_ATTENTION.search(path) and _BOTH_WAYS.search(str(value)))
        ):
            yield f"{path} is {json.dumps(value)}"
