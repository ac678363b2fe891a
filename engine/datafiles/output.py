"""Writing a command's output: atomically, and never over an input or a file of another kind."""

import os
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from engine.errors import SettingError

Replaces = Callable[[Path], bool]  # whether an existing file is an earlier output that may be replaced
Inputs = Iterable[str | Path | None]


def check_output(path: str | Path, *, replaces: Replaces, inputs: Inputs = ()) -> None:
    """Raise SettingError if `write_output` would refuse. Call it before long work."""
    target = Path(os.path.realpath(path))
    if target.exists():
        if not target.is_file():
            raise SettingError(f"cannot write to {path}: it is not a regular file")
        if any(source and Path(source).exists() and target.samefile(source) for source in inputs):
            raise SettingError(f"cannot write to {path}: this command reads it. Choose another name")
        if target.stat().st_size and not replaces(target):
            raise SettingError(
                f"{path} exists, and holds something else than this command's output. "
                "Choose another name, or delete it"
            )
        if not os.access(target, os.W_OK):
            raise SettingError(f"cannot write to {path}: it is read-only")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise SettingError(f"cannot write to {path}: its folder is missing or read-only")


def write_output(
    path: str | Path,
    content: str | bytes | Iterable[bytes],
    *,
    replaces: Replaces,
    inputs: Inputs = (),
    private: bool = False,
) -> None:
    """A reader finds the old file or the new one, never a part. A link is followed, and stays a link.

    content: a string is written as UTF-8.
    replaces: asked about an existing file that is not empty. It may raise a SettingError of its own.
    inputs: the files that the command reads, which are refused under any name.
    private: a new file is for its owner only. A replaced file keeps its mode.
    """
    inputs = list(inputs)
    check_output(path, replaces=replaces, inputs=inputs)
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".forkscore-{os.urandom(8).hex()}.tmp")
    old_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    mode = 0o600 if private or old_mode is not None else 0o666
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if old_mode is not None:
            draft.chmod(old_mode)
        check_output(path, replaces=replaces, inputs=inputs)  # the content may have taken long to make
        draft.replace(target)
    except OSError as error:
        raise SettingError(f"cannot write to {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
