"""A model's or an adapter's files, in a folder or on the Hugging Face hub."""

import glob
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import get_cached_repo_tree, get_safetensors_metadata, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import tqdm

from engine.errors import ModelError
from engine.model.checkpoint import INDEX, Header, itemsize_of

_ADVICE = {
    "model": "Name a hub id or a folder of safetensors with --model (in Python, Engine.load(model)).",
    "adapter": "Name a PEFT LoRA's hub id or folder with --adapter (in Python, adapter=).",
}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class Repo:
    """Its configs and tokenizer are in `folder`. Anything else is there once it has been fetched."""

    name: str
    role: str  # "model" or "adapter"
    folder: Path
    listed: frozenset[str]  # every file that the hub has, by its path
    commit: str | None  # None for a local folder

    @classmethod
    def open(
        cls, location: str | Path, role: str = "model", *, revision: str | None = None, code: bool = False
    ) -> Self:
        """code: also download its Python files."""
        folder, name = Path(location).expanduser(), str(location)
        if name.lower().endswith("gguf") and not (folder / "config.json").is_file():
            raise ModelError(f"{name} is GGUF, which is not supported. {_ADVICE[role]}")
        if folder.exists():
            return cls(folder.resolve().name, role, folder, frozenset(), None)
        patterns = _SMALL_FILES + ["*.py"] * code
        folder = _download(
            name, role, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_NoBar
        )
        listed: frozenset[str] = frozenset()
        with suppress(CachedRepoTreeNotFoundError):  # offline, in a cache that another client filled
            listed = frozenset(file.path for file in get_cached_repo_tree(name, revision=folder.name))
        return cls(name, role, folder, listed, commit=folder.name)

    def has(self, path: str) -> bool:
        """Whether it holds this file, here or on the hub."""
        return path in self.listed or (self.folder / path).is_file()

    def read_json(self, path: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not self.has(path):
            return {}
        self.fetch([path])
        try:
            value = json.loads((self.folder / path).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {self.folder / path}: {error}") from error
        if not isinstance(value, dict):
            raise ModelError(f"cannot read {self.folder / path}: it is not a JSON object")
        return value

    def require(self, path: str) -> None:
        if not self.has(path):
            gguf = any(self.folder.glob("*.gguf")) or any(file.endswith(".gguf") for file in self.listed)
            found = "holds GGUF, which is not supported" if gguf else f"has no {path}"
            raise ModelError(f"{self.name if self.commit else self.folder} {found}. {_ADVICE[self.role]}")

    def weight_files(self) -> list[str]:
        """The model's safetensors. An index can give them any names."""
        shards = self.read_json(INDEX).get("weight_map")
        return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ["model.safetensors"]

    def missing(self, paths: Iterable[str]) -> list[str]:
        """Those that are still to be downloaded."""
        return [path for path in paths if path in self.listed and not (self.folder / path).is_file()]

    def headers(self) -> list[Header]:
        """Of the weights, read on the hub. Empty from a mirror that serves only whole files."""
        try:
            files = get_safetensors_metadata(self.name, revision=self.commit).files_metadata.values()
        except Exception:  # the download that follows reports what is wrong, if anything is
            return []
        tensors = (item for file in files for item in file.tensors.items())
        return [Header(name, x.shape, itemsize_of(x.dtype)) for name, x in tensors]

    def fetch(self, paths: Iterable[str]) -> None:
        if missing := self.missing(paths):
            _download(
                self.name, self.role, revision=self.commit, allow_patterns=list(map(glob.escape, missing))
            )


class _NoBar(tqdm):
    """The hub client draws a bar even for files that it already has."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named | {"disable": True})


def _download(name: str, role: str, **options: Any) -> Path:
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:  # the hub client passes on the errors of its HTTP library
        reason = str(error).strip().partition("\n")[0][:160]
        raise ModelError(f"cannot get the {role} {name} ({reason}). {_ADVICE[role]}") from error
