"""Where a model's weights come from."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelSource:
    name: str  # as replies give it
    folder: Path
    adapter: Path | None = None  # a PEFT LoRA to merge
    commit: str | None = None  # of `name` on the hub; None for a folder
