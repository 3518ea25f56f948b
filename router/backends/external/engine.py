"""The handle of another server: it answers the engine protocol by making HTTP requests."""

import math
from collections.abc import Callable, Mapping

import anyio
from anyio.abc import TaskGroup
from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import (
    Abort,
    Accepted,
    Command,
    Crashed,
    Forward,
    Ping,
    Pong,
    Ready,
    Refused,
    Rejected,
    Released,
    RequestError,
    Submit,
    Tune,
)
from router.backends.external.process import ServerProcess
from router.backends.external.upstream import Broken, Upstream
from router.backends.handle import CommandSpec, EngineEvent, Gone
from router.backends.pipes import OutputLog

_EXIT_SECONDS = 3.0  # for a dying server to exit: its exit code says more than its silence
_QUIET_PART = 1 / 4  # of the watchdog's timeout, after which a silent server is asked


class CommandEngine:
    def __init__(
        self, spec: CommandSpec, on_event: Callable[[EngineEvent], None], log: FilteringBoundLogger
    ) -> None:
        self._spec = spec
        self._on_event = on_event
        self._output = OutputLog(log)
        self._process = ServerProcess(spec, self._output)
        self._post, self._commands = anyio.create_memory_object_stream[Command](math.inf)
        self._serving = anyio.CancelScope()
        self._open: dict[int, anyio.CancelScope] = {}  # by ticket
        self._timeout = math.inf
        self._heard_at = -math.inf
        self._resident = 0

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def send(self, command: Command) -> None:
        if not self._serving.cancel_called:
            self._post.send_nowait(command)

    def kill(self, *, dump_stacks: bool = False) -> None:
        self._serving.cancel()

    def resident_bytes(self) -> int:
        return self._resident

    async def run(self, env: Mapping[str, str]) -> None:
        """Starts the server and follows it to its end. If cancelled, its reaper ends it."""
        process = self._process
        try:
            with self._post, self._commands:
                async with process.running(env):
                    if process.pid:
                        await self._serve()
        except Exception as error:
            self._on_event(Crashed(f"it could not be started or followed: {error!r}", ""))
        self._serving.cancel()
        if process.pid is None:
            self._on_event(Refused(self._output.tail.strip()[-500:]))
        elif self._heard_at == -math.inf and (process.exit_code or 0) > 0:  # it never loaded
            last_words = self._output.tail.strip().rpartition("\n")[2][-300:]
            self._on_event(Crashed(f"it exited with code {process.exit_code}: {last_words}", ""))
        self._on_event(Gone(process.exit_code, process.was_frozen, output=self._output.tail))

    async def _serve(self) -> None:
        upstream = Upstream(self._process.port, self._spec.model)
        async with upstream.session:
            with self._serving:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._obey, upstream, tasks)
                    await self._process.ended.wait()
                    self._serving.cancel()

    async def _obey(self, upstream: Upstream, tasks: TaskGroup) -> None:
        self._on_event(await self._greet(upstream))
        async for command in self._commands:
            match command:
                case Tune():
                    self._timeout = command.watchdog_timeout
                case Submit(ticket):
                    self._open[ticket] = scope = anyio.CancelScope()
                    self._on_event(Accepted(ticket, 0, [], ""))
                    tasks.start_soon(self._relay, upstream, command, scope)
                case Abort(ticket) if ticket in self._open:
                    self._open.pop(ticket).cancel()
                    self._on_event(Released(ticket))
                case Ping():
                    tasks.start_soon(self._pong, upstream)

    async def _greet(self, upstream: Upstream) -> Ready | Refused:
        try:
            kind = await upstream.first_canary()
        except RequestError as error:
            asked = f"a first request for {self._spec.model!r}"
            return Refused(f"its server answered {asked} with {error.status}: {error.message}")
        if host := await anyio.to_thread.run_sync(self._process.open_address):
            return Refused(f"its server listens on {host}, past every key; bind it to 127.0.0.1")
        self._heard_at = anyio.current_time()
        self._resident = await anyio.to_thread.run_sync(self._process.resident_bytes)
        return Ready("command", None, None, [], kind)

    async def _relay(self, upstream: Upstream, submit: Submit, scope: anyio.CancelScope) -> None:
        ticket = submit.ticket
        assert isinstance(submit.request, Forward)
        with scope:
            try:
                async for part in upstream.relay(ticket, submit.request, submit.request_id):
                    self._heard_at = anyio.current_time()
                    if ticket in self._open:  # if not, the cancellation is on its way
                        self._on_event(part)
                    if part.finish_reason:
                        self._open.pop(ticket, None)
                return
            except RequestError as error:
                failure = error
            except Broken as error:
                failure = RequestError(f"The model's server broke off: {error}", status=502)
            if failure.status >= 500 and not await upstream.passes_canary():
                await self._give_up("it failed a request and then its canary")
            elif self._open.pop(ticket, None):
                self._on_event(Rejected.of(ticket, failure))

    async def _pong(self, upstream: Upstream) -> None:
        """A health route may answer while every step hangs, so a busy server must pass a canary."""
        if anyio.current_time() - self._heard_at > self._timeout * _QUIET_PART:
            well = not self._open and await upstream.is_healthy()
            if not well and not await upstream.passes_canary():
                await self._give_up("it failed its canary")
                return
            self._heard_at = anyio.current_time()
        self._resident = await anyio.to_thread.run_sync(self._process.resident_bytes)
        self._on_event(Pong(0))

    async def _give_up(self, cause: str) -> None:
        await anyio.sleep(_EXIT_SECONDS)
        self._on_event(Crashed(cause, ""))
