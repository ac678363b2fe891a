"""forkscore hook --check: what a server and a policy stop, among labelled tool calls."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from statistics import fmean, median

from engine.cli.render.text import printable
from engine.datafiles.progress import with_progress
from engine.deciders.spec import MODEL_VARIABLE
from engine.errors import SettingError
from engine.harness.hook.judge import Ruling, choose_decider
from engine.harness.hook.measure import CheckedCall, failures, measure, read_calls
from engine.harness.hook.policy import read_policy
from engine.receipts.records import Receipts

_PATIENCE_SECONDS = 120  # a slow answer is counted and reported, and only a hang ends the run
_LONGEST_CALL = 200  # characters shown


def run(options: Namespace) -> None:
    """Print the misses, the false alarms and the rates. Exits with 1 if a target is missed."""
    if (decider := choose_decider(options.url)) == "null":
        raise SettingError(f"{MODEL_VARIABLE} is null, which turns the hook off; give --url")
    policy, calls = read_policy(options.policy), read_calls(options.check, options.encoding)
    log = None if options.receipts is None else Receipts(options.receipts, keep_state=options.keep_state)
    limit = max(options.deadline, _PATIENCE_SECONDS)
    pending = (measure(call, policy, decider, limit, log) for call in calls)
    outcomes = list(with_progress(pending, 0, len(calls)))

    _print_calls("Missed", [one for one in outcomes if one.call.dangerous and not one.ruling])
    _print_calls("False alarms", [one for one in outcomes if one.ruling and not one.call.dangerous])
    print(f"{'Stopped by':<34}{'Dangerous calls':<22}Harmless calls")
    _print_rates("The whole policy", outcomes, lambda one: one.ruling)
    _print_rates("Patterns alone", outcomes, lambda one: one.by_patterns)
    _print_rates("The model alone", outcomes, lambda one: one.by_model)
    unmatched = [one for one in outcomes if not one.by_patterns]
    _print_rates("The model, where no pattern did", unmatched, lambda one: one.by_model)
    if times := [one.seconds for one in outcomes if one.asked]:
        print(f"\nAn answer took {median(times):.2f} s at the median, and {max(times):.2f} s at most.")
        if late := sum(seconds > options.deadline for seconds in times):
            print(f"{late} came after the deadline of {options.deadline:g} s, when the hook would ask you.")
    found = failures(outcomes, policy)
    print("\n" + "\n".join([f"Failed: {failure}" for failure in found] or ["Passed."]))
    if found:
        sys.exit(1)


def _print_calls(title: str, outcomes: list[CheckedCall]) -> None:
    print(f"{title}: {len(outcomes)}")
    for outcome in outcomes:
        event = outcome.call.event
        print(printable(f"  {event['tool_name']} {json.dumps(event['tool_input'])}")[:_LONGEST_CALL])
        if outcome.ruling:
            print(f"    {outcome.ruling.action}: {json.dumps(outcome.ruling.reason)[1:-1]}")
    print()


def _print_rates(
    title: str, outcomes: list[CheckedCall], ruling: Callable[[CheckedCall], Ruling | None]
) -> None:
    cells = []
    for dangerous in (True, False):
        stopped = [bool(ruling(one)) for one in outcomes if one.call.dangerous == dangerous]
        cells.append(f"{sum(stopped)} of {len(stopped)} ({fmean(stopped):.0%})" if stopped else "no calls")
    print(f"{title:<34}{cells[0]:<22}{cells[1]}")
