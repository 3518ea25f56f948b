"""The handle of an engine that is a process on this machine."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Mapping

import anyio
import psutil
from multiprocess import Pipe
from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import Command, Crashed
from router.backends.handle import EngineEvent, Gone
from router.backends.pipes import OutputLog, read_chunks
from router.backends.process.channel import Channel
from router.backends.process.forkservers import ForkServers

_DUMP_SECONDS = 1.0
_STACK_BYTES = 64 * 1024
_CANNOT_TELL = (psutil.Error, OSError)  # psutil opens files in /proc, and may find no descriptor


class LocalEngine:
    """Watches the process by its pid and its pipes, so the fork server may end meanwhile."""

    def __init__(self, on_event: Callable[[EngineEvent], None], log: FilteringBoundLogger) -> None:
        self._on_event = on_event
        self._output = OutputLog(log)
        self._channel = Channel(on_event)
        self._process: psutil.Process | None = None
        self._forking = anyio.CancelScope()
        self._doomed = anyio.Event()
        self._dump_stacks = self._was_frozen = False
        self._stacks = self._status = b""

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def send(self, command: Command) -> None:
        self._channel.send(command)

    def kill(self, *, dump_stacks: bool = False) -> None:
        self._dump_stacks |= dump_stacks
        self._doomed.set()
        self._forking.cancel()

    def resident_bytes(self) -> int:
        with contextlib.suppress(*_CANNOT_TELL):
            return self._process.memory_info().rss if self._process else 0
        return 0

    async def run(self, servers: ForkServers, env: Mapping[str, str]) -> None:
        """Starts the process and follows it to its end. If cancelled, the lifeline kills it."""
        try:
            with contextlib.ExitStack() as descriptors:
                await self._follow(*_fork(servers, env, descriptors))
        except Exception as error:
            self._on_event(Crashed(f"it could not be started or followed: {error!r}", ""))
        code = self._status.split()[1:]
        stacks = self._stacks.decode(errors="replace")
        exit_code = int(code[0]) if code else None
        self._on_event(Gone(exit_code, self._was_frozen, stacks, self._output.tail))

    async def _follow(self, channel: socket.socket, output: int, stacks: int, status: int) -> None:
        with self._forking:
            await anyio.wait_readable(status)
            self._status = os.read(status, 64)
            if not self._status:
                self._on_event(
                    Crashed("the fork server ended before it could start the engine", "")
                )
        if not self._status:
            return
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(int(self._status.split()[0]))
        async with anyio.create_task_group() as readers:
            readers.start_soon(self._channel.follow, channel)
            readers.start_soon(self._output.follow, read_chunks(output))
            readers.start_soon(self._read_stacks, stacks)
            readers.start_soon(self._read_status, status)
            await self._end()
            # A stray grandchild could hold a pipe open for ever.
            readers.cancel_scope.deadline = anyio.current_time() + 0.5

    async def _end(self) -> None:
        while self._is_alive() and not self._doomed.is_set():
            with anyio.move_on_after(0.5):
                await self._doomed.wait()
        if self._process is None:
            return
        with contextlib.suppress(*_CANNOT_TELL):
            self._was_frozen = self._process.status() == psutil.STATUS_STOPPED
            if self._dump_stacks:
                self._process.send_signal(signal.SIGUSR1)
                self._process.resume()
                await self._wait_for_stacks()
            self._process.kill()
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        while self._is_alive():
            await anyio.sleep(0.01)

    async def _wait_for_stacks(self) -> None:
        seen = b""
        with anyio.move_on_after(_DUMP_SECONDS):
            while not seen or seen != self._stacks:
                seen = self._stacks
                await anyio.sleep(0.05)

    def _is_alive(self) -> bool:
        if (process := self._process) is None:
            return False
        try:
            if not process.is_running():
                return False
            # A zombie's other threads may still hold memory.
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except psutil.Error:
            return False
        except OSError:  # the router is out of descriptors, and this check needs none
            return os.path.exists(f"/proc/{process.pid}")

    async def _read_stacks(self, descriptor: int) -> None:
        async for chunk in read_chunks(descriptor):
            self._stacks = (self._stacks + chunk)[:_STACK_BYTES]

    async def _read_status(self, descriptor: int) -> None:
        async for chunk in read_chunks(descriptor):
            self._status += chunk


def _fork(
    servers: ForkServers, env: Mapping[str, str], ours: contextlib.ExitStack
) -> tuple[socket.socket, int, int, int]:
    """Returns our ends of the channel, output, stacks and status. `ours` closes them all."""
    with contextlib.ExitStack() as theirs:

        def pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
            read, write = os.pipe()
            reader.callback(os.close, read)
            writer.callback(os.close, write)
            return read, write

        near, far = (theirs.enter_context(end) for end in Pipe(duplex=True))
        channel = ours.enter_context(socket.socket(fileno=os.dup(near.fileno())))
        output, stacks, status = (pipe(ours, theirs) for _ in range(3))
        lifeline = pipe(theirs, ours)
        servers.fork(env, [far.fileno(), output[1], stacks[1], lifeline[0], status[1]])
    return channel, output[0], stacks[0], status[0]
