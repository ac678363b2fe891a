"""Joining a Ray cluster, and sharing it out among copies of a model."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self
from urllib.parse import urlsplit

import ray

from engine.errors import SettingError

# Settings of a node that stays on this machine. Given no count of TPUs, Ray may ask a metadata host.
LOCAL_NODE: dict[str, Any] = {
    "include_dashboard": False,
    "resources": {"TPU": 0},
    "object_store_memory": 200 * 10**6,
}
_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# What Ray has no public setting for: the owner and the name of a private attribute, and its replacement.
_LOCAL_OVERRIDES = (
    # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this on import. If true, a node leaves loopback.
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
    # The dashboard's process probes cloud metadata addresses, even with its pages and usage reports off.
    ("ray._private.node:Node", "start_api_server", lambda *_, **__: None),
)


@contextmanager
def kept_local() -> Iterator[None]:
    """Nodes that start in here listen on loopback and contact no other host, or else this raises first."""
    with ExitStack() as undo:
        for path, name, replacement in _LOCAL_OVERRIDES:
            try:
                owner = resolve_name(path)
                undo.callback(setattr, owner, name, getattr(owner, name))
            except (ImportError, AttributeError):
                raise SettingError(
                    f"--ray local cannot keep Ray {ray.__version__} on this machine, because it has no "
                    f"{path}.{name}. Install a supported version: pip install 'forkscore[ray]'"
                ) from None
            setattr(owner, name, replacement)
        undo.callback(_restore_environment, dict(os.environ))  # all of it, since Ray sets variables too
        os.environ.update(_LOCAL_ENVIRONMENT)
        yield


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


@contextmanager
def joined(address: str) -> Iterator[list[dict[str, float]]]:
    """Join a cluster, and yield each live node's resources. `address` is HOST:PORT, "auto" or "local"."""
    local = address == "local"  # a new cluster; "auto" is the one that this machine is in
    if not local and address != "auto":
        _require_listener(address)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with kept_local() if local else nullcontext():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **LOCAL_NODE if local else {})
        except (ConnectionError, RuntimeError) as error:
            raise SettingError(f"cannot join --ray {address}: {error}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler aborts the clean-up
        try:
            yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, on_sigterm)


def _require_listener(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it should be HOST:PORT, auto or local")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot join --ray {address}: {error}") from None


@dataclass(frozen=True)
class Share:
    """How many copies of the model run, and what each one reserves."""

    replicas: int
    cpus: int  # Ray makes this the number of torch's threads
    gpus: int

    @classmethod
    def of(cls, nodes: list[dict[str, float]], device: str, replicas: int | None) -> Self:
        """A GPU each, or else as many cores each as fit. `nodes` holds each machine's resources."""
        if device not in ("auto", "cpu", "cuda"):
            raise SettingError(
                f"on Ray, the device is auto, cpu or cuda, and Ray picks the GPU; got {device}"
            )
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        if device == "cuda" or (device == "auto" and gpus):
            return cls(replicas or max(gpus, 1), 1, 1)
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        replicas = replicas or len(cores)
        sizes = range(1, max(cores) + 1)
        return cls(replicas, max((n for n in sizes if sum(c // n for c in cores) >= replicas), default=1), 0)

    @property
    def device(self) -> str:
        """The `device` that each replica loads on."""
        return "cuda" if self.gpus else "cpu"

    @property
    def actor_options(self) -> dict[str, Any]:
        """What each replica's actor asks Ray for."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}
