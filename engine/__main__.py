"""The forkscore command, as a process of its own."""

import gc
import os
import sys

from engine.cli import main


def process() -> None:
    """Run a command, with the process-wide settings that only a program may choose."""
    # `ask` is short-lived, and would spend a third of its time collecting garbage and unloading modules.
    if is_brief := sys.argv[1:2] == ["ask"]:
        gc.set_threshold(100_000)
    if sys.argv[1:2] == ["serve"] and sys.platform != "win32":
        import signal

        # A reload must not end a server that is starting. `serve` reads its files only once it catches this.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        main()
    except SystemExit as end:
        if is_brief and not end.code:
            sys.stdout.flush()
            os._exit(0)
        raise


if __name__ == "__main__":
    process()
