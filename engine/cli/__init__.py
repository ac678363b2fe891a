"""The forkscore command."""

import sys


def main() -> None:
    """Run the command that `sys.argv` names."""
    # The hook runs before every tool call of an agent, and cannot wait for Typer and the other commands.
    if sys.argv[1:2] == ["hook"]:
        from engine.cli import hook

        hook.run(sys.argv[2:])
    else:
        from engine.cli import commands

        commands.run()
