"""The listening socket and the HTTP server on it."""

import gc
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from engine.errors import SettingError
from engine.server import limits
from engine.server.access import KEYS_VARIABLE
from engine.server.connections import Server


def resolve(host: str, port: int, *, loopback_only: bool) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """The socket address for a host and port. With `loopback_only`, any other address is refused."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SettingError(f"--host {host!r} is not an address or a known name") from error
    # IPv4 first: a name such as localhost has both kinds, and every client can reach that one.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
        raise SettingError(
            f"other machines could reach --host {host}: set {KEYS_VARIABLE} or --api-keys-file, "
            "or pass --no-auth to let anyone in"
        )
    return family, address


def bind(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """Claim the address without listening, so that a bad one fails before a model has loaded."""
    family, address = resolve(host, port, loopback_only=loopback_only)
    # asyncio turns off Nagle's algorithm, worth 40 ms a reply, only if the socket names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # On Windows this option would let another process take the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise SettingError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from error
    return listener


def url_of(address: tuple[Any, ...]) -> str:
    """The URL of a socket address."""
    host, port = address[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: ASGIApp) -> uvicorn.Server:
    """An HTTP server for the app. Its `run` takes a list of bound sockets."""
    config = uvicorn.Config(
        app,
        log_level="error",  # uvicorn warns of every malformed request, so anyone could fill the log
        access_log=False,  # a URL is the caller's text, and logging it costs as much as routing it
        http="h11",
        ws="none",
        h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS + 1,  # for the receipts of dropped requests
    )
    return Server(config)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hide existing objects from the garbage collector, whose walk through torch stops every thread."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # or extension modules report leaks at exit
