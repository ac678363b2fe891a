"""Starting the generic path."""

import logging
from collections.abc import Mapping

from torch import Tensor

from engine.checkpoint.source import ModelSource
from engine.errors import ModelError
from engine.generic.config import load_config, steady_length
from engine.generic.loader import load_model, quantized_form
from engine.generic.model import GenericModel
from engine.generic.scheduler import GenericScheduler
from engine.generic.selfcheck import checked_vocab, fork_fault
from engine.loading.settings import Settings
from engine.model.config import context
from engine.runtime.backend import Backend, ModelInfo

log = logging.getLogger("engine")


def start_generic(source: ModelSource, settings: Settings, tensors: Mapping[str, Tensor] | None) -> Backend:
    """Load transformers' own model and check it. Call this on the thread that will own the device."""
    config = load_config(source.folder, settings.trust_remote_code)
    dtype, quantized = settings.dtype, quantized_form(config, settings.quantize)
    try:
        loaded = load_model(
            source,
            config,
            tensors,
            device=settings.device,
            dtype=dtype,
            quantized=quantized,
            device_map=settings.device_map,
            trust_remote_code=bool(settings.trust_remote_code),
        )
        model = GenericModel(loaded)
        vocab = checked_vocab(model, dtype)
        fault = fork_fault(model, vocab, dtype)
    except Exception as error:  # transformers and the libraries below it raise many unrelated types
        raise ModelError(f"cannot load {source.name}: {str(error).strip()[:600]}") from error
    if fault:
        log.warning("%s reads the whole state again for each question: %s.", source.name, fault)
    fallback = "the state is read again for each question" if fault else None
    size = loaded.get_memory_footprint()
    info = ModelInfo(model.device, dtype, "generic", vocab, context(config), size, quantized, fallback)
    return GenericScheduler(model, info, settings.token_budget, 0 if fault else steady_length(config))
