"""Another program's HTTP server, started on a loopback port."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import IO

LOOPBACK = "127.0.0.1"


@contextmanager
def listening(command: Sequence[object], *, quiet: bool = False, **variables: str) -> Iterator[int]:
    """The port, once /health answers. The command must take --host and --port."""
    with started(command, subprocess.DEVNULL if quiet else None, **variables) as (_, port):
        yield port


@contextmanager
def started(
    command: Sequence[object], errors: int | IO[bytes] | None, **variables: str
) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    """As `listening`, with the process too. Its standard error goes to `errors`."""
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
    try:
        with closing(HTTPConnection(LOOPBACK, port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except ConnectionError:
        return False
