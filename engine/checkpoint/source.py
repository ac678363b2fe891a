"""A checkpoint on disk: its folders, the names of its files, and its index of shards."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import ModelError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class ModelSource:
    """The folders that a model is loaded from."""

    name: str  # as replies give it
    folder: Path
    adapter: Path | None = None  # a PEFT LoRA to merge
    commit: str | None = None  # of `name` on the hub; None for a folder


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Anything else raises `ModelError`."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return value


def weight_map(folder: Path) -> dict[str, str]:
    """The shard that holds each tensor. Empty if the folder has no index."""
    if not (folder / INDEX).is_file():
        return {}
    shards = read_json(folder / INDEX).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise ModelError(f"cannot read the safetensors in {folder}: {INDEX} has no weight_map")
    return {tensor: str(shard) for tensor, shard in shards.items()}


def shard_names(folder: Path) -> list[str]:
    """The model's safetensors files, relative to the folder. An index can give them any names."""
    return sorted(set(weight_map(folder).values())) or [WEIGHTS]
