"""forkscore serve: answer requests over HTTP."""

import sys
import threading
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from engine.cli import cluster, options
from engine.defaults import MAX_QUEUE
from engine.errors import SettingError
from engine.server.limits import DEEPEST, MIB, Limits


@options.with_loading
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
    max_body_mib: Annotated[
        int, Option(min=1, metavar="N", help="Largest body, after decompression.")
    ] = Limits.body_mib,
    max_depth: Annotated[
        int, Option(min=1, max=DEEPEST, metavar="N", help="Deepest nesting of a state or a description.")
    ] = Limits.depth,
    max_questions: Annotated[
        int, Option(min=1, metavar="N", help="Most questions in one request.")
    ] = Limits.questions,
    max_request_tokens: Annotated[
        int, Option(min=1, metavar="N", help="Most distinct tokens in one request.")
    ] = Limits.tokens,
    max_queue: Annotated[
        int, Option(min=1, metavar="N", help="Most short requests in hand at once; more get a 429.")
    ] = MAX_QUEUE,
    cache_mib: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Memory for the prefix cache; 0 turns it off. Default: by device."),
    ] = None,
    receipts: Annotated[
        Path | None, Option(metavar="FILE", help="Append a receipt of each decision to this file.")
    ] = None,
    keep_state: Annotated[
        bool, Option("--keep-state", help="Store states and questions in the receipts too.")
    ] = False,
    ray: cluster.Ray = None,
    replicas: cluster.Replicas = None,
    model: options.Model = None,
    tune: options.Tune = True,
    *,
    loading: options.Loading,
) -> None:
    """Serve the System One API over HTTP."""
    from engine.core import Engine
    from engine.harness.receipts import Receipts
    from engine.harness.spec import local_model
    from engine.server.access import Access, read_keys
    from engine.server.app import create_app
    from engine.server.network import bind, frozen_heap, http_server, resolve, url_at, url_of

    access = Access(read_keys(api_keys_file), tuple(allow_host or ()))
    if no_auth and access.keys:
        raise SettingError("--no-auth contradicts the API keys that are set; drop one or the other")
    if keep_state and receipts is None:
        raise SettingError("--keep-state needs --receipts")
    cluster.check(ray, replicas)
    load: dict[str, Any] = loading.given() | {
        "model": local_model(model, "serve"),
        "tune": tune,
        "cache_bytes": None if cache_mib is None else cache_mib * MIB,
        "max_queue": max_queue,
        "max_request_tokens": max_request_tokens,
    }
    writer = None if receipts is None else Receipts(receipts, keep_state=keep_state)
    limits = Limits(max_body_mib, max_depth, max_questions, max_request_tokens)
    loopback_only = not (access.keys or no_auth)
    if ray is not None:
        from engine.server.ray.app import front, models, running

        if not port:
            raise SettingError("--ray needs a fixed --port")
        _, (address, *_) = resolve(host, port, loopback_only=loopback_only)
        with (
            cluster.on_cluster(ray, replicas, load) as (share, load),
            running(models(load, share), partial(front, access, limits, writer), address, port),
        ):
            print(f"Serving {load['model']} at {url_at(address, port)} on the head node", file=sys.stderr)
            threading.Event().wait()  # for a signal
        return
    with (
        bind(host, port, loopback_only=loopback_only) as listener,
        Engine.load(**load) as engine,
        frozen_heap(),
    ):
        engine.prompter  # noqa: B018  a model with no tokenizer must fail now, not on every request
        server = http_server(create_app(engine, access, limits, writer))
        listener.listen()
        print(f"Serving {engine.name} at {url_of(listener)}", file=sys.stderr)
        server.run([listener])
