"""From a model's name to its files: the weights, any LoRA, the tokenizer and the prompt's settings."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from transformers import AutoConfig

from engine.checkpoint.hub import Repo
from engine.checkpoint.lora import read_settings
from engine.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from engine.checkpoint.tensors import Header
from engine.checkpoint.unsupported import refuse_stored_format, refuse_unreadable
from engine.errors import ModelError, SettingError
from engine.model.config import context as context_in
from engine.options import LoadOptions, checked_options
from engine.prompt import Prompter, PromptWriter
from engine.prompt.decision import DecisionConfig, DecisionPrompter
from engine.prompt.decision.config import SETTINGS_FILE, TEMPLATE_FILE
from engine.prompt.tokenizing.tokenizer import has_tokenizer, load_tokenizer, tokenizer_hash

log = logging.getLogger("engine")

_DECISION_FILES = SETTINGS_FILE, TEMPLATE_FILE
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = "special_tokens_map.json", "added_tokens.json"
_SMALL_SUFFIXES = ".json", ".jinja", ".txt", ".model"


@dataclass(frozen=True)
class _Component:
    """One of the repos that make up a model, with any prompt and LoRA that it holds."""

    repo: Repo
    decision: DecisionConfig | None
    lora: str | None  # the prefix of the LoRA's files: "" or "folder/"; None if it has no LoRA
    lora_settings: dict[str, Any]

    @classmethod
    def open(
        cls, location: str | Path, role: str, revision: str | None = None, *, has_template: bool
    ) -> Self:
        repo = Repo.open(location, role, revision=revision)
        if any(map(repo.has, _DECISION_FILES)):
            repo.require_known(*_DECISION_FILES)
        repo.fetch([*_DECISION_FILES, "config.json"])
        decision = DecisionConfig.of_checkpoint(repo.folder, repo.name)
        lora = "" if role == "adapter" or repo.has(ADAPTER_CONFIG) else None
        if decision and (named := decision.settings.adapter):
            root = repo.folder.resolve()
            if not (folder := (root / named).resolve()).is_relative_to(root):
                raise decision.refusal(f"its adapter, {named!r}, lies outside the checkpoint")
            lora = "".join(f"{part}/" for part in folder.relative_to(root).parts)
            if lora and repo.has(ADAPTER_CONFIG):
                raise decision.refusal(
                    f"it names the adapter {named!r}, and the checkpoint is an adapter too"
                )
        settings = {} if lora is None else repo.read_json(lora + ADAPTER_CONFIG)
        refuse_unreadable(repo, settings, has_prompt=decision is not None, has_template=has_template)
        if lora is not None:
            repo.require(lora + ADAPTER_CONFIG)
            repo.require(lora + ADAPTER_WEIGHTS)
        return cls(repo, decision, lora, settings)

    @property
    def base(self) -> str | None:
        """The base model, if this repo is only an adapter. As in transformers, its own weights come first."""
        repo = self.repo
        if self.lora is None:
            return None
        if self.lora:  # whether the base is used depends on files that a partial cache may lack
            repo.require_known("config.json", *repo.weight_files() if repo.has("config.json") else ())
        is_whole = repo.has("config.json") and all(map(repo.has, repo.weight_files()))
        if is_whole and (self.lora or not repo.commit):
            return None
        base = self.lora_settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelError(
                f"{repo.name} is an adapter that names no base. Give it as --adapter, with a --model."
            )
        return base

    @property
    def base_revision(self) -> str | None:
        """The revision of its base that PEFT recorded. Unsloth has written its own name in that field."""
        revision = self.lora_settings.get("revision")
        on_hub = self.base and not Path(self.base).expanduser().exists()
        return revision if on_hub and revision not in ("", "unsloth") else None


def _fetch_tokenizer(repo: Repo, trust_remote_code: bool) -> None:
    """Fetch each file that decides the tokens or the chat template, and the model's code if it may run."""
    repo.fetch([_TOKENIZER, _TOKENIZER_CONFIG, _CHAT_TEMPLATE])
    settings = repo.read_json(_TOKENIZER_CONFIG) if repo.commit else {}
    repo.require_known(
        _TOKENIZER, _TOKENIZER_CONFIG, *() if "chat_template" in settings else [_CHAT_TEMPLATE]
    )
    if "added_tokens_decoder" not in settings:  # only then does transformers read these
        repo.fetch(_SPECIAL_TOKENS)
    at_top = sorted(path for path in repo.listed if "/" not in path)
    if not repo.has(_TOKENIZER) or "auto_map" in settings:  # a Python class builds it from other files
        repo.fetch(path for path in at_top if path.endswith(".model") or _is_vocabulary(path))
    if trust_remote_code:
        try:
            repo.fetch(path for path in at_top if path.endswith((".py", *_SMALL_SUFFIXES)))
        except ModelError as error:  # if the code needs a missing file, it will raise in its turn
            log.warning("Going on with the cached code: %s", error)


def _is_vocabulary(path: str) -> bool:
    return path.endswith(_SMALL_SUFFIXES) and any(word in path for word in ("vocab", "merges", "tekken"))


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's weights are on disk, and all that decides its prompts."""

    source: ModelSource
    decision: DecisionConfig | None  # None for the built-in prompt
    orders: int | None
    trust_remote_code: bool
    _prompters: dict[int, PromptWriter] = field(default_factory=dict, init=False, compare=False)  # by context

    @classmethod
    def find(
        cls,
        model: str | Path,
        adapter: str | Path | None = None,
        *,
        require_room: Callable[[ModelSource, list[Header]], None] | None = None,
        **others: Any,
    ) -> Self:
        """Download what is missing. Whatever can be refused is refused before the weights are fetched.

        require_room: raises if such weights could not be loaded.
        others: any options of `Engine.load`. `revision` is that of `model`, and not of an adapter's base.
        """
        options = checked_options({"adapter": adapter, **others})
        files, repo, with_lora = cls._inspect(model, options)
        if files.has_tokenizer or files.decision:
            files.prompter(files._stated_context())  # refuses a bad template, and is kept for the engine
        if files.source.adapter:
            read_settings(files.source.adapter)
        needed = []
        if options["weights"] is None:
            needed = repo.weight_files() if repo.commit else []
            for name in needed:
                repo.require(name)
            headers = repo.headers()
            refuse_stored_format(repo, headers)
            if require_room and repo.missing(needed):
                require_room(files.source, headers)
        if with_lora:
            with_lora.repo.fetch([f"{with_lora.lora}{ADAPTER_WEIGHTS}"])
        repo.fetch(needed)
        return files

    @classmethod
    def _inspect(cls, model: str | Path, options: LoadOptions) -> tuple[Self, Repo, _Component | None]:
        """Fetch only the small files. Also returns the repo with the weights, and the one with any LoRA."""
        template, adapter, trusted = options["template"], options["adapter"], options["trust_remote_code"]
        own = None if template is None else DecisionConfig.of_user(template)
        open_part = partial(_Component.open, has_template=own is not None)
        named = open_part(model, "model", options["revision"])
        parts = [open_part(named.base, "model", named.base_revision), named] if named.base else [named]
        repo = parts[0].repo
        repo.require("config.json")
        if adapter is not None:
            parts.append(open_part(adapter, "adapter"))
        loras = {(part.repo.folder / part.lora).resolve(): part for part in parts if part.lora is not None}
        if len(loras) > 1:
            first, second, *_ = (part.repo.name for part in loras.values())
            raise SettingError(f"{first} and {second} each hold an adapter, and only one can be merged.")
        if own and own.settings.adapter and not loras:
            raise own.refusal("it names an adapter, which must be given as --adapter")
        # The prompt is that of the last training: the adapter's before its base's.
        decision = own or next(filter(None, (part.decision for part in reversed(parts))), None)
        if decision:
            decision.check()
        _fetch_tokenizer(repo, trusted)
        for part in parts:
            part.repo.warn_if_unlisted()
        folder, with_lora = next(iter(loras.items()), (None, None))
        source = ModelSource(named.repo.name, repo.folder, folder, named.repo.commit)
        return cls(source, decision, options["orders"], trusted), repo, with_lora

    @property
    def has_tokenizer(self) -> bool:
        """Without one, a model can only be given token ids."""
        return has_tokenizer(self.source.folder)

    def prompter(self, context: int) -> PromptWriter:
        """The writer of prompts of at most `context` tokens. It is built at the first call."""
        if context not in self._prompters:
            self._prompters[context] = self._build_prompter(context)
        return self._prompters[context]

    def _build_prompter(self, context: int) -> PromptWriter:
        folder = self.source.folder
        tokenizer = load_tokenizer(folder, trust_remote_code=self.trust_remote_code)
        hashed = tokenizer_hash(folder)
        try:
            if self.decision:
                return DecisionPrompter(tokenizer, self.decision, context, self.orders, tokenizer_hash=hashed)
            return Prompter(tokenizer, context, self.orders, tokenizer_hash=hashed)
        except TemplateError as error:
            raise ModelError(f"Cannot use the chat template in {folder}: {error}") from error

    def _stated_context(self) -> int:
        """The context that the loaded model will have. The load itself reports an unreadable config."""
        with suppress(Exception):  # transformers' validation raises many unrelated types
            trusted = bool(self.trust_remote_code)
            return context_in(AutoConfig.from_pretrained(self.source.folder, trust_remote_code=trusted))
        return sys.maxsize


def load_prompter(
    model: str | Path,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    template: str | Path | None = None,
    orders: int | None = None,
    trust_remote_code: bool = False,
) -> PromptWriter:
    """A model's prompt writer, without its weights. The options are those of `Engine.load`."""
    from engine.generic.config import load_config

    prompting = LoadOptions(revision=revision, adapter=adapter, template=template, orders=orders)
    files, *_ = ModelFiles._inspect(model, prompting | {"trust_remote_code": trust_remote_code})
    return files.prompter(context_in(load_config(files.source.folder, trust_remote_code)))
