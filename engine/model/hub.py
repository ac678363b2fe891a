"""Finding a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from engine.errors import ModelError

_ADVICE = "Name a hub id or a folder of safetensors with --model (in Python, Engine.load(model))."


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """The folder that holds the model, downloading what is missing."""
    folder = Path(model).expanduser()
    if str(model).lower().endswith("gguf") and not (folder / "config.json").is_file():
        raise ModelError(f"{model} is GGUF, which is not supported. {_ADVICE}")
    if not folder.exists():
        patterns = ["*.json", "*.jinja", "*.txt", "*.model"] + ["model*.safetensors"] * weights
        try:
            folder = Path(snapshot_download(str(model), allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub client passes on the errors of its HTTP library
            reason = str(error).strip().partition("\n")[0][:160]
            raise ModelError(f"cannot get the model {model} ({reason}). {_ADVICE}") from error
    if not (folder / "config.json").is_file():
        found = "holds GGUF, which is not supported" if any(folder.glob("*.gguf")) else "has no config.json"
        raise ModelError(f"{model} {found}. {_ADVICE}")
    return folder
