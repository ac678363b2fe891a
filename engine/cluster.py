"""Joining a Ray cluster, and sharing it out among copies of a model."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from engine.errors import SettingError

# Settings of a node that stays on this machine. Given no count of TPUs, Ray may ask a metadata host.
LOCAL_NODE: dict[str, Any] = {
    "include_dashboard": False,
    "resources": {"TPU": 0},
    "object_store_memory": 200 * 10**6,
}


@contextmanager
def kept_local() -> Iterator[None]:
    """Nodes that start in here listen on loopback and contact no other host."""
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # that variable, as read on import
        # This process probes cloud metadata addresses even with the dashboard and usage reports off.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def joined(address: str) -> Iterator[None]:
    """`address` is HOST:PORT, "auto" for the cluster that this machine is in, or "local" for a new one."""
    local = address == "local"
    if not local and address != "auto":
        _require_listener(address)
    with kept_local() if local else nullcontext():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **LOCAL_NODE if local else {})
        except (ConnectionError, RuntimeError) as error:
            raise SettingError(f"cannot join --ray {address}: {error}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler aborts the clean-up
        try:
            yield
        finally:
            ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for minutes."""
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
        return "cuda" if self.gpus else "cpu"

    @property
    def actor_options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
