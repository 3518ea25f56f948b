"""The task that owns a model's state."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable

import anyio
import structlog

from router.policy.record import unavailable
from router.policy.state import ModelState

Message = Callable[[], object]

_TICK_SECONDS = 0.2
_CLIENTS_PER_TURN = 128


class Actor:
    """Runs messages one at a time. No message waits for anything, so nothing needs a lock."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        self.log = structlog.get_logger().bind(model=model.name)
        self.now = asyncio.get_running_loop().time  # anyio's clock, without its search for the loop
        self._mailbox: deque[Message] = deque()
        self._has_mail = asyncio.Event()
        self._waiters: dict[anyio.Event, Callable[[], object]] = {}
        self._news: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._stopped = False

    def tell(self, message: Message) -> None:
        if not self._stopped:
            self._mailbox.append(message)
            self._has_mail.set()

    def wake(self) -> None:
        """Has the actor look again at things that others own, such as its share of the cores."""
        self.tell(lambda: None)

    def notify(self, client: asyncio.Event) -> None:
        """Sets the event soon, in turn with those of the model's other clients.

        Only so many are woken in one turn of the event loop. Thousands of streams then cannot
        stall another model's, and when the router lags, each write carries several tokens.
        """
        if not self._news:
            asyncio.get_running_loop().call_soon(self._wake_clients)
        self._news[client] = None

    def _wake_clients(self) -> None:
        for _ in range(min(len(self._news), _CLIENTS_PER_TURN)):
            self._news.popitem(last=False)[0].set()
        if self._news:
            asyncio.get_running_loop().call_soon(self._wake_clients)

    def set(self, **fields: object) -> None:
        """Tells the actor to assign the model's fields."""
        self.tell(lambda: vars(self.model).update(fields))

    async def until(self, condition: Callable[[], object] = lambda: True) -> None:
        """Returns once all earlier messages have run and `condition` has held after that."""
        event = anyio.Event()
        self.tell(lambda: self._waiters.setdefault(event, condition))
        try:
            await event.wait()
        finally:
            self.tell(lambda: self._waiters.pop(event, None))

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._tick)
                while True:
                    await self._has_mail.wait()
                    self._has_mail.clear()
                    while self._mailbox:
                        self._guard(self._mailbox.popleft())
                    self._guard(self._settle)
        finally:
            self._stopped = True

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(_TICK_SECONDS)
            self.tell(lambda: self.model.tick(self.now()))

    def _settle(self) -> None:
        self.model.advance(self.now())
        for event, condition in self._waiters.items():
            if not event.is_set() and condition():
                event.set()

    def _guard(self, message: Message) -> None:
        """A bug here costs this model its engines and open requests, and no other model a thing."""
        try:
            message()
        except Exception as error:
            self.log.exception("internal error")
            for seat in self.model.replicas:
                for entry in (*seat.running, *seat.backlog):
                    entry.fail(unavailable("The router met an internal error."))
                seat.stop(self.now())
            self.model.fail(f"an internal error: {error!r}")
