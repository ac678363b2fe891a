"""Starting commands, servers and busy processes, and measuring what a command costs."""

import os
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = "127.0.0.1"
FORKSCORE = [sys.executable, "-m", "engine"]


def run_forkscore(arguments: Sequence[object], stdin: str = "", **variables: str) -> str:
    """The output of a `forkscore` command. If it fails, this raises with its last line of errors."""
    command = [*FORKSCORE, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


@contextmanager
def started(
    command: Sequence[object], errors: int | IO[bytes] | None = None, **variables: str
) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    """A server's process and loopback port, once /health answers. The command takes --host and --port."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", LOOPBACK, "--port", str(port)]
    with subprocess.Popen(words, env=os.environ | variables, stderr=errors) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise RuntimeError(f"the server exited with status {server.returncode}")
                time.sleep(0.02)
            yield server, port
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Run that many processes, each of which keeps one core busy."""
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


class CommandCost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # peak resident memory

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, CPU {self.cpu_seconds:.1f} s, {self.megabytes:.0f} MB"


def command_cost(command: Sequence[object], folder: Path | None = None, **variables: str) -> CommandCost:
    """Run a command of this clone, with its output hidden, and measure it."""
    words, environment = list(map(str, command)), os.environ | variables | {"PYTHONPATH": str(ROOT)}
    start = time.perf_counter()
    with TemporaryFile("w+") as errors:
        child = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{errors.read()}")
    return CommandCost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes(usage) / 1e6)


def peak_bytes(usage: resource.struct_rusage) -> int:
    """The most resident bytes that a process has ever held. Linux reports KiB, and macOS bytes."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
