"""The engine's loop: take messages, step, send. It blocks only when there is nothing to do."""

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from engine_proc.core.channel import Channel
from engine_proc.protocol import (
    Abort,
    Accepted,
    Answered,
    Command,
    Event,
    Ping,
    Pong,
    ProtocolError,
    Rejected,
    Released,
    RequestError,
    Submit,
    Tune,
)

Work = TypeVar("Work")
Taken = TypeVar("Taken", contravariant=True)


class RequestIntake(Protocol[Work]):
    def admit(self, submit: Submit) -> tuple[Accepted | Answered, list[Work]]:
        """Runs beside the steps, in the intake thread. Raises `RequestError`."""


class SteppingEngine(Protocol[Taken]):
    @property
    def has_work(self) -> bool: ...

    def add(self, work: Iterable[Taken], /) -> None: ...

    def abort(self, ticket: int) -> bool:
        """Says whether the request was there."""

    def tune(self, tune: Tune) -> None: ...

    def usage(self) -> Pong: ...

    def step(self) -> list[Event]:
        """At least one event, which tells the watchdog that the step has ended."""


@dataclass(frozen=True)
class _Admission:
    answer: Accepted | Answered | Rejected
    work: list[Any]


class EngineLoop:
    """One thread reads the pipe and one tokenizes. Only the caller's steps and sends."""

    def __init__(
        self, channel: Channel, engine: SteppingEngine[Work], intake: RequestIntake[Work]
    ) -> None:
        self._channel = channel
        self._engine: SteppingEngine[Any] = engine
        self._intake: RequestIntake[Any] = intake
        self._inbox: SimpleQueue[Command | _Admission | BaseException] = SimpleQueue()
        self._submits: SimpleQueue[Submit] = SimpleQueue()
        self._in_intake: dict[int, bool] = {}  # by ticket: whether it is still wanted

    def run(self) -> None:
        for work in (self._read, self._admit):
            threading.Thread(target=self._forever, args=(work,), daemon=True).start()
        while True:
            while not (self._engine.has_work and self._inbox.empty()):
                self._handle(self._inbox.get())
            for event in self._engine.step():
                self._channel.send(event)

    def _handle(self, message: Command | _Admission | BaseException) -> None:
        match message:
            case Submit(ticket):
                self._in_intake[ticket] = True
            case _Admission(answer, work):
                if self._in_intake.pop(answer.ticket):
                    self._engine.add(work)
                    self._channel.send(answer)
                else:
                    self._channel.send(Released(answer.ticket))
            case Abort(ticket) if ticket in self._in_intake:
                self._in_intake[ticket] = False
            case Abort(ticket):
                if self._engine.abort(ticket):
                    self._channel.send(Released(ticket))
            case Tune():
                self._engine.tune(message)
            case Ping():
                self._channel.send(self._engine.usage())
            case BaseException():
                raise message
            case _:
                raise ProtocolError(f"an unexpected {type(message).__name__}")

    def _forever(self, work: Callable[[], None]) -> None:
        try:
            while True:
                work()
        except BaseException as error:
            self._inbox.put(error)

    def _read(self) -> None:
        command = self._channel.receive()
        self._inbox.put(command)
        if isinstance(command, Submit):  # straight on, so that it is ready when the step ends
            self._submits.put(command)

    def _admit(self) -> None:
        submit = self._submits.get()
        try:
            admission = _Admission(*self._intake.admit(submit))
        except RequestError as error:
            admission = _Admission(Rejected.of(submit.ticket, error), [])
        except Exception as error:  # from a template or a tokenizer; no tensor was touched
            message = f"The model could not read this request: {type(error).__name__}: {error}"
            admission = _Admission(Rejected(submit.ticket, message[:1000], 400, None, None), [])
        self._inbox.put(admission)
        _log(submit, admission.answer)


def _log(submit: Submit, answer: Accepted | Answered | Rejected) -> None:
    """The router logs what an engine prints, and keeps the end of it for a crash report."""
    if isinstance(answer, Rejected):
        outcome = f"rejected status={answer.status}"
    else:
        resumed_at = sum(len(tokens) for _, tokens in submit.generated)
        outcome = f"accepted prompt_tokens={answer.prompt_tokens} resumed_at={resumed_at}"
    sys.stdout.write(f"request_id={submit.request_id} {outcome}\n")
