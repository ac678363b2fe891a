"""Starting commands, servers and busy processes, and reading a process's memory."""

import os
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import IO

import psutil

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


def resident(pid: int | None = None) -> int:
    """A process's resident bytes, by default this one's. One that has ended has none."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).memory_info().rss
    return 0


def sampled_peak(pid: int, is_done: Callable[[], bool], interval: float) -> int:
    """A process's most resident bytes, sampled every `interval` seconds until some work is done."""
    peak = 0
    while not is_done():
        peak = max(peak, resident(pid))
        time.sleep(interval)
    return peak


def lifetime_peak(usage: resource.struct_rusage) -> int:
    """The most resident bytes that a process has ever held. Linux reports KiB, and macOS bytes."""
    return usage.ru_maxrss * (1 if psutil.MACOS else 1024)
