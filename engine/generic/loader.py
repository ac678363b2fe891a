"""Loading transformers' own model, with every tensor accounted for."""

import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from engine.checkpoint.lora import read_settings
from engine.checkpoint.quantized import bitsandbytes
from engine.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from engine.checkpoint.tensors import refuse_tensors
from engine.errors import ModelError
from engine.generic.config import auto_class
from engine.hardware import may_tune_process
from engine.model.config import stored_quantization
from engine.options import LoadOptions

# Tensors that text never uses: vision and audio towers, draft heads, and causal masks stored in old files.
_UNUSED = re.compile(
    r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.|\.(attn|attention)\.(masked_)?bias$"
)
_SKIP_LISTS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
_UNTHREADED = "HF_DEACTIVATE_ASYNC_LOAD"
_temporary_folder = partial(TemporaryDirectory, prefix="forkscore-", ignore_cleanup_errors=True)


def quantized_form(config: Any, quantize: str | None) -> str | None:
    """The form that the weights will have: the checkpoint's own, or else the one asked for."""
    if quantize not in (None, "nf4"):
        raise ModelError(f"the generic path can quantize only to nf4; got {quantize!r}")
    if not (stored := stored_quantization(config)):
        return quantize
    if stored.get("load_in_4bit"):
        form = stored.get("bnb_4bit_quant_type", "fp4")
    else:
        form = "int8" if stored.get("load_in_8bit") else stored.get("quant_method")
    # transformers would only warn, and then read the stored integers as weights.
    if form is None or not AutoHfQuantizer.supports_quant_method(stored):
        raise ModelError(f"transformers cannot read this checkpoint's quant_method, {form!r}")
    if quantize not in (None, form):
        raise ModelError(f"the checkpoint is already in {form}, so it cannot be quantized to {quantize}")
    return form


def load_model(
    source: ModelSource,
    config: Any,
    options: LoadOptions,
    device: torch.device,
    dtype: torch.dtype,
    form: str | None,
) -> Any:
    """The model on its device, with any adapter applied. `form` is its `quantized_form`."""
    tensors, device_map = options["weights"], options["device_map"]
    trusted = bool(options["trust_remote_code"])
    if form or source.adapter:
        bitsandbytes()  # imported by transformers or peft, it would fetch a kernel from the hub
    extras = _quantization_options(config, form, dtype)
    if _needs_eager_attention(config, device):
        extras["attn_implementation"] = "eager"
    with _unthreaded_on_mps(device), ExitStack() as cleanup:
        if device_map is not None:
            extras["device_map"] = device_map if isinstance(device_map, str) else dict(device_map)
            extras["offload_folder"] = cleanup.enter_context(_temporary_folder())
        elif form:
            extras["device_map"] = {"": device}
        loader = auto_class(config)
        if tensors is not None:  # the auto classes insist on a folder
            with torch.device("meta"):
                empty = loader.from_config(config, trust_remote_code=trusted)
            loader, config = type(empty), empty.config
        model, report = loader.from_pretrained(
            _without_adapter(source.folder, cleanup) if tensors is None else None,
            config=config,
            state_dict=None if tensors is None else dict(tensors),
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,  # they are code from the hub
            trust_remote_code=trusted,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **extras,
        )
        misshapen = (name for name, *_ in report["mismatched_keys"])
        _require_exact("checkpoint", report["missing_keys"], report["unexpected_keys"], misshapen)
        weakref.finalize(model, cleanup.pop_all().close)
    if "device_map" not in extras:
        model.to(device)
    for module in model.modules():
        # bitsandbytes' repacked CPU form computes in bf16 whatever the dtype, and fails on narrow layers.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if source.adapter:
        _apply_adapter(model, source.adapter, quantized=bool(form))
    return model.eval()


@contextmanager
def _unthreaded_on_mps(device: torch.device) -> Iterator[None]:
    """Meanwhile transformers reads weights on one thread, because its threaded loading has crashed on MPS."""
    with ExitStack() as restore:
        if device.type == "mps" and may_tune_process():
            if _UNTHREADED in os.environ:
                restore.callback(os.environ.update, {_UNTHREADED: os.environ[_UNTHREADED]})
            restore.callback(os.environ.pop, _UNTHREADED, None)
            os.environ[_UNTHREADED] = "1"
        yield


def _without_adapter(folder: Path, cleanup: ExitStack) -> Path:
    """The folder, or links to all but its adapter, which transformers would apply and report on alone."""
    if not (folder / ADAPTER_CONFIG).exists():
        return folder
    links = Path(cleanup.enter_context(_temporary_folder()))
    for path in folder.absolute().iterdir():
        if path.name != ADAPTER_CONFIG:
            (links / path.name).symlink_to(path)
    return links


def _quantization_options(config: Any, form: str | None, dtype: torch.dtype) -> dict[str, Any]:
    if stored := stored_quantization(config):
        # The lists name a wrapper's layers, and would miss when only its text model is loaded.
        for key in filter(stored.get, _SKIP_LISTS):
            stored[key] = [*stored[key], *map(_unwrapped, stored[key])]
        if stored.get("load_in_4bit"):
            stored["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif form:
        asked = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=form, bnb_4bit_compute_dtype=dtype)
        return {"quantization_config": asked}
    return {}


def _needs_eager_attention(config: Any, device: torch.device) -> bool:
    # transformers 5.17 drops the soft cap under sdpa. Before torch 2.13, sdpa on MPS shows later tokens to
    # earlier ones in half precision (pytorch #195910).
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return bool(capped) or (device.type == "mps" and torch.__version__ < "2.13")


def _apply_adapter(model: Any, folder: Path, *, quantized: bool) -> None:
    """Apply a LoRA to the model in place, merged into the weights where that is exact."""
    from peft import LoraConfig, PeftModel, set_peft_model_state_dict

    read_settings(folder)  # refuses all but a LoRA that can be merged
    if any(weight.is_meta for weight in model.parameters()):
        raise ModelError(
            "an adapter cannot be merged into offloaded layers; merge it first, and load the result"
        )
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    if not any("language_model" in name for name, _ in model.named_modules()):
        tensors = {_unwrapped(name): tensor for name, tensor in tensors.items()}
    adapted = PeftModel(model, LoraConfig.from_pretrained(str(folder)))
    result: Any = set_peft_model_state_dict(adapted, tensors)
    _require_exact(
        "adapter", (name for name in result.missing_keys if "lora_" in name), result.unexpected_keys
    )
    # Merging would round the change away in quantized weights, and would reach both ends of a tied matrix.
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if not quantized and not any("lora_" in name for end in ends for name, _ in end.named_parameters()):
        adapted.merge_and_unload(safe_merge=True)


def _unwrapped(name: str) -> str:
    return name.replace("model.language_model.", "model.")


def _require_exact(
    what: str, missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[str] = ()
) -> None:
    """Refuse any tensor that does not match, since transformers and peft fill gaps with random numbers."""
    faults = {"lacks": missing, "has unexpected": unexpected, "has misshapen": misshapen}
    for fault, found in faults.items():
        refuse_tensors(f"{what} {fault}", (name for name in found if not _UNUSED.search(name)))
