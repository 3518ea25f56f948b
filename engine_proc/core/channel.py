"""The engine's end of the pipe."""

from multiprocess.connection import Connection

from engine_proc.protocol import MAX_FRAME_BYTES, Command, Event, decode_command, encode


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, event: Event) -> None:
        self._connection.send_bytes(encode(event))

    def receive(self) -> Command:
        return decode_command(self._connection.recv_bytes(MAX_FRAME_BYTES))
