"""Prefix-aware routing: a request goes to the replica that is likely to have its prefix in the cache."""

import json
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Mapping

import numpy as np
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from engine.server.routes import MODEL_ROUTES

MAX_PREFIX_BYTES = 2**20
MAX_KEPT_BYTES = 64 * 2**20
MAX_PREFIXES = 16_384
MARGIN_BYTES = 16  # unrelated conversations can open with a few of the same words
SLACK_REQUESTS = 8  # a request leaves its replica at twice the least load, plus this many
# Ray moves on from a replica that is slow to answer a probe. It allows twice as long for each new try.
_PROBES = 5


def prefix_of(scope: str, state: object) -> bytes:
    """The routing key, which only grows at its end as the state does. Each cache scope has its own keys."""
    return (scope + json.dumps(state).rstrip('"]}'))[:MAX_PREFIX_BYTES].encode()


class Affinity:
    """A request follows the one that it continues. Any other goes where the load is least.

    It continues an earlier request if it starts with all of it, or shares clearly more with it than with
    any other. What it shares equally with several is a system prompt, which every replica can cache.
    """

    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, ReplicaID] = OrderedDict()  # by prefix, oldest first
        self._sorted: list[bytes] = []
        self._counts: Counter[ReplicaID] = Counter()
        self._bytes = 0

    def place(self, prefix: bytes, loads: Mapping[ReplicaID, int]) -> ReplicaID:
        """Choose a replica, and remember it. `loads` holds every live replica's requests in flight."""
        replica = min(loads, key=lambda each: (loads[each], self._counts[each]))
        if (earlier := self._continued(prefix)) is not None:
            home = self._homes[earlier]
            if home in loads and loads[home] < 2 * loads[replica] + SLACK_REQUESTS:
                replica = home
            if prefix.startswith(earlier):
                self._forget(earlier)
        self.remember(prefix, replica)
        return replica

    def remember(self, prefix: bytes, replica: ReplicaID) -> None:
        """Record that this replica has seen the prefix, forgetting the oldest to stay in bounds."""
        if prefix in self._homes:
            self._forget(prefix)
        self._homes[prefix] = replica
        insort(self._sorted, prefix)
        self._counts[replica] += 1
        self._bytes += len(prefix)
        while len(self._homes) > MAX_PREFIXES or self._bytes > MAX_KEPT_BYTES:
            self._forget(next(iter(self._homes)))

    def _continued(self, prefix: bytes) -> bytes | None:
        """The remembered prefix that this one continues, if any."""
        at = bisect_left(self._sorted, prefix)  # the longest matches lie next to it
        near = [(_shared_bytes(prefix, other), other) for other in self._sorted[max(at - 2, 0) : at + 2]]
        near.sort(key=lambda match: (-match[0], len(match[1])))
        if not near:
            return None
        (longest, best), second = near[0], near[1][0] if len(near) > 1 else 0
        return best if longest == len(best) or longest - second >= MARGIN_BYTES else None

    def _forget(self, prefix: bytes) -> None:
        self._counts -= Counter([self._homes.pop(prefix)])
        del self._sorted[bisect_left(self._sorted, prefix)]
        self._bytes -= len(prefix)


def _shared_bytes(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    differs = np.frombuffer(a, np.uint8, size) != np.frombuffer(b, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size


class ConversationRouter(RequestRouter):
    """Lives in the front's process, and routes its calls of `Model.answer`."""

    def initialize_state(self, **_: object) -> None:
        self._affinity = Affinity()
        # Ray's own counts lag, so that a burst would all find the same replica idle.
        self._in_flight: dict[str, ReplicaID] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        key = pending_request.metadata.internal_request_id
        self._in_flight.pop(key, None)
        counts = Counter(self._in_flight.values())
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        chosen = self._affinity.place(_prefix(pending_request), {each: counts[each] for each in replicas})
        self._in_flight[key] = chosen
        pending_request.future.add_done_callback(
            lambda routed: routed.cancelled() and self._in_flight.pop(key, None)
        )
        return [[replicas[chosen]]] * _PROBES + [candidate_replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        key = pending_request.metadata.internal_request_id
        if self._in_flight.get(key, replica_id) != replica_id:
            self._in_flight[key] = replica_id
            self._affinity.remember(_prefix(pending_request), replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._in_flight.pop(internal_request_id, None)


def _prefix(pending: PendingRequest) -> bytes:
    path, request, scope = pending.args
    return prefix_of(scope, MODEL_ROUTES[path].prefix(request))
