"""forkscore serve: answer requests over HTTP."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from engine.cli import options
from engine.core import DEFAULT_MODEL, Engine


def serve(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback needs keys or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8090,
    api_keys_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="API keys, one a line, added to those in FORKSCORE_API_KEYS."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve beyond loopback with no keys.")] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A further name that clients call a keyless server by. Repeatable."),
    ] = None,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    token_budget: options.TokenBudget = None,
) -> None:
    """Serve the System One API over HTTP."""
    from engine.server.access import Access, SettingError, read_keys
    from engine.server.app import create_app
    from engine.server.network import bind, http_server, url_of

    access = Access(read_keys(api_keys_file), tuple(allow_host or ()))
    if no_auth and access.keys:
        raise SettingError("--no-auth contradicts the API keys that are set; drop one or the other")
    with (
        bind(host, port, loopback_only=not (access.keys or no_auth)) as listener,
        Engine.load(model, device=device, dtype=dtype, token_budget=token_budget) as engine,
    ):
        server = http_server(create_app(engine, access))
        listener.listen()
        print(f"Serving {engine.name} at {url_of(listener)}", file=sys.stderr)
        server.run([listener])
