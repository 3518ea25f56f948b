"""Runs one client's request on another server, from its start or from where it broke off."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from hashlib import blake2b

import orjson

from engine_proc.protocol import Abilities, Forward, Probed, Relayed, RequestError, Submit
from router.backends.external.dialects import dialect_of
from router.backends.external.dialects.base import (
    Differs,
    Piece,
    Prefill,
    PrefillUsage,
    TextDialect,
)
from router.backends.external.dialects.choices import Chat
from router.backends.external.dialects.messages import Messages
from router.backends.external.dialects.through_chat import AsMessages, as_chat
from router.backends.external.events import ODD_SHAPE, Event, Json
from router.backends.external.probe import sample
from router.backends.external.resuming import Attempt, attempts, is_seeded
from router.backends.external.splice import Continuation, Splicer
from router.backends.external.transcript import Transcript
from router.backends.external.upstream import Broken, Upstream
from router.backends.external.whole import read_whole
from router.schemas.pacing import for_each, in_thread

Parts = AsyncIterator[Relayed]

_PLAIN_ANSWER = Prefill("text")  # stands for any answer that has no reasoning and no call
_SEEDS = 1 << 31  # llama.cpp's have 32 bits


class CannotResume(Exception):
    """The server works, but it cannot write the rest of this answer."""


class Relay:
    def __init__(
        self,
        upstream: Upstream,
        probed: Probed,
        submit: Submit,
        passes_canary: Callable[[], Awaitable[bool]],
    ) -> None:
        assert isinstance(submit.request, Forward)
        self.delivered = list(submit.delivered)
        self._upstream = upstream
        self._probed = probed
        self._submit = submit
        self._request = submit.request
        self._passes_canary = passes_canary
        self._dialect = dialect_of(submit.request.path)
        self._prompt_lengths: dict[bytes, int] = {}  # that the server has counted, by request

    async def parts(self) -> Parts:
        """Yields the rest of the answer. A part with no data says that the server is at work.

        Raises `Broken`, `CannotResume`, or `RequestError` with the server's own error.
        """
        if not self.delivered:
            parts = self._replay(Splicer(Transcript(self._dialect()), self._request.body))
        elif self._submit.weights in (None, self._probed.weights):
            parts = self._resume()
        else:
            raise CannotResume("its model's files have changed")
        async for part in parts:
            if part.streamed and part.data:
                self.delivered.append(part.data)
            yield part

    async def _resume(self) -> Parts:
        transcript = Transcript(self._dialect())
        await for_each(self.delivered, transcript.add)
        cause, before = "the next one wrote another answer", len(self.delivered)
        delivered = transcript.prefill()
        for number, prefill in enumerate(self._attempts(delivered)):
            if prefill is None or delivered is None:
                parts = self._replay(Splicer(transcript, self._request.body))
            else:
                parts = self._continue(transcript, delivered, prefill, number)
            try:
                async for part in parts:
                    yield part
                return
            except RequestError as error:
                if error.status >= 500:
                    raise
                cause = f"the next one refused the request ({error.message})"
            except Differs:
                pass
            if len(self.delivered) > before:  # the transcript is out of date
                break
        raise CannotResume(cause)

    def _attempts(self, prefill: Prefill | None) -> list[Attempt]:
        if prefill is None or not issubclass(self._dialect, TextDialect):
            return [None]
        can = self._abilities(self._continuing_dialect().path)
        return attempts(self._dialect, self._request.body, can, prefill)

    def _abilities(self, path: str) -> Abilities:
        return self._probed.routes.get(path, Abilities())

    def _continuing_dialect(self) -> type[TextDialect]:
        assert issubclass(self._dialect, TextDialect)
        needs_chat = self._dialect is Messages and not self._abilities(Messages.path).prefill
        return Chat if needs_chat else self._dialect

    def _seeded(self, path: str, body: Json, number: int = 0) -> Json:
        """Gives a stream the router's seed, so that it can be written again."""
        if not (body.get("stream") and self._abilities(path).takes_seed):
            return body
        if is_seeded(body) and not number:
            return body
        return body | {"seed": (self._submit.seed + number) % _SEEDS}

    def _replay(self, splicer: Splicer) -> Parts:
        request = self._request
        body = self._seeded(request.path, request.body)
        return self._send(replace(request, body=body), splicer, is_continuation=False)

    async def _continue(
        self, transcript: Transcript, delivered: Prefill, prefill: Prefill, number: int
    ) -> Parts:
        """`prefill` is what has been delivered, or a little less."""
        own = self._request.body
        dialect = self._continuing_dialect()
        can, is_translated = self._abilities(dialect.path), dialect is not self._dialect
        assert can.prefill is not None
        body = await in_thread(lambda: as_chat(own)) if is_translated else own
        if (extended := dialect.extended(body, prefill, can.prefill)) is None:
            raise Differs
        left_out = delivered.text.removeprefix(prefill.text)
        overlap = [Piece("text", left_out)]
        if can.echoes:
            overlap = [Piece("reasoning", prefill.reasoning), Piece("text", delivered.text)]
        prefilled = await self._count(dialect, body, prefill, transcript.tokens_without(left_out))
        splicer = Splicer(transcript, own, Continuation(overlap, prefilled, delivered.text))
        if (limit := dialect.limit(body)) is not None:
            if limit <= prefilled.tokens:
                splicer.cut_short(None)
                yield self._part(splicer, splicer.end())
                return
            extended = dialect.limited(extended, limit - prefilled.tokens)
        if isinstance(least := extended.get("min_tokens"), int):
            extended["min_tokens"] = max(0, least - prefilled.tokens)
        extended = self._seeded(dialect.path, extended, number)
        request = replace(self._request, path=dialect.path, body=extended)
        translate = AsMessages() if is_translated else None
        async for part in self._send(request, splicer, translate, is_continuation=True):
            yield part

    async def _count(
        self, dialect: type[TextDialect], body: Json, prefill: Prefill, events: int
    ) -> PrefillUsage:
        """Has the server count the prefill's tokens, because one event may hold several.

        It reads the prompt with and without the prefill, which its prefix cache makes cheap.
        llama.cpp's Messages omit the prompt's length when the first token is only part of a
        character. In that case, the prefill is counted on a short chat.
        """
        for each, asked in ((dialect, body), (Chat, Chat.sample | {"stream": True})):
            can = self._abilities(each.path)
            extended = can.prefill and each.extended(asked, prefill, can.prefill)
            if extended and can.counts_prefill:
                own, longer = [await self._prompt_tokens(each, one) for one in (asked, extended)]
                if own and longer:
                    return PrefillUsage(max(1, events, longer - own), own if asked is body else 0)
        return PrefillUsage(max(1, events))

    async def _prompt_tokens(self, dialect: type[TextDialect], body: Json) -> int:
        short = {name: value for name, value in body.items() if name != "min_tokens"}
        short = dialect.limited(short, 1)
        short |= dialect.usage_fields if self._abilities(dialect.path).takes_options else {}
        key = blake2b(orjson.dumps([dialect.path, short])).digest()
        if key not in self._prompt_lengths:
            counted = await sample(self._upstream, dialect, short, self._submit.request_id)
            self._prompt_lengths[key] = counted.prompt_tokens
        return self._prompt_lengths[key]

    async def _send(
        self,
        request: Forward,
        splicer: Splicer,
        translate: Callable[[Event], list[Event]] | None = None,
        *,
        is_continuation: bool,
    ) -> Parts:
        is_on_trial = self._submit.recompute
        can_continue = is_continuation or (is_on_trial and bool(self._attempts(_PLAIN_ANSWER)[0]))
        async with self._upstream.post(request, self._submit.request_id) as answer:
            if not answer.is_stream:
                if self.delivered:
                    raise Differs
                yield await read_whole(answer, self._submit.ticket, request)
                return
            async with aclosing(answer.events()) as batches:
                async for events in batches:
                    try:
                        for event in events:
                            for each in translate(event) if translate else (event,):
                                splicer.feed(each)
                    except (RequestError, Differs):
                        yield self._part(splicer)  # with the events that came before
                        raise
                    except ODD_SHAPE as error:
                        raise ValueError(f"an event makes no sense: {error!r}") from error
                    if splicer.has_ended:
                        break
                    is_plain = is_continuation or splicer.kinds == {"text"}
                    yield self._part(splicer, can_continue=can_continue and is_plain)
            if not splicer.is_finished and not await self._passes_canary():
                raise Broken("it ended the stream as it went down")
            reason = splicer.end()
        yield self._part(splicer, reason)

    def _part(
        self, splicer: Splicer, finish_reason: str | None = None, *, can_continue: bool = False
    ) -> Relayed:
        data, tokens = splicer.take()
        return Relayed(
            self._submit.ticket,
            data,
            True,
            tokens,
            splicer.prompt_tokens,
            finish_reason,
            weights=self._probed.weights,
            can_continue=can_continue,
        )
