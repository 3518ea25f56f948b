"""The engine's end of the pipe."""

import os
import threading

from multiprocess.connection import Connection

from engine_proc.protocol import (
    MAX_FRAME_BYTES,
    Command,
    Event,
    ProtocolError,
    decode_command,
    encode_in_parts,
)

_READ_BYTES = 1 << 16


class Channel:
    """Any thread may send. One thread receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, event: Event) -> None:
        with self._sending:
            for frame in encode_in_parts(event):
                self._connection.send_bytes(frame)

    def receive(self) -> Command:
        """Raises `ProtocolError`, also when the pipe has ended."""
        size = int.from_bytes(self._read(4))
        if size > MAX_FRAME_BYTES:
            raise ProtocolError(f"a frame of {size} bytes, which is past the limit")
        return decode_command(self._read(size))

    def _read(self, size: int) -> bytearray:
        """Allocates as the bytes arrive, so that a wrong length costs no memory."""
        data = bytearray()
        while missing := size - len(data):
            if not (chunk := os.read(self._connection.fileno(), min(missing, _READ_BYTES))):
                raise ProtocolError("the end of the pipe")
            data += chunk
        return data
