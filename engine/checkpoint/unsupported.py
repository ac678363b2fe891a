"""Refusing checkpoints from their small files and their tensors' headers, before any large download.

Some would load and run, but their answers are not their label logits. Others hold weights in a format that
cannot be read (MLX, GPTQ, AWQ).
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from engine.checkpoint.hub import Repo
from engine.checkpoint.source import weight_map
from engine.checkpoint.tensors import Header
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
_NEED_NO_PACKAGE = ("bitsandbytes", "fp8", "mxfp8", "mxfp4")
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "modelopt": "ModelOpt", "nvfp4": "NVFP4"}
_ADVICE = "Use the original model, with --quantize nf4 if memory is short, or its FP8 or bitsandbytes form."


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


def refuse_stored_format(repo: Repo, headers: Sequence[Header]) -> None:
    """Raise if neither path can read the weights. With no `headers`, the index still names the tensors."""
    config = repo.read_json("config.json")
    levels = config, _section(config, "text_config")
    stated = next(filter(None, (_section(level, "quantization_config") for level in levels)), {})
    names = {*weight_map(repo.folder), *(header.name for header in headers)}
    if _is_mlx(config, stated, names, headers):
        raise ModelError(f"{repo.name} is stored for MLX, which is not supported. {_ADVICE}")
    if not stated and repo.has("hf_quant_config.json"):
        modelopt = repo.read_json("hf_quant_config.json")
        stated = _section(modelopt, "quantization") | {"quant_method": "modelopt"}
    if not stated and any(name.endswith(".qweight") for name in names):
        raise ModelError(f"{repo.name} is stored as GPTQ or AWQ, but its config does not say so. {_ADVICE}")
    if stated and (fault := _why_unreadable(stated)):
        method = str(stated.get("quant_method", "an unnamed quantisation"))
        detail = stated.get("quant_algo") or stated.get("format")
        form = _NAMES.get(method, method) + (f" ({detail})" if detail else "")
        raise ModelError(f"{repo.name} is stored as {form}, {fault}. {_ADVICE}")


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := settings.get(key), dict) else {}


def _is_mlx(
    config: dict[str, Any], stated: dict[str, Any], names: set[str], headers: Sequence[Header]
) -> bool:
    """Whether MLX changed the weights when it saved them. An unquantised Llama comes out unchanged.

    In a hybrid, MLX adds 1 to the norms and transposes the convolution, so renaming tensors would not do.
    """
    packed = {"bits", "group_size"} <= _section(config, "quantization").keys()
    hybrid = str(config.get("model_type")).startswith("qwen3_5")
    return (
        (packed and "quant_method" not in stated)
        or any(".switch_mlp." in name or (name.endswith(".biases") and not stated) for name in names)
        or (hybrid and any(name.startswith("language_model.model.") for name in names))
        or any(x.name.endswith("linear_attn.conv1d.weight") and list(x.shape[2:]) == [1] for x in headers)
    )


def _why_unreadable(stated: dict[str, Any]) -> str | None:
    """Why transformers could not read such weights on this machine."""
    if (
        stated.get("quant_method") in _NEED_NO_PACKAGE
        or stated.get("load_in_4bit")
        or stated.get("load_in_8bit")
    ):
        return None
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

    if str(stated.get("quant_method")) not in AUTO_QUANTIZER_MAPPING:
        return "which is not supported"
    with suppress(ValueError, TypeError, AttributeError, KeyError):  # these can depend on the device map
        try:
            quantizer = AutoHfQuantizer.from_config(deepcopy(stated), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        except (ImportError, RuntimeError) as error:
            return f"which only transformers could read, and it says: {str(error).rstrip('.')}"
    return None
