"""A client's view of its requests. It reads their records, so a slow client holds up nobody."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import Self

from engine_proc.protocol import Delta, Generate, Relayed, Request, RequestError, Validate
from router.actor.actor import Actor
from router.policy.messages import Abort, Submit
from router.policy.record import RequestGroup, RequestRecord
from router.policy.requests import is_plainly_acceptable
from router.schemas.results import Usage

REQUEST_ID = ContextVar("REQUEST_ID", default="")
"""The id in the logs for the requests that this task submits, if it is not to be their own."""

CLIENT = ContextVar("CLIENT", default="")
"""Who submits this task's requests. The clients of a model take turns in its queue."""


class Cursor:
    """Entering submits the requests; leaving aborts those that have not ended.

    Its waits raise the `RequestError` of the first request that fails.
    """

    def __init__(
        self, actor: Actor, id: str, requests: Sequence[Request], priority: int = 0
    ) -> None:
        self.id = id
        self._actor = actor
        self._changed = asyncio.Event()  # set for each token, and unlike anyio's it can be reused
        self._was_nudged = False
        self._validated: set[RequestRecord] = set()
        names = [id] if len(requests) == 1 else [f"{id}-{i}" for i in range(len(requests))]
        group = RequestGroup(
            CLIENT.get(), REQUEST_ID.get(), partial(actor.wake_client, self._changed), priority
        )
        self.entries = [RequestRecord(*pair, group) for pair in zip(names, requests, strict=True)]

    def __enter__(self) -> Self:
        self._began = self._actor.now()
        self._actor.post(Submit(self.entries))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not all(record.ended for record in self.entries):
            self._actor.post(Abort(self.entries))
        if not any(isinstance(record.request, Validate) for record in self.entries):
            for record in self.entries:
                self._actor.state.stats.count(record, self._actor.now())
            self._log_end()

    @property
    def queue_timeout(self) -> float:
        return self._actor.state.settings.queue_timeout

    def usage(self) -> Usage:
        outputs = [record.output for record in self.entries]
        return Usage(
            sum(output.prompt_tokens or 0 for output in outputs),
            sum(output.cached_tokens for output in outputs),
            sum(output.generated_tokens for output in outputs),
        )

    def is_complete(self) -> bool:
        """Whether every request has been answered to its end."""
        return not any(record.output.open_choices or record.error for record in self.entries)

    async def accepted(self) -> None:
        """Waits until an engine has found nothing wrong with any of the requests."""
        while not all(record.accepted for record in self.entries):
            await self._change()

    async def is_acceptable(self) -> bool:
        """Whether the requests that still wait are known to be right, although none has begun.

        Raises the `RequestError` that one of them would get later.
        """
        for record in self.entries:
            if record.accepted or record in self._validated:
                continue
            if record.stage == "submitted" or not isinstance(record.request, Generate):
                return False
            try:
                with Cursor(self._actor, record.id, [Validate(record.request)]) as validation:
                    await validation.finished()
            except RequestError as error:
                if error.status < 500:
                    raise
                if not is_plainly_acceptable(record.request, self._actor.state):
                    return False
            self._validated.add(record)
        return True

    def nudge(self) -> None:
        """Makes `batches` and `relayed` yield soon, even if they have nothing."""
        self._was_nudged = True
        self._changed.set()

    async def finished(self) -> None:
        while not self.is_complete():
            await self._change()

    async def batches(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """Yields all the deltas since the last batch, each with the index of its request."""
        read = [0] * len(self.entries)
        while True:
            batch: list[tuple[int, Delta]] = []
            for index, record in enumerate(self.entries):
                batch += ((index, delta) for delta in record.deltas[read[index] :])
                read[index] = len(record.deltas)
            if batch or self._was_nudged:
                self._was_nudged = False
                yield batch
            elif self.is_complete():
                return
            else:
                await self._change()

    async def relayed(self) -> AsyncIterator[list[Relayed]]:
        """Yields the new parts of the one request that went to another server."""
        (record,), read = self.entries, 0
        while read < len(record.relayed) or not self.is_complete():
            if (batch := record.relayed[read:]) or self._was_nudged:
                read, self._was_nudged = read + len(batch), False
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
