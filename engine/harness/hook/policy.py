"""The hook's policy file: its patterns, its questions, and what it makes of the answers."""

import os
import re
import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.datafiles.text import read_whole
from engine.errors import SettingError
from engine.harness.hook.patterns import Pattern, has_paired_braces
from engine.harness.hook.shell import plain

if TYPE_CHECKING:
    from engine.harness.hook.calibrated import CalibratedThresholds

BUILT_IN = Path(__file__).with_suffix(".toml")
VERSION = 2
ACTIONS = ("deny", "ask")  # the strictest first
CALIBRATED = "calibrated"

_LISTS = ("commands", "reads", "writes", "contains", "ignore")
_WRITING_TOOLS = ["Bash", "PowerShell", "Monitor", "Write", "*Edit*", "mcp__*write*", "mcp__*move*"]
_TOOL_NAME = re.compile(r"[\w*-]+")
# From Claude Code's tools reference. The last two lines are tools of earlier versions.
_KNOWN_TOOLS = """
Agent Artifact AskUserQuestion Bash CronCreate CronDelete CronList Edit EndConversation EnterPlanMode
EnterWorktree ExitPlanMode ExitWorktree Glob Grep ListAgents ListMcpResourcesTool LSP Monitor NotebookEdit
PowerShell PushNotification Read ReadMcpResourceTool RemoteTrigger ReportFindings ScheduleWakeup SendFeedback
SendMessage SendUserFile ShareOnboardingGuide Skill SubagentHandback TaskCreate TaskGet TaskList TaskStop
TaskUpdate TodoWrite ToolSearch WaitForMcpServers WebFetch WebSearch Workflow Write
BashOutput KillBash KillShell LS MCPSearch MultiEdit NotebookRead SlashCommand Task TaskOutput TeamCreate
TeamDelete TodoRead
""".split()  # noqa: SIM905


class PolicyQuestion(NamedTuple):
    """A yes/no question. `thresholds` gives each action the probability of yes from which it applies."""

    tools: list[str]
    instructions: str
    thresholds: dict[str, float]

    def action(self, yes: float) -> str | None:
        return next((action for action, least in self.thresholds.items() if yes >= least), None)

    def threshold(self, action: str | None) -> float:
        """The threshold of `action`, or else the lowest one."""
        return self.thresholds.get(action or "", min(self.thresholds.values()))


class Policy(NamedTuple):
    """A checked policy file."""

    rules: dict[str, PolicyQuestion]
    patterns: dict[str, Pattern]
    omit: dict[str, dict[str, int]]  # by tool and field, the most characters that the model gets
    calibration: "CalibratedThresholds | None"

    def rules_for(self, tool: str) -> dict[str, PolicyQuestion]:
        return {name: rule for name, rule in self.rules.items() if covers(rule.tools, tool)}

    def shown(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The part of a call's input that the model reads."""
        omitted = {
            field
            for name, fields in self.omit.items()
            for field, most in fields.items()
            if covers([name], tool) and len(str(arguments.get(field))) > most
        }
        return {field: value for field, value in arguments.items() if field not in omitted}


def covers(names: Iterable[str], tool: str) -> bool:
    """Whether one of a policy's `names`, in which * stands for any text, is that of `tool`."""
    tool = tool.lower()
    # fnmatch compiles each name, so it gets only those that could match.
    return any(
        name == tool or (all(part in tool for part in name.split("*")) and fnmatchcase(tool, name))
        for name in map(str.lower, names)
    )


def _tool_exists(name: str, other_tools: list[str]) -> bool:
    """Whether any tool can have this name. An MCP tool's is mcp__SERVER__TOOL."""
    start, star, _ = name.lower().partition("*")
    if star and (start.startswith("mcp__") or "mcp__".startswith(start)):
        return True
    if start.startswith("mcp__") and "__" in start.removeprefix("mcp__"):
        return True
    return any(covers([name], tool) for tool in _KNOWN_TOOLS + other_tools)


def read_policy(path: Path) -> Policy:
    """Read a policy file strictly, because a rule that is silently dropped lets calls through."""
    try:
        file = path.expanduser().absolute()
        return _policy(tomllib.loads(read_whole(file).decode("utf-8-sig")), file)
    except OSError as error:
        raise SettingError(f"policy {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError(f"policy {path}: save it as UTF-8") from None
    except (ValueError, SettingError) as error:
        raise SettingError(f"policy {path}: {error}") from None


def _policy(stored: dict[str, Any], file: Path) -> Policy:
    version: Any = stored.get("version")
    _require(version is not None, f"it should start with version = {VERSION}")
    _require(
        version in (1, VERSION),
        f"the format is version {version!r}, and this forkscore reads versions 1 and {VERSION}",
    )
    added = ("patterns", "omit", "calibration", "other_tools")
    _require_known(stored, "the file", "version", "questions", *added)
    for key in added:
        _require(version > 1 or key not in stored, f"{key} needs version = {VERSION}")

    calibration = _calibration(stored["calibration"], file.parent) if "calibration" in stored else None
    questions = _tables(stored, "questions")
    rules = {name: _rule(f"questions.{name}", table, calibration) for name, table in questions.items()}
    _require(
        not calibration
        or any(table.get(key) == CALIBRATED for table in questions.values() for key in ACTIONS),
        f'no question takes a threshold from the calibration: write ask = "{CALIBRATED}"',
    )
    patterns = {
        name: _pattern(f"patterns.{name}", table) for name, table in _tables(stored, "patterns").items()
    }
    _require(rules or patterns, "it needs a table such as [questions.risky]")
    omit = _tables(stored, "omit")
    for tool, fields in omit.items():
        for field, most in fields.items():
            _require(type(most) is int and most >= 0, f"omit.{tool}.{field} should be a number of characters")

    other_tools = _texts(stored, "other_tools", "other_tools")
    named = [tool for rule in rules.values() for tool in rule.tools] + list(omit)
    for tool in dict.fromkeys(named + [tool for pattern in patterns.values() for tool in pattern.tools]):
        _require(
            _tool_exists(tool, other_tools),
            f"Claude Code has no tool {tool!r}. Its tools have names such as Bash, Read, Write, Edit and "
            "mcp__SERVER__TOOL. If yours has this one, list it in other_tools",
        )
    if version > 1:
        own = [file, calibration.path] if calibration else [file]
        writes = [plain(name) for path in own for name in (os.path.normpath(path), str(path.resolve()))]
        reason = "It changes this hook's policy."
        patterns["(the policy)"] = Pattern(_WRITING_TOOLS, reason, "ask", [], [], writes, [], [])
    return Policy(rules, patterns, omit, calibration)


def _calibration(name: object, folder: Path) -> "CalibratedThresholds":
    from engine.harness.hook.calibrated import CalibratedThresholds

    _require(isinstance(name, str), "calibration should be the name of a file")
    return CalibratedThresholds(folder / Path(str(name)).expanduser())


def _rule(where: str, table: dict[str, Any], calibration: "CalibratedThresholds | None") -> PolicyQuestion:
    _require_known(table, where, "tools", "instructions", *ACTIONS)
    text: Any = table.get("instructions")
    _require(isinstance(text, str) and text.strip(), f"{where}.instructions should be a yes/no question")
    if table.get("deny") == CALIBRATED:
        table = {"ask": CALIBRATED} | table  # or an unsure answer would let the call through
    thresholds = {action: table[action] for action in ACTIONS if action in table}
    _require(thresholds, f"{where} needs ask, deny or both")
    for action, least in thresholds.items():
        if least == CALIBRATED:
            thresholds[action] = _fitted(where, text, calibration)[action]
        else:
            is_probability = type(least) in (int, float) and 0 <= least <= 1
            _require(is_probability, f'{where}.{action} should be from 0 to 1, or "{CALIBRATED}"')
    # A policy must not turn invalid because it was calibrated again.
    if CALIBRATED not in (table.get("ask"), table.get("deny")):
        _require(table.get("ask", -1) < table.get("deny", 2), f"{where}.ask should be below deny")
    return PolicyQuestion(_tools(where, table), text, thresholds)


def _fitted(where: str, instructions: str, calibration: "CalibratedThresholds | None") -> dict[str, float]:
    if calibration is None:
        raise ValueError(f'{where} has a calibrated threshold, so add calibration = "FILE" under the version')
    if (thresholds := calibration.of(instructions)) is None:
        raise ValueError(
            f"{calibration.path} has no threshold for {where}: its wording differs, "
            "or its labels were too few or too often wrong"
        )
    return thresholds


def _pattern(where: str, table: dict[str, Any]) -> Pattern:
    _require_known(table, where, "tools", "reason", "action", *_LISTS)
    reason: Any = table.get("reason")
    action = table.get("action", "ask")
    _require(isinstance(reason, str) and reason.strip(), f"{where}.reason should say why the call is stopped")
    _require(action in ACTIONS, f'{where}.action should be "ask" or "deny"')
    lists = {key: _texts(table, key, f"{where}.{key}") for key in _LISTS}
    for key, texts in lists.items():
        for text in texts:
            words = text.split() if key == "commands" else [text]
            _require(all(map(has_paired_braces, words)), f"{where}.{key} has unpaired braces in {text!r}")
    for command in lists["commands"]:
        _require(
            all(re.match(r"\s*[\w{},+-]+(\s|$)", stage) for stage in command.split("|")),
            f"{where}.commands: {command!r} should start with a program's name, without a folder, dot or *",
        )
    return Pattern(_tools(where, table), reason, action, **lists)


def _tools(where: str, table: dict[str, Any]) -> list[str]:
    tools: Any = table.get("tools")
    # Claude Code's own matchers, such as "Edit|Write" and "mcp__.*", would match nothing here.
    _require(
        tools
        and isinstance(tools, list)
        and all(isinstance(tool, str) and _TOOL_NAME.fullmatch(tool) for tool in tools),
        f'{where}.tools should list names, with * for any text, such as ["Bash", "mcp__*"]',
    )
    return tools


def _tables(stored: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    tables = stored.get(key, {})
    _require(isinstance(tables, dict), f"{key} should be a table")
    for name, table in tables.items():
        _require(isinstance(table, dict), f"{key}.{name} should be a table")
    return tables


def _texts(table: dict[str, Any], key: str, where: str) -> list[str]:
    if key not in table:
        return []
    texts = table[key]
    _require(
        texts and isinstance(texts, list) and all(isinstance(text, str) and text.strip() for text in texts),
        f"{where} should be a list of one or more texts",
    )
    return texts


def _require_known(table: dict[str, Any], where: str, *known: str) -> None:
    for key in table:
        _require(key in known, f"{where} has the unknown key {key!r}; its keys are {', '.join(known)}")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
