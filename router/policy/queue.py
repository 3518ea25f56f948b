"""A model's waiting requests. Clients take turns, and so do the requests of one client."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from engine_proc.protocol import RequestError
from router.policy.record import RequestGroup, RequestRecord


class FairQueue:
    """A turn is one prompt, so a long list of prompts holds up no other request."""

    def __init__(self) -> None:
        self._clients: OrderedDict[str, OrderedDict[RequestGroup, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._clients)

    def __iter__(self) -> Iterator[RequestGroup]:
        """Yields the groups that have a record waiting, starting with the one whose turn it is."""
        for groups in self._clients.values():
            yield from groups

    def add(self, record: RequestRecord, now: float) -> None:
        group = record.group
        self._clients.setdefault(group.client, OrderedDict())[group] = None
        self._end_turn(group)
        group.waiting.append(record)
        group.waiting_since = now

    def put_back(self, record: RequestRecord, now: float) -> None:
        """Returns a record that a replica had taken. It is the next to be served."""
        group = record.group
        self.add(record, now)
        group.waiting.rotate()
        self._clients[group.client].move_to_end(group, last=False)
        self._clients.move_to_end(group.client, last=False)
        if not record.output.has_begun:
            group.bound.discard(record.number)

    def pop(self, group: RequestGroup, now: float) -> RequestRecord:
        """Takes a group's next record, which ends the turn of the group and of its client."""
        record, group.waiting_since = group.waiting.popleft(), now
        self._end_turn(group)
        self._clients.move_to_end(group.client)
        if not group.waiting:
            self._forget(group)
        return record

    def fail(self, group: RequestGroup, error: RequestError) -> None:
        """Fails those of a group's records that are waiting."""
        if group.waiting:
            self._forget(group)
        while group.waiting:
            group.waiting.pop().fail(error)

    def overflow(self, newest: RequestGroup, limit: int) -> RequestGroup | None:
        """Returns the request to refuse, if `newest` has taken the queue past its limit.

        At most `limit` requests wait, and at most `limit` prompts of one client's lists. In a full
        queue, the client with the most requests gives up its latest, so a flood locks nobody out.
        """
        if not newest.waiting:
            return None
        own = self._clients[newest.client]
        if len(newest.waiting) > 1 and sum(len(group.waiting) for group in own) > limit:
            return newest
        if sum(map(len, self._clients.values())) <= limit:
            return None
        longest = max(own, *self._clients.values(), key=len)
        return next((group for group in reversed(longest) if group.spec is None), newest)

    def _end_turn(self, group: RequestGroup) -> None:
        """Moves a group behind its client's others, except those of a later priority."""
        groups = self._clients[group.client]
        others = (each for each in reversed(groups) if each is not group)
        later = list(takewhile(lambda each: each.priority > group.priority, others))
        for each in (group, *reversed(later)):
            groups.move_to_end(each)

    def _forget(self, group: RequestGroup) -> None:
        del self._clients[group.client][group]
        if not self._clients[group.client]:
            del self._clients[group.client]
