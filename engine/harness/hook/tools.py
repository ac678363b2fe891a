"""The names of Claude Code's tools, so that a policy for a tool that does not exist can be refused."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# From Claude Code's tools reference. The last two lines are tools of earlier versions.
BUILT_IN_TOOLS = """
Agent Artifact AskUserQuestion Bash CronCreate CronDelete CronList Edit EndConversation EnterPlanMode
EnterWorktree ExitPlanMode ExitWorktree Glob Grep ListAgents ListMcpResourcesTool LSP Monitor NotebookEdit
PowerShell PushNotification Read ReadMcpResourceTool RemoteTrigger ReportFindings ScheduleWakeup SendFeedback
SendMessage SendUserFile ShareOnboardingGuide Skill SubagentHandback TaskCreate TaskGet TaskList TaskStop
TaskUpdate TodoWrite ToolSearch WaitForMcpServers WebFetch WebSearch Workflow Write
BashOutput KillBash KillShell LS MCPSearch MultiEdit NotebookRead SlashCommand Task TaskOutput TeamCreate
TeamDelete TodoRead
""".split()  # noqa: SIM905


def covers(names: Iterable[str], tool: str) -> bool:
    """Whether one of a policy's `names`, in which * stands for any text, is that of `tool`."""
    tool = tool.lower()
    # fnmatch compiles each name, so it gets only those that could match.
    return any(
        name == tool or (all(part in tool for part in name.split("*")) and fnmatchcase(tool, name))
        for name in map(str.lower, names)
    )


def exists(name: str, other_tools: list[str]) -> bool:
    """Whether any tool can have this name. An MCP tool's is mcp__SERVER__TOOL."""
    start, star, _ = name.lower().partition("*")
    if star and (start.startswith("mcp__") or "mcp__".startswith(start)):
        return True
    if start.startswith("mcp__") and "__" in start.removeprefix("mcp__"):
        return True
    return any(covers([name], tool) for tool in BUILT_IN_TOOLS + other_tools)
