"""A client's view of its requests. It reads the journal, so a slow client holds up nobody."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import Self

from engine_proc.protocol import Delta, Relayed, Request
from router.actor.actor import Actor
from router.policy.record import RequestRecord
from router.schemas.results import Usage

REQUEST_ID = ContextVar("REQUEST_ID", default="")
"""The id in the logs for the requests that this task submits, if it is not to be their own."""

CLIENT = ContextVar("CLIENT", default="")
"""Who submits this task's requests. The clients of a model take turns in its queue."""


class Cursor:
    """Entering submits the requests; leaving aborts those that have not ended.

    Its waits raise the `RequestError` of the first request that fails.
    """

    def __init__(self, actor: Actor, id: str, requests: Sequence[Request]) -> None:
        self.id = id
        self._actor = actor
        self._changed = asyncio.Event()  # set for each token, and unlike anyio's it can be reused
        names = [id] if len(requests) == 1 else [f"{id}-{i}" for i in range(len(requests))]
        self.entries = [
            RequestRecord(*pair, partial(actor.notify, self._changed), REQUEST_ID.get())
            for pair in zip(names, requests, strict=True)
        ]

    def __enter__(self) -> Self:
        self._began = self._actor.now()
        for record in self.entries:
            self._actor.tell(partial(self._actor.model.submit, record, self._began))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        for record in self.entries:
            self._actor.model.stats.count(record, self._actor.now())
            if not record.ended:
                self._actor.tell(partial(self._actor.model.abort, record))
        self._log_end()

    def usage(self) -> Usage:
        return Usage(
            sum(record.prompt_tokens or 0 for record in self.entries),
            sum(record.deltas[0].cached_tokens for record in self.entries if record.deltas),
            sum(record.generated_tokens for record in self.entries),
        )

    def is_complete(self) -> bool:
        """Whether every request has been answered to its end."""
        return not any(record.open_choices or record.error for record in self.entries)

    async def accepted(self) -> None:
        """Waits until an engine has found nothing wrong with any of the requests."""
        while not all(record.accepted for record in self.entries):
            await self._change()

    async def finished(self) -> None:
        while not self.is_complete():
            await self._change()

    async def batches(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """All the deltas since the last batch, each with the index of its request."""
        read = [0] * len(self.entries)
        while True:
            batch: list[tuple[int, Delta]] = []
            for index, record in enumerate(self.entries):
                batch += ((index, delta) for delta in record.deltas[read[index] :])
                read[index] = len(record.deltas)
            if batch:
                yield batch
            elif self.is_complete():
                return
            else:
                await self._change()

    async def relayed(self) -> AsyncIterator[list[Relayed]]:
        """Likewise, for the one request that went to another server."""
        (record,), read = self.entries, 0
        while read < len(record.relayed) or not self.is_complete():
            if batch := record.relayed[read:]:
                read += len(batch)
                yield batch
            else:
                await self._change()

    def _log_end(self) -> None:
        errors = [record.error for record in self.entries if record.error]
        outcome = "done" if all(record.ended for record in self.entries) else "left"
        self._actor.log.info(
            "request",
            id=self.id,
            request_id=REQUEST_ID.get() or self.id,
            outcome=(errors[0].code or errors[0].status) if errors else outcome,
            seconds=round(self._actor.now() - self._began, 3),
            **vars(self.usage()),
        )

    async def _change(self) -> None:
        for record in self.entries:
            if record.error:
                raise record.error.fresh()
        self._changed.clear()
        await self._changed.wait()
