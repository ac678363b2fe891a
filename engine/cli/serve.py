"""forkscore serve: answer requests over HTTP."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from engine.cli.inputs import cluster, options
from engine.errors import SettingError
from engine.options import MAX_QUEUE
from engine.server.hangups import Hangups, Reloads
from engine.server.limits import DEEPEST, MIB, Limits


def _limit(help: str, most: int | None = None) -> Any:
    return Option(min=1, max=most, metavar="N", help=help)


def serve(
    context: Context,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback needs keys or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8090,
    api_keys_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="A KEY or NAME: KEY a line, added to those in FORKSCORE_API_KEYS."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve beyond loopback with no keys.")] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A further name that clients call a keyless server by. Repeatable."),
    ] = None,
    max_body_mib: Annotated[int, _limit("Largest body, after decompression.")] = Limits.body_mib,
    max_depth: Annotated[int, _limit("Deepest nesting of a state or a description.", DEEPEST)] = Limits.depth,
    max_questions: Annotated[int, _limit("Most questions in one request.")] = Limits.questions,
    max_request_tokens: Annotated[int, options.flag("max_request_tokens", "N")] = Limits.tokens,
    max_queue: Annotated[int, _limit("Most short requests in hand at once; more get a 429.")] = MAX_QUEUE,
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
    """Serve the System One API over HTTP. SIGHUP reloads the keys and the calibration."""
    hangups = context.with_resource(Hangups())  # before the imports, which take seconds

    from engine.core import Engine
    from engine.deciders.spec import local_model
    from engine.receipts.records import Receipts
    from engine.server.access import Access, KeySources
    from engine.server.app import create_app
    from engine.server.network import bind, frozen_heap, http_server, resolve, url_of

    keys = KeySources(api_keys_file)
    access = Access(keys.read(), tuple(allow_host or ()))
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
        _, address = resolve(host, port, loopback_only=loopback_only)
        with (
            cluster.on_cluster(ray, replicas, load) as (share, load),
            running(models(load, share), partial(front, access, limits, writer), address[0], port),
            hangups.reloading({"keys and calibration": _refuse_on_ray}),
        ):
            print(f"Serving {load['model']} at {url_of(address)} on the head node", file=sys.stderr)
            while True:  # until a signal; SIGHUP's handler would not run during a wait on a lock
                time.sleep(1)

    def reload_calibration(path: Path) -> str:
        engine.load_calibration(path)
        return engine.calibration.digest if engine.calibration else "none"

    reloads: Reloads = {}
    if api_keys_file:
        reloads["keys"] = lambda: f"{len(keys.read(access))} in all"
    if loading.calibration:
        reloads["calibration"] = partial(reload_calibration, loading.calibration)
    with (
        bind(host, port, loopback_only=loopback_only) as listener,
        Engine.load(**load) as engine,
        frozen_heap(),
        hangups.reloading(reloads),
    ):
        engine.prompter  # noqa: B018  a model with no tokenizer must fail now, not on every request
        server = http_server(create_app(engine, access, limits, writer))
        listener.listen()
        print(f"Serving {engine.name} at {url_of(listener.getsockname())}", file=sys.stderr)
        server.run([listener])


def _refuse_on_ray() -> str:
    """Ray restarts a process with its first arguments, which would bring a revoked key back."""
    raise SettingError("under --ray they change only with a restart")
