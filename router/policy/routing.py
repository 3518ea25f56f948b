"""Chooses the replica for a request."""

from collections.abc import Collection

from router.policy.record import RequestRecord
from router.policy.replica import Replica

_PIECES_PER_SEQUENCE = 4  # a cached prefix of this many pieces outweighs one running sequence
_MOST_SEQUENCES = 4  # and no prefix outweighs more than this, or a popular one would get all


def permitted(entry: RequestRecord, seats: Collection[Replica]) -> list[Replica]:
    """The seats that may run a request, whether or not they have room.

    A suspect stays with the replica that it may have brought down, and so does a copy of it.
    An answer that has begun goes on only with the same weights.
    """
    if entry.suspected_at is not None:
        seats = [seat for seat in seats if seat.replica == entry.suspected_at]
    elif len(seats) > 1:
        seats = [seat for seat in seats if seat.suspects_one_like(entry)] or seats
    return [seat for seat in seats if entry.can_run_on(seat.generation)]


def choose(entry: RequestRecord, seats: Collection[Replica]) -> Replica | None:
    """The least loaded seat with room, with a discount for holding the prompt's start."""
    engines = {seat: seat.engine for seat in seats if seat.engine and seat.has_room(entry)}
    if len(engines) < 2:
        return next(iter(engines), None)
    held = {seat: engine.prefixes.held(entry.marks) for seat, engine in engines.items()}
    common = min(held.values())

    def cost(seat: Replica) -> tuple[float, int]:
        discount = min(_MOST_SEQUENCES, (held[seat] - common) / _PIECES_PER_SEQUENCE)
        return engines[seat].sequences - discount, engines[seat].last_taken

    return min(engines, key=cost)
