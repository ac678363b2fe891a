"""A PEFT LoRA, merged into each weight as it is read."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from engine.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from engine.checkpoint.tensors import refuse_tensors, text_name
from engine.errors import ModelError
from engine.model.config import Config

# With any of these the adapted model is not the base weights plus a product.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_INITS_THAT_ALTER_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.*)\.(lora_A\.weight|lora_embedding_A)")

Change = Callable[[Tensor], Tensor]


def read_settings(folder: Path) -> dict[str, Any]:
    """The adapter's config. Raises unless it is a LoRA that can be merged."""
    settings = read_json(path := folder / ADAPTER_CONFIG)
    refused = [name for name in _VARIANTS if settings.get(name)]
    if settings.get("peft_type") != "LORA":
        refused.append("peft_type")
    if str(settings.get("init_lora_weights")).startswith(_INITS_THAT_ALTER_THE_BASE):
        refused.append("init_lora_weights")
    if refused:
        raise ModelError(
            f"{path} has {refused[0]} = {repr(settings.get(refused[0]))[:80]}, which cannot be merged here. "
            "If PEFT's merge_and_unload() can merge it, save that model and load it."
        )
    return settings


class Adapter:
    """A LoRA's changes to the weights, by their names in `Checkpoint`. A new one is empty."""

    def __init__(self) -> None:
        self._changes: dict[str, list[Change]] = {}

    @classmethod
    def open(cls, folder: Path, config: Config) -> Self:
        """Read a PEFT LoRA for a model with this config."""
        settings, adapter = read_settings(folder), cls()
        try:
            stored = load_file(folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the adapter's safetensors in {folder}: {error}") from error
        tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
        products = list(_products(tensors, settings, config))
        # What is left are whole tensors that were trained, or saved beside their factors. They go first.
        wholes = [(name.replace(".base_layer", ""), partial(_replace, x)) for name, x in tensors.items()]
        for stored_name, change in wholes + products:
            if name := text_name(stored_name):
                adapter._changes.setdefault(name, []).append(change)
        return adapter

    def __contains__(self, name: object) -> bool:
        return name in self._changes

    def merge(self, name: str, weight: Tensor) -> Tensor:
        """The fp32 weight with its changes applied, which are then marked as used."""
        for change in self._changes.pop(name, ()):
            try:
                weight = change(weight)
            except ValueError as error:
                raise ModelError(f"the adapter is for another model: its {name} has shape {error}") from None
        return weight

    def finish(self) -> None:
        """Raise if any change was never merged."""
        refuse_tensors("adapter has unexpected", self._changes)


def _products(
    tensors: dict[str, Tensor], settings: dict[str, Any], config: Config
) -> Iterator[tuple[str, Change]]:
    """Yield a change for each pair of A and B factors, and remove the pair from `tensors`."""

    def scale(module: str, rank: int) -> float:
        patterns = (settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, settings.get("lora_alpha", 8))
        return alpha / (rank**0.5 if settings.get("use_rslora") else rank)

    for found in filter(None, map(_FACTOR.fullmatch, list(tensors))):
        module, partner = found[1], f"{found[1]}.{found[2].replace('A', 'B')}"
        if partner not in tensors:
            continue
        a, b = tensors.pop(found[0]), tensors.pop(partner)
        block = module.removesuffix(".base_layer")  # PEFT wraps the experts once for each of their stacks
        if found[2] == "lora_embedding_A":
            yield f"{module}.weight", partial(_add, b.T, a.T, scale(module, len(a)), None)
        elif config.moe and block.endswith(".experts"):
            experts = config.moe.experts
            kinds = ["down"] if a.shape[1] == config.moe.width else ["gate", "up"]
            factor = scale(f"{block}.{'_'.join(kinds)}_proj", len(a) // experts)
            for expert, own in enumerate(a.chunk(experts)):
                for kind, rows in zip(kinds, b[:, expert::experts].chunk(len(kinds)), strict=True):
                    yield f"{block}.{expert}.{kind}_proj.weight", partial(_add, own, rows, factor, None)
        else:
            lengths = tensors.pop(f"{module}.lora_magnitude_vector", None)
            yield f"{module}.weight", partial(_add, a, b, scale(module, len(a)), lengths)


def _add(a: Tensor, b: Tensor, scale: float, lengths: Tensor | None, weight: Tensor) -> Tensor:
    """`weight + scale * b @ a`. For DoRA, its rows are then scaled to the norms in `lengths`."""
    _require_shape((len(b), a.shape[1]), weight)
    merged = weight.addmm(b.to(weight), a.to(weight), alpha=scale)
    return merged if lengths is None else merged.mul_((lengths.to(weight) / merged.norm(dim=1))[:, None])


def _replace(trained: Tensor, weight: Tensor) -> Tensor:
    _require_shape(trained.shape, weight)
    return trained.to(weight)


def _require_shape(shape: tuple[int, ...], weight: Tensor) -> None:
    if shape != weight.shape:
        raise ValueError(f"{list(shape)}, not {list(weight.shape)}")
