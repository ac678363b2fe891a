"""What `serve` and `batch` share to run on Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from engine.errors import SettingError

if TYPE_CHECKING:
    from engine.cluster import Share

Ray = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto or local.")
]
Replicas = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Copies of the model on Ray. Default: one per GPU, or per machine."),
]


def check(address: str | None, replicas: int | None) -> None:
    """Refuse --ray and --replicas where they cannot work."""
    if address is None and replicas is not None:
        raise SettingError("--replicas needs --ray")
    if address is not None and find_spec("ray") is None:
        raise SettingError("--ray needs an extra: pip install 'forkscore[ray]'")


@contextmanager
def on_cluster(
    address: str, replicas: int | None, load: dict[str, Any]
) -> Iterator[tuple["Share", dict[str, Any]]]:
    """Join the cluster. Yields each replica's share, and `Engine.load`'s arguments fitted to a replica."""
    from engine.cluster import Share, joined

    # Workers have other working directories, so local paths are made absolute.
    paths = {name: load[name] for name in ("model", "adapter", "calibration", "template") if name in load}
    load = load | {name: str(Path(path).absolute()) for name, path in paths.items() if Path(path).exists()}
    load = pinned(load)
    with joined(address) as nodes:
        share = Share.of(nodes, load.get("device", "auto"), replicas)
        unit = "GPU" if share.gpus else "CPU"
        if (count := int(sum(node.get(unit, 0) for node in nodes))) < share.replicas:
            lack = f"{share.replicas} {unit}s are needed, and the cluster has {count}"
            if address == "local":
                raise SettingError(lack)
            print(f"{lack}; the other copies wait for it to grow.", file=sys.stderr)
        yield share, load | {"device": share.device}


def pinned(load: dict[str, Any]) -> dict[str, Any]:
    """`load`, with the commit that this machine would take. Other nodes may have cached other commits."""
    from engine.checkpoint.hub_client import resolve

    if not Path(load["model"]).expanduser().exists():
        with suppress(Exception):  # the workers may have what this machine lacks, and otherwise say why not
            return load | {"revision": resolve(load["model"], load.get("revision")).commit}
    return load
