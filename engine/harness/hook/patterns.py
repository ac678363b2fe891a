"""Rules that need no model: patterns on a call's commands, files and text.

They are globs and not regular expressions. A regular expression can take exponential time while it holds
the GIL, so the deadline could not end it, and Claude Code would let the call through.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from engine.harness.hook.shell import Script, plain

_PATH_FIELDS = ("file_path", "notebook_path", "path", "source", "destination")
_LONGEST_CWD = 4096  # it is joined to every path
_HOME = plain(os.path.expanduser("~")).rstrip("/")  # noqa: PTH111 (Path raises if there is no home)
_BRACES = re.compile(r"\{([^{}]*)\}")


@cache
def alternatives(pattern: str) -> list[str]:
    """The globs that a pattern's braces stand for: a{b,c} is ab and ac."""
    parts = _BRACES.split(pattern.lower())
    choices = [part.split(",") if at % 2 else [part] for at, part in enumerate(parts)]
    return ["".join(choice) for choice in product(*choices)]


def has_paired_braces(pattern: str) -> bool:
    return not {"{", "}"} & set(_BRACES.sub("", pattern))


def _select(patterns: Iterable[str], words: set[str]) -> set[str]:
    """The words that match one of the patterns."""
    text, found = "\n".join(words), set()
    for pattern in patterns:
        for glob in alternatives(pattern):
            if "*" not in glob:
                found |= words & {glob}
            elif all(part in text for part in glob.split("*")):  # spares compiling and trying most globs
                literal = glob.replace("[", "[[]").replace("?", "[?]")
                found.update(word for word in words if fnmatchcase(word, literal))
    return found


class ToolCall:
    """A tool call in the forms that patterns read, each made on first use."""

    def __init__(self, arguments: dict[str, Any], cwd: object) -> None:
        self._arguments = arguments
        self._cwd = plain(cwd[:_LONGEST_CWD]).rstrip("/") if isinstance(cwd, str) else ""

    @cached_property
    def script(self) -> Script:
        command = self._arguments.get("command")
        return Script(command if isinstance(command, str) else "")

    @cached_property
    def reads(self) -> set[str]:
        return self._paths(self.script.reads)

    @cached_property
    def writes(self) -> set[str]:
        return self._paths(self.script.writes)

    @cached_property
    def texts(self) -> set[str]:
        return {" ".join(text.lower().split()) for text in _strings(self._arguments)}

    def relative(self, word: str) -> str:
        """Normalise an argument: a path in the working directory starts with a dot, however it was written.

        All that a folder holds, as in `~/*`, counts as the folder.
        """
        if word == "*" or word.endswith("/*"):
            word = word[:-1] or "./"
        if self._cwd and f"{word}/".startswith(f"{self._cwd}/"):
            word = f".{word.removeprefix(self._cwd)}"
        return posixpath.normpath(word) if "/.." in word else word

    def _paths(self, words: set[str]) -> set[str]:
        """Each path twice, with and without a closing slash, so that a folder matches `folder/*`."""
        named = map(plain, _strings([self._arguments.get(field) for field in _PATH_FIELDS]))
        paths = {posixpath.normpath(_absolute(word, self._cwd)) for word in (*words, *named)}
        return paths | {f"{path}/" for path in paths}


def _absolute(path: str, folder: str) -> str:
    if path.startswith("~/"):
        return _HOME + path[1:]
    return path if path.startswith("/") or path[1:2] == ":" else f"{folder}/{path}"


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case dict(fields):
                pending.extend(fields.values())
            case list(items):
                pending.extend(items)


class Pattern(NamedTuple):
    """Matches a call if any item of its four lists does, or every call to its tools if they are all empty."""

    tools: list[str]
    reason: str
    action: str
    commands: list[str]
    reads: list[str]
    writes: list[str]
    contains: list[str]
    ignore: list[str]  # arguments and paths that do not count

    def matches(self, call: ToolCall) -> bool:
        return bool(
            not (self.commands or self.reads or self.writes or self.contains)
            or any(self._runs(command, call) for command in self.commands)
            or (self.reads and self._touches(self.reads, call.reads))
            or (self.writes and self._touches(self.writes, call.writes))
            or (self.contains and _select((f"*{text}*" for text in self.contains), call.texts))
        )

    def _touches(self, patterns: list[str], paths: set[str]) -> set[str]:
        found = _select((_absolute(path, "*") for path in patterns), paths)
        found = {path.rstrip("/") for path in found}
        return found - _select(self.ignore, found)

    def _runs(self, command: str, call: ToolCall) -> bool:
        """Each stage of `command` must match a later stage of one pipeline."""
        reached: dict[int, int] | None = None  # by pipeline, the earliest stage that matched
        for program, *wanted in map(str.split, command.split("|")):
            found: dict[int, int] = {}
            for name in alternatives(program):
                for pipeline, stage, arguments in call.script.runs(name):
                    follows = reached is None or reached.get(pipeline, stage) < stage
                    if follows and self._has(wanted, set(map(call.relative, arguments))):
                        found[pipeline] = min(stage, found.get(pipeline, stage))
            if not (reached := found):
                return False
        return True

    def _has(self, wanted: list[str], arguments: set[str]) -> bool:
        arguments -= _select(self.ignore, arguments)
        return all(bool(_select([word.removeprefix("!")], arguments)) != (word[0] == "!") for word in wanted)
