"""The router's end of an engine's pipe."""

import asyncio
import socket
from collections.abc import Callable

from engine_proc.protocol import (
    MAX_FRAME_BYTES,
    Command,
    Crashed,
    ProtocolError,
    decode_event,
    encode,
)
from router.backends.handle import EngineEvent, Lost

_READ_BYTES = 1 << 18
_READS_PER_TURN = 8  # more than a pipe holds


class Channel:
    """Reads and writes in the event loop's own callbacks, which spares each frame several turns.

    It is not an asyncio transport, because that stops reading at a failed write, and would lose
    the last words of an engine that has just crashed.
    """

    def __init__(self, on_event: Callable[[EngineEvent], None]) -> None:
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._pipe: socket.socket | None = None
        self._outbox, self._inbox = bytearray(), bytearray()
        self._ended = asyncio.Event()

    def send(self, command: Command) -> None:
        """Never waits: what the pipe does not take now is written when it has room."""
        frame, backed_up = encode(command), bool(self._outbox)
        self._outbox += len(frame).to_bytes(4) + frame
        if self._pipe and not backed_up:
            self._write(self._pipe)

    async def follow(self, pipe: socket.socket) -> None:
        """Passes on the engine's events, until it closes the pipe or sends a bad frame."""
        pipe.setblocking(False)
        self._pipe = pipe
        self._loop.add_reader(pipe, self._read, pipe, memoryview(bytearray(_READ_BYTES)))
        try:
            self._write(pipe)
            await self._ended.wait()
        finally:
            self._pipe = None
            self._loop.remove_reader(pipe)
            self._loop.remove_writer(pipe)

    def _write(self, pipe: socket.socket, *, waited: bool = False) -> None:
        try:
            del self._outbox[: pipe.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # the reader will find that the engine has ended
            self._outbox.clear()
        if self._outbox and not waited:
            self._loop.add_writer(pipe, lambda: self._write(pipe, waited=True))
        elif waited and not self._outbox:
            self._loop.remove_writer(pipe)

    def _read(self, pipe: socket.socket, scratch: memoryview) -> None:
        last: EngineEvent | None = None if self._fill_inbox(pipe, scratch) else Lost()
        try:
            self._pass_on_frames()
        except ProtocolError as error:
            last = Crashed(f"it sent {error}", "")
        if last:
            self._loop.remove_reader(pipe)
            self._ended.set()
            self._on_event(last)

    def _fill_inbox(self, pipe: socket.socket, scratch: memoryview) -> bool:
        """False at the pipe's end. It reads all there is, for after a reset uvloop calls once."""
        try:
            for _ in range(_READS_PER_TURN):
                if not (count := pipe.recv_into(scratch)):
                    return False
                self._inbox += scratch[:count]
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def _pass_on_frames(self) -> None:
        inbox = self._inbox
        while len(inbox) >= 4:
            size = int.from_bytes(inbox[:4])
            if size > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {size} bytes, which is past the limit")
            if len(inbox) < 4 + size:
                return
            self._on_event(decode_event(bytes(inbox[4 : 4 + size])))
            del inbox[: 4 + size]
