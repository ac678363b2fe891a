"""Refusing weights in an unreadable format (MLX, GPTQ, AWQ), from the config and the tensors' headers."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from engine.checkpoint.hub import Repo
from engine.checkpoint.source import weight_map
from engine.checkpoint.tensors import Header
from engine.errors import ModelError

_NEED_NO_PACKAGE = ("bitsandbytes", "fp8", "mxfp8", "mxfp4")
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "modelopt": "ModelOpt", "nvfp4": "NVFP4"}
_ADVICE = "Use the original model, with --quantize nf4 if memory is short, or its FP8 or bitsandbytes form."


def refuse_stored_format(repo: Repo, headers: Sequence[Header]) -> None:
    """Raise if neither path can read the weights. With no `headers`, the index still names the tensors."""
    config = repo.read_json("config.json")
    levels = config, _section(config, "text_config")
    stated = next(filter(None, (_section(level, "quantization_config") for level in levels)), {})
    names = {*weight_map(repo.folder), *(header.name for header in headers)}
    if _is_mlx(config, stated, names, headers):
        raise ModelError(f"{repo.name} is stored for MLX, which is not supported. {_ADVICE}")
    if not stated and repo.has("hf_quant_config.json"):
        stated = _section(repo.read_json("hf_quant_config.json"), "quantization") | {
            "quant_method": "modelopt"
        }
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
