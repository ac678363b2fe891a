"""Give up early on a failure that no retry can mend. The limit on attempts stays in the code.

python examples/retry_or_stop.py [DECIDER]    # default: $FORKSCORE_MODEL
"""

import sys
from collections.abc import Callable
from contextlib import closing

from engine import Noul
from engine.harness import Decider, Gate, open_decider

LASTING = Noul(
    instructions="Will the same step fail again if nothing is changed?",
    criteria={
        "true": "A lasting cause, such as a missing right",
        "false": "A passing one, such as a timeout",
    },
)
ATTEMPTS = 3


def stop_gate(decider: Decider) -> Gate:
    return Gate(decider, "lasting", LASTING, [("yes", 0.8, "stop")], on_error="retry")


def run(gate: Gate, step: Callable[[], str]) -> str:
    failures = []
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return f"{step()} on attempt {attempt}"
        except OSError as error:
            failures.append(str(error))
        if attempt < ATTEMPTS and gate.decide({"failures": failures}).action == "stop":
            break
    return f"stopped after attempt {attempt}: {failures[-1]}"


def upload(*failures: OSError) -> Callable[[], str]:
    """A pretend step, which raises each of `failures` before it works."""
    pending = iter(failures)

    def step() -> str:
        if failure := next(pending, None):
            raise failure
        return "uploaded"

    return step


def main(spec: str | None = None) -> None:
    flaky = upload(TimeoutError("the connection timed out"))
    hopeless = upload(*[PermissionError("this account may not write to the bucket")] * ATTEMPTS)
    with closing(open_decider(spec)) as decider:
        gate = stop_gate(decider)
        print(run(gate, flaky))
        print(run(gate, hopeless))


if __name__ == "__main__":
    main(*sys.argv[1:])
