"""What `decision.json` and `decision_template.jinja` say."""

import logging
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.errors import EngineError, ModelError, SettingError

log = logging.getLogger("engine")

SETTINGS_FILE, TEMPLATE_FILE = "decision.json", "decision_template.jinja"
Kind = Literal["noul", "choice", "score", "box"]
KINDS: tuple[Kind, ...] = ("noul", "choice", "score")  # those that this engine answers


class DecisionSettings(BaseModel):
    """The contents of `decision.json`."""

    model_config = ConfigDict(frozen=True, extra="allow", strict=True)

    labels: dict[Kind, list[str]] = {}
    temperature: dict[Kind, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    noul_options: list[str] = ["true", "false"]
    chat_template: str | None = None
    sanitize_control_tokens: bool = True
    adapter: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")] | None = None


@dataclass(frozen=True)
class DecisionConfig:
    """A tuned prompt, and how its answers are read."""

    settings: DecisionSettings
    template: str | None  # without one, a fixed wording goes in the model's chat template
    origin: str  # how messages name the files' source
    error: type[EngineError]  # the class to raise for a fault in the files

    @classmethod
    def of_checkpoint(cls, folder: Path, name: str) -> Self | None:
        """The checkpoint's own prompt, or None if it has no decision files."""
        return cls._read(folder / SETTINGS_FILE, folder / TEMPLATE_FILE, name, ModelError)

    @classmethod
    def of_user(cls, location: str | Path) -> Self:
        """Read a bare template, or the two decision files given their folder or the path of either."""
        path = Path(location).expanduser()
        if not path.exists():
            raise SettingError(f"There is no template at {path}.")
        folder = path.parent if path.name in (SETTINGS_FILE, TEMPLATE_FILE) else path
        stored, jinja = (folder / SETTINGS_FILE, folder / TEMPLATE_FILE) if folder.is_dir() else (None, path)
        if not (config := cls._read(stored, jinja, str(path), SettingError)):
            raise SettingError(f"{path} has neither {SETTINGS_FILE} nor {TEMPLATE_FILE}.")
        return config

    @classmethod
    def _read(cls, stored: Path | None, jinja: Path, origin: str, error: type[EngineError]) -> Self | None:
        try:
            text, template = (
                path.read_text(encoding="utf-8-sig") if path and path.exists() else None
                for path in (stored, jinja)
            )
            settings = DecisionSettings() if text is None else DecisionSettings.model_validate_json(text)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            where = ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
            raise error(f"Cannot read {SETTINGS_FILE} in {origin}: {where}") from None
        except (OSError, UnicodeError) as unreadable:
            raise error(f"Cannot read the decision files of {origin} as UTF-8: {unreadable}") from None
        if text is None and template is None:
            return None
        return cls(settings, settings.chat_template if template is None else template, origin, error)

    def check(self) -> None:
        """Raise for settings that are unsafe or of another format, and warn of doubtful ones."""
        settings = self.settings
        if not settings.sanitize_control_tokens:
            raise self.refusal("it turns off control-token escaping, so a state could rewrite the prompt")
        if sorted(settings.noul_options) != ["false", "true"]:
            raise self.refusal('noul_options must be "true" and "false", in either order')
        if unknown := list(settings.model_extra or ()):
            if settings.model_fields_set <= set(unknown):  # other formats use the same file name
                raise self.refusal(f"{SETTINGS_FILE} has none of transformers' settings, only {unknown}")
            log.warning("%s: as in transformers, these settings are ignored: %s.", self.origin, unknown)
        if settings.noul_options[0] == "false" and not settings.labels.get("noul"):
            log.warning('%s: noul_options puts "false" first, so the label Yes means false.', self.origin)

    def labels(self, kind: Kind) -> list[str]:
        """The labels for one type of question, in the order of its options."""
        given = self.settings.labels.get(kind)
        return given or (["Yes", "No"] if kind == "noul" else list(ascii_uppercase))

    def refusal(self, reason: str) -> EngineError:
        """The error to raise when this prompt cannot be used."""
        return self.error(f"Cannot use the decision prompt of {self.origin}: {reason}.")
