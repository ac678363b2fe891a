"""forkscore hook: gate Claude Code's tool calls.

Claude Code runs the tool when a hook crashes or hangs, so every failure here ends in an `ask` and status 0.
It uses argparse because importing Typer would take half of the hook's time.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from engine.cli.render.text import printable
from engine.deciders.keys import LOCAL_SERVER
from engine.errors import EngineError, SettingError
from engine.harness.hook.judge import EVENT, Check, Ruling, choose_decider, strictest, within
from engine.harness.hook.policy import BUILT_IN, read_policy
from engine.receipts.records import Receipts

_DEADLINE_SECONDS = 10
_RECEIPT_SECONDS = 0.5
_LONGEST_REASON = 2000
_HELD_OUT_CALLS = BUILT_IN.with_name("calls") / "held_out.jsonl"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingError(message)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise ValueError
    return float(text)


def _parser() -> ArgumentParser:
    parser = _Parser(
        "forkscore hook",
        description="Read a Claude Code PreToolUse event and print deny, ask or nothing. Any failure asks.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--url", help=f"A running server. Default: the one in $FORKSCORE_MODEL, or {LOCAL_SERVER}.")
    add("--policy", type=Path, default=BUILT_IN, metavar="FILE", help="A TOML policy. Default: %(default)s.")
    add(
        "--deadline",
        type=seconds,
        default=_DEADLINE_SECONDS,
        metavar="SECONDS",
        help="When to give up and ask. Default: %(default)s.",
    )
    add("--receipts", metavar="FILE", help="Append a receipt of each decision to this file.")
    add("--keep-state", action="store_true", help="Store the tool calls in the receipts too.")
    add("--shadow", action="store_true", help="Stop no call, and log in --receipts what would be stopped.")
    add(
        "--check",
        nargs="?",
        type=Path,
        const=_HELD_OUT_CALLS,
        metavar="FILE",
        help="Measure the server and the policy on labelled calls, by default the built-in ones.",
    )
    add("--encoding", help="The encoding of the file for --check. Default: UTF-8.")
    return parser


def _parse(arguments: Sequence[str], options: Namespace) -> None:
    """Fills in `options` as far as it gets, so that a misuse has a receipt too."""
    _parser().parse_args(arguments, options)
    for option in ("--policy", "--check"):
        if _times_given(option, arguments) > 1:
            raise SettingError(f"{option} is given twice, and the hook takes one file")
    if options.encoding and options.check is None:
        raise SettingError("--encoding needs --check")
    if options.keep_state and options.receipts is None:
        raise SettingError("--keep-state needs --receipts")
    if options.shadow and options.receipts is None:
        raise SettingError("--shadow needs --receipts")


def _times_given(option: str, arguments: Sequence[str]) -> int:
    return sum(argument.partition("=")[0] == option for argument in arguments)


def _run_check(arguments: Sequence[str]) -> None:
    """A person runs --check, so here a failure is an error and not an `ask`."""
    from engine.cli import hook_check

    options = Namespace()
    try:
        _parse(arguments, options)
    except SettingError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    try:
        hook_check.run(options)
    except (EngineError, OSError) as error:
        sys.exit(f"Error: {printable(str(error))}")


def run(arguments: Sequence[str]) -> None:
    """Run the command, and print its decision if it has one."""
    if _times_given("--check", arguments):
        _run_check(arguments)
    elif ruling := _rule(arguments):
        reason = printable(f"forkscore: {ruling.reason}")
        if len(reason) > _LONGEST_REASON:
            reason = reason[:_LONGEST_REASON] + "…"
        decision = {
            "hookEventName": EVENT,
            "permissionDecision": ruling.action,
            "permissionDecisionReason": reason,
        }
        print(json.dumps({"hookSpecificOutput": decision}), flush=True)


def _rule(arguments: Sequence[str]) -> Ruling | None:
    options, check = Namespace(), Check()
    misuse = error = None
    try:
        _parse(arguments, options)
        check.decider = choose_decider(options.url)
    except SettingError as caught:
        misuse = caught
    in_shadow = options.shadow and not misuse

    def judge() -> Ruling | None:
        # Not sys.stdin itself: Python aborts at exit if a thread still holds that object's lock.
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            check.read(stream)
        if misuse:  # only now, so that Claude Code's write does not meet a broken pipe
            raise misuse
        return check.judge(read_policy(options.policy), check.decider)

    def record() -> None:
        receipts = Receipts(options.receipts, keep_state=options.keep_state)
        check.record(receipts, "hook-shadow" if in_shadow else "hook", ruling, error)

    def on_failure(failure: str, earlier: Ruling | None = None) -> Ruling | None:
        if earlier:  # a denial must not soften into a question
            return Ruling(earlier.action, f"{failure} {earlier.reason}")
        return None if check.decider == "null" else Ruling("ask", failure)  # null turns the hook off

    try:
        ruling = within(options.deadline, judge)
    except Exception as caught:
        error = caught
        ruling = on_failure(f"This call was not checked: {error}.", strictest(check.matched))
    if options.receipts is not None and (error or check.rules or check.matched):
        try:
            within(_RECEIPT_SECONDS, record)
        except Exception as caught:
            return on_failure(f"No receipt was stored: {caught}.", None if in_shadow else ruling)
    return None if in_shadow else ruling
