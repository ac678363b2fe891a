"""A model's or an adapter's files, in a folder or on the hub, which is asked only for what is not cached."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from engine.checkpoint import hub_client
from engine.checkpoint.source import INDEX, read_json, shard_names
from engine.checkpoint.tensors import Header, itemsize_of, stored_tensors
from engine.errors import EngineError, ModelError, SettingError

log = logging.getLogger("engine")

_ADVICE = {
    "model": "Name a hub id or a folder of safetensors with --model (in Python, Engine.load(model)).",
    "adapter": "Name a PEFT LoRA's hub id or folder with --adapter (in Python, adapter=).",
}


@dataclass(frozen=True)
class Repo:
    """A local folder, or one commit of a hub repo, whose files appear in `folder` as they are fetched."""

    name: str
    role: str  # "model" or "adapter"
    folder: Path
    listed: frozenset[str]  # every file that the hub has, by its path
    commit: str | None  # None for a local folder
    unlisted: str | None = None  # why the hub gave no listing, if the cache has none either

    @classmethod
    def open(cls, location: str | Path, role: str = "model", *, revision: str | None = None) -> Self:
        """Open a folder or a hub id. A tag or a branch means the commit that is cached for it, if any."""
        folder, name = Path(location).expanduser(), str(location)
        if name.lower().endswith("gguf") and not (folder / "config.json").is_file():
            raise ModelError(f"{name} is GGUF, which is not supported. {_ADVICE[role]}")
        if folder.exists():
            if revision is not None:
                raise SettingError(f"revision: only for a model on the hub, and {name} is a folder")
            return cls(folder.resolve().name, role, folder, frozenset(), None)
        unlisted = None
        with _explained(role, f"{name} at {revision}" if revision else name):
            found = hub_client.resolve(name, revision)
        if found.listed is None:  # transformers and PEFT fetch single files, and keep no listing
            try:
                if any(found.folder.glob("*.safetensors")):
                    found = hub_client.list_cached(name, found)
                else:
                    found = hub_client.look_up(name, found.commit)
            except Exception as error:
                unlisted = hub_client.reason(error)
        return cls(name, role, found.folder, found.listed or frozenset(), found.commit, unlisted)

    def has(self, path: str) -> bool:
        """Whether it holds this file, here or on the hub."""
        return path in self.listed or (self.folder / path).is_file()

    def read_json(self, path: str) -> dict[str, Any]:
        """Fetch and read a JSON object. Empty if there is no such file."""
        self.fetch([path])
        return read_json(self.folder / path) if self.has(path) else {}

    def require_known(self, *paths: str) -> None:
        """Raise if it is unknown whether these files exist: the hub is out of reach, and the cache silent."""
        if self.unlisted and self.commit:
            for path in paths:
                if not (self.has(path) or hub_client.recorded_absent(self.name, self.commit, path)):
                    hub_client.note_silence(self.folder, silent=False)  # the next load must wait for the hub
                    raise ModelError(
                        f"cannot get the {self.role} {self.name} ({path} is not cached): {self.unlisted}."
                    )

    def warn_if_unlisted(self) -> None:
        """Warn if the repo may have files that this load cannot know of."""
        if self.unlisted:
            log.warning(
                "The cache has no list of the files of %s, so a tuned prompt or a head that was never "
                "downloaded would be missed. One load that reaches the hub settles that, but %s.",
                self.name,
                self.unlisted,
            )

    def require(self, path: str) -> None:
        """Raise unless the repo has this file."""
        self.require_known(path)
        if not self.has(path):
            gguf = any(self.folder.glob("*.gguf")) or any(file.endswith(".gguf") for file in self.listed)
            found = "holds GGUF, which is not supported" if gguf else f"has no {path}"
            raise ModelError(f"{self.name if self.commit else self.folder} {found}. {_ADVICE[self.role]}")

    def weight_files(self) -> list[str]:
        """The paths of the model's safetensors."""
        self.fetch([INDEX])
        return shard_names(self.folder)

    def missing(self, paths: Iterable[str]) -> list[str]:
        """The paths that the hub has and the cache lacks."""
        return [path for path in paths if path in self.listed and not (self.folder / path).is_file()]

    def headers(self) -> list[Header]:
        """The weights' names and shapes, with no download. Empty if they cannot be had that way."""
        if not (self.commit and (missing := self.missing(self.weight_files()))):
            with suppress(ModelError):  # the load reports it
                return list(stored_tensors(self.folder))
            return []
        with self._fetching(missing):
            tensors = hub_client.tensor_headers(self.name, self.commit)
        return [Header(name, x.shape, itemsize_of(x.dtype)) for name, x in tensors.items()]

    def fetch(self, paths: Iterable[str]) -> None:
        """Download the paths that are `missing`."""
        if self.commit and (missing := self.missing(paths)):
            with self._fetching(missing):
                hub_client.download(self.name, self.commit, missing)

    def _fetching(self, missing: list[str]) -> AbstractContextManager[None]:
        files = f"{missing[0]} and {len(missing) - 1} more are" if missing[1:] else f"{missing[0]} is"
        return _explained(self.role, f"{self.name} ({files} not cached)")


@contextmanager
def _explained(role: str, what: str) -> Iterator[None]:
    """Turn any failure to get `what` from the hub into a `ModelError` with advice."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # the hub client passes on the errors of its HTTP library
        misnamed = type(error) in (HFValidationError, RepositoryNotFoundError)
        advice = f" {_ADVICE[role]}" if misnamed else ""
        raise ModelError(f"cannot get the {role} {what}: {hub_client.reason(error)}.{advice}") from error
