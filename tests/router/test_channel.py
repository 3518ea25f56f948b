"""The router's end of the pipe on both event loops, with the test as the engine."""

import asyncio
import socket

import pytest
import uvloop

from engine_proc.protocol import Abort, Crashed, Generate, Ping, Submit, decode_command, encode
from router.backends.handle import Lost
from router.backends.process.channel import Channel

LARGE = Submit(0, Generate("x" * 3_000_000), 0, None, [(0, [])], scored=False)

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.mark.parametrize("unread", [Ping(), LARGE], ids=["small", "large"])
def test_last_words_arrive_from_an_engine_that_left_commands_unread(run, unread):
    async def main():
        events, (near, far) = [], socket.socketpair()
        channel = Channel(events.append)
        following = asyncio.create_task(channel.follow(near))
        await asyncio.sleep(0)
        channel.send(unread)
        frame = encode(Crashed("last words", ""))
        far.sendall(len(frame).to_bytes(4) + frame)
        far.close()
        channel.send(Ping())
        with near:
            await asyncio.wait_for(following, 30)
        return events

    assert run(main()) == [Crashed("last words", ""), Lost()]


def test_commands_larger_than_the_pipe_arrive_whole_and_in_order(run):
    commands = [Abort(1), LARGE, Abort(2), LARGE, Abort(3)]

    def receive(far):
        with far, far.makefile("rb") as pipe:
            return [decode_command(pipe.read(int.from_bytes(pipe.read(4)))) for _ in commands]

    async def main():
        channel, (near, far) = Channel(lambda _: None), socket.socketpair()
        channel.send(commands[0])  # before there is a process
        following = asyncio.create_task(channel.follow(near))
        received = asyncio.create_task(asyncio.to_thread(receive, far))
        for command in commands[1:]:
            await asyncio.sleep(0)
            channel.send(command)
        with near:
            await following
        return await received

    assert run(main()) == commands
