"""Chooses the replica for a request."""

from collections.abc import Collection

from router.policy.record import RequestRecord
from router.policy.replica import Replica

_PIECES_PER_SEQUENCE = 4  # a cached prefix of this many pieces outweighs one running sequence
_MOST_SEQUENCES = 4  # and no prefix outweighs more than this, or a popular one would get all


def permitted(record: RequestRecord, replicas: Collection[Replica]) -> list[Replica]:
    """The replicas that may run a request, whether or not they have room.

    A suspect stays with the replica that it may have brought down, and so does a copy of it.
    An answer that has begun goes on only with the same weights.
    """
    if record.suspected_at is not None:
        replicas = [replica for replica in replicas if replica.index == record.suspected_at]
    elif len(replicas) > 1:
        replicas = [
            replica for replica in replicas if replica.suspects_one_like(record)
        ] or replicas
    return [replica for replica in replicas if record.can_run_on(replica.spec)]


def choose(record: RequestRecord, replicas: Collection[Replica]) -> Replica | None:
    """The least loaded replica with room, with a discount for holding the prompt's start."""
    engines = {
        replica: replica.engine
        for replica in replicas
        if replica.engine and replica.has_room(record)
    }
    if len(engines) < 2:
        return next(iter(engines), None)
    held = {replica: engine.prefixes.held(record.marks) for replica, engine in engines.items()}
    common = min(held.values())

    def cost(replica: Replica) -> tuple[float, int]:
        discount = min(_MOST_SEQUENCES, (held[replica] - common) / _PIECES_PER_SEQUENCE)
        return engines[replica].sequences - discount, engines[replica].last_taken

    return min(engines, key=cost)
