"""Ray Serve's request router, steered by `Affinity`."""

from collections import Counter

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from engine.server.ray.affinity import Affinity, prefix_of
from engine.server.routes import MODEL_ROUTES

# Ray moves on from a replica that is slow to answer a probe. It allows twice as long for each new try.
_PROBES = 5


class ConversationRouter(RequestRouter):
    """Lives in the front's process, and routes its calls of `Model.answer`."""

    def initialize_state(self, **_: object) -> None:
        self._affinity = Affinity[ReplicaID]()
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
