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
    """Write atomically: readers see the old file or the whole new one. A symlink's target is replaced.

    content: a string is written as UTF-8.
    replaces: whether an existing, non-empty file may be replaced. It may raise its own SettingError.
    inputs: the files that the command reads, which are never overwritten, even through a link.
    private: make a new file readable by its owner only. A replaced file keeps its mode.
    """
    inputs = list(inputs)
    check_output(path, replaces=replaces, inputs=inputs)
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".forkscore-{os.urandom(8).hex()}.tmp")
    old_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    mode = 0o600 if private or old_mode is not None else 0o666
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if old_mode is not None:
            temporary.chmod(old_mode)
        check_output(path, replaces=replaces, inputs=inputs)  # again: generating the content may be slow
        temporary.replace(target)
    except OSError as error:
        raise SettingError(f"cannot write to {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)
