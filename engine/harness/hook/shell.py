"""Splits a shell script into commands, in time linear in its length. It runs and expands nothing.

It reads what Bash and PowerShell have in common, which is enough to tell a command from a quoted mention
of one. Words come out in lower case, without quotes, and with / for a backslash and ~ for $HOME.
"""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<skip> \#[^\n]* | \\\r?\n | \d?>&\d )
      | (?P<redirect> [\d&]?>[>&|]? | <+ )
      | (?P<end> \|\| | [;&()`\n] )
      | (?P<pipe> \|&?\s* )
      | (?P<word> (?: [^\s'"\\;&|()<>`]+ | \\[^\r\n] | '[^']*'? | "(?:[^"\\]+|\\.)*+"? )++ )""",
    re.VERBOSE | re.DOTALL,
)
_HOME = re.compile(r"^(\$home|\$\{home\}|\$env:userprofile)(?=/|$)")
_QUOTING_DEPTH = 2  # enough for: ssh host "sh -c '...'"

# These run their arguments, so any of those may be a program, and a quoted one a script.
_RUNNERS = """
! { bash bundle busybox cmd command do doas docker elif else env eval exec find if kubectl nice nohup npx pnpm
podman poetry powershell pwsh sh ssh su sudo then time timeout until uv uvx watch while xargs yarn zsh
""".split()  # noqa: SIM905
_COPIERS = "copy copy-item cp install ln rsync scp"  # they read their arguments and write the last
_READERS = "base64 bat cat curl diff get-content head less more od sort strings tail tar type xxd zip"
_FILTERS = "awk grep jq rg sed"  # their first operand is an expression, and they read the rest
_WRITERS = "add-content chmod chown del move-item mv out-file remove-item rm set-content tee truncate unlink"
_WRITING_OPTIONS = {"sed": ("-i", "--in-place"), "perl": ("-i", "-pi"), "curl": ("-o",), "wget": ("-o",)}


def plain(word: str) -> str:
    return _HOME.sub("~", word.lower().replace("'", "").replace('"', "").replace("\\", "/"))


class Script:
    """A parsed script: the programs that it runs, and the files that it reads and writes."""

    def __init__(self, text: str) -> None:
        # By program, for each command that runs it: pipeline, stage, words, and its place among them.
        self._runs: dict[str, list[tuple[int, int, list[str], int]]] = {}
        self._pipelines = 0
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self._parse(text, 0)
        self._find_files()

    def runs(self, program: str) -> Iterator[tuple[int, int, list[str]]]:
        """The pipeline's number, the stage in it and the arguments, for each command that runs `program`."""
        for pipeline, stage, words, at in self._runs.get(program, ()):
            yield pipeline, stage, words[at + 1 :]

    def _parse(self, text: str, depth: int) -> None:
        self._pipelines += 1
        pipeline, stage, redirect = self._pipelines, 0, ""
        words: list[str] = []
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "word" and redirect:
                (self.writes if ">" in redirect else self.reads).add(plain(token[0]))
                redirect = ""
            elif token.lastgroup == "word":
                words.append(token[0])
            elif token.lastgroup == "redirect":
                redirect = token[0]
            elif token.lastgroup != "skip":
                self._add(words, pipeline, stage, depth)
                words, stage, redirect = [], stage + 1, ""
                if token.lastgroup == "end":
                    self._pipelines += 1
                    pipeline = self._pipelines
        self._add(words, pipeline, stage, depth)

    def _add(self, quoted: list[str], pipeline: int, stage: int, depth: int) -> None:
        words = [plain(word) for word in quoted]
        first = next((at for at, word in enumerate(words) if "=" not in word), None)  # after NAME=value
        if first is None:
            return
        is_runner = _program(words[first]) in _RUNNERS
        places = range(first, len(words) if is_runner else first + 1)
        for program, at in {_program(words[at]): at for at in reversed(places)}.items():
            self._runs.setdefault(program, []).append((pipeline, stage, words, at))
        for word in quoted if depth < _QUOTING_DEPTH else ():
            substitutes = word.startswith('"') and "$(" in word and "<<" not in word
            if substitutes or (is_runner and word[0] in "'\""):
                self._parse(word[1:].removesuffix(word[0]), depth + 1)

    def _find_files(self) -> None:
        for arguments in self._arguments(_READERS):
            self.reads.update(word.rpartition("@")[2] for word in arguments)  # curl names a file as @path
        for arguments in self._arguments(_FILTERS):
            self.reads.update([word for word in arguments if not word.startswith("-")][1:])
        for arguments in self._arguments(_WRITERS):
            self.writes.update(arguments)
        for arguments in self._arguments(_COPIERS):
            self.reads.update(arguments[:-1])
            self.writes.update(arguments[-1:])
        for program, option in _WRITING_OPTIONS.items():
            for arguments in self._arguments(program):
                if any(word.startswith(option) for word in arguments):
                    self.writes.update(arguments)

    def _arguments(self, programs: str) -> Iterator[list[str]]:
        return (arguments for program in programs.split() for _, _, arguments in self.runs(program))


def _program(word: str) -> str:
    """Without its folder or extension: /sbin/mkfs.ext4 is mkfs."""
    return word.rpartition("/")[2].partition(".")[0]
