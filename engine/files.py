"""A model's files: its weights, and what decides its prompts."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jinja2 import TemplateError

from engine.errors import ModelError, SettingError
from engine.model.checkpoint import Header
from engine.model.hub import Repo
from engine.model.lora import read_settings
from engine.model.refusals import refuse_unreadable
from engine.model.source import Source
from engine.prompt import Prompter, PromptWriter
from engine.prompt.decision import DecisionPrompter, Recipe
from engine.prompt.tokenizer import has_tokenizer, load_tokenizer, tokenizer_hash

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class _Part:
    """A repo, with the prompt and the LoRA that it holds."""

    repo: Repo
    recipe: Recipe | None
    lora: str | None  # what the paths of its files start with
    lora_settings: dict[str, Any]

    @classmethod
    def open(
        cls,
        location: str | Path,
        role: str,
        trust_remote_code: bool,
        has_template: bool,
        revision: str | None = None,
    ) -> Self:
        repo = Repo.open(location, role, revision=revision, code=trust_remote_code)
        recipe = Recipe.of_checkpoint(repo.folder, repo.name)
        lora = "" if role == "adapter" or repo.has(_ADAPTER_CONFIG) else None
        if recipe and (named := recipe.settings.adapter):
            root = repo.folder.resolve()
            if not (folder := (root / named).resolve()).is_relative_to(root):
                raise recipe.refusal(f"its adapter, {named!r}, lies outside the checkpoint")
            lora = "".join(f"{part}/" for part in folder.relative_to(root).parts)
            if lora and repo.has(_ADAPTER_CONFIG):
                raise recipe.refusal(f"it names the adapter {named!r}, and the checkpoint is an adapter too")
        settings = {} if lora is None else repo.read_json(lora + _ADAPTER_CONFIG)
        refuse_unreadable(repo, settings, has_prompt=recipe is not None, has_template=has_template)
        if lora is not None:
            repo.require(lora + _ADAPTER_CONFIG)
            repo.require(lora + _ADAPTER_WEIGHTS)
        return cls(repo, recipe, lora, settings)

    @property
    def base(self) -> str | None:
        """The model that it is only an adapter for. As in transformers, a folder's own weights come first."""
        repo = self.repo
        is_whole = repo.has("config.json") and all(map(repo.has, repo.weight_files()))
        if self.lora is None or (is_whole and (self.lora or not repo.commit)):
            return None
        base = self.lora_settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelError(
                f"{repo.name} is an adapter that names no base. Give it as --adapter, with a --model."
            )
        return base


@dataclass(frozen=True)
class ModelFiles:
    source: Source
    recipe: Recipe | None  # None for the built-in prompt
    orders: int | None
    trust_remote_code: bool

    @classmethod
    def find(
        cls,
        model: str | Path,
        adapter: str | Path | None = None,
        template: str | Path | None = None,
        orders: int | None = None,
        trust_remote_code: bool = False,
        *,
        revision: str | None = None,
        weights: bool = True,
        require_room: Callable[[Source, list[Header]], None] | None = None,
    ) -> Self:
        """Download what is missing. Whatever can be refused is refused before the weights are fetched.

        revision: the commit, tag or branch of `model` on the hub.
        weights: false when the caller has the model's tensors already.
        require_room: raises if such weights could not be loaded.
        """
        files, repo, tuned = cls._inspect(model, adapter, template, orders, trust_remote_code, revision)
        if files.has_tokenizer or files.recipe:
            files.prompter(sys.maxsize)
        if files.source.adapter:
            read_settings(files.source.adapter)
        if weights and repo.commit:
            for name in repo.weight_files():
                repo.require(name)
            if require_room and repo.missing(repo.weight_files()):
                require_room(files.source, repo.headers())
            repo.fetch(repo.weight_files())
        if tuned:
            tuned.repo.fetch([f"{tuned.lora}{_ADAPTER_WEIGHTS}"])
        return files

    @classmethod
    def _inspect(
        cls,
        model: str | Path,
        adapter: str | Path | None,
        template: str | Path | None,
        orders: int | None,
        trust_remote_code: bool,
        revision: str | None = None,
    ) -> tuple[Self, Repo, _Part | None]:
        """From small files alone. Also returns the repo with the weights, and the part with the LoRA."""
        own = None if template is None else Recipe.of_user(template)
        open_part = partial(_Part.open, has_template=own is not None)
        named = open_part(model, "model", trust_remote_code, revision=revision)
        parts = [open_part(named.base, "model", trust_remote_code), named] if named.base else [named]
        repo = parts[0].repo
        repo.require("config.json")
        if adapter is not None:
            parts.append(open_part(adapter, "adapter", False))
        loras = {(part.repo.folder / part.lora).resolve(): part for part in parts if part.lora is not None}
        if len(loras) > 1:
            first, second, *_ = (part.repo.name for part in loras.values())
            raise SettingError(f"{first} and {second} each hold an adapter, and only one can be merged.")
        if own and own.settings.adapter and not loras:
            raise own.refusal("it names an adapter, which must be given as --adapter")
        # The prompt is that of the last training: the adapter's before its base's.
        recipe = own or next(filter(None, (part.recipe for part in reversed(parts))), None)
        if recipe:
            recipe.check()
        folder, tuned = next(iter(loras.items()), (None, None))
        return (
            cls(
                Source(named.repo.name, repo.folder, folder, named.repo.commit),
                recipe,
                orders,
                trust_remote_code,
            ),
            repo,
            tuned,
        )

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.source.folder)

    @cached_property
    def _tokenizer(self) -> "TokenizersBackend":
        return load_tokenizer(self.source.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def _tokenizer_hash(self) -> str:
        return tokenizer_hash(self.source.folder)

    def prompter(self, context: int) -> PromptWriter:
        """For prompts of at most `context` tokens."""
        tokenizer, hashed = self._tokenizer, self._tokenizer_hash
        try:
            if self.recipe:
                return DecisionPrompter(tokenizer, self.recipe, context, self.orders, tokenizer_hash=hashed)
            return Prompter(tokenizer, context, self.orders, tokenizer_hash=hashed)
        except TemplateError as error:
            raise ModelError(f"Cannot use the chat template in {self.source.folder}: {error}") from error


def load_prompter(
    model: str | Path,
    *,
    adapter: str | Path | None = None,
    template: str | Path | None = None,
    orders: int | None = None,
    trust_remote_code: bool = False,
) -> PromptWriter:
    """A model's prompt writer, without its weights. The options are those of `Engine.load`."""
    from engine.model.generic_config import context_of

    files, *_ = ModelFiles._inspect(model, adapter, template, orders, trust_remote_code)
    return files.prompter(context_of(files.source.folder, trust_remote_code))
