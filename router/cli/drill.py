"""`bulkhead drill`: kills and freezes each engine under traffic, and counts what was lost."""

import os
import signal
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path

import anyio

from engine_proc.protocol import Delta, Embed, Generate, Request, RequestError, Rerank, Sampling
from router.cli.output import CommandError, plain, print_table
from router.config.load import load_config
from router.router import Router

_STREAMS = 3
_TOKENS = 64
_TEXTS = 16  # in a request to a pooling model
_FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


@dataclass
class _Stream:
    """What one client saw."""

    wanted: int
    deltas: list[Delta] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of its start, and of each arrival
    error: str | None = None

    @property
    def lost(self) -> int:
        return self.wanted - len({delta.index for delta in self.deltas})

    @property
    def repeated(self) -> int:
        return len(self.deltas) - len({delta.index for delta in self.deltas})

    @property
    def worst_gap(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0)


class _Traffic:
    """Keeps streams open to some models until it is told to stop."""

    def __init__(self, router: Router, names: list[str]) -> None:
        self.streams: dict[str, list[_Stream]] = {name: [] for name in names}
        self.stopping = False
        self._router = router
        self._numbers = count()

    async def client(self, name: str) -> None:
        model = self._router.model_status(name)
        tokens = min(_TOKENS, (model.engines[0].max_model_len or _TOKENS) // 2)
        while not self.stopping:
            text = f"{next(self._numbers)}."
            requests: dict[str | None, Request] = {
                "embed": Embed([text] * _TEXTS),
                "rerank": Rerank(text, [text] * _TEXTS),
            }
            sampling = Sampling(max_tokens=tokens, ignore_eos=True)
            request = requests.get(model.kind, Generate(text, sampling))
            stream = _Stream(
                tokens if isinstance(request, Generate) else 0, times=[anyio.current_time()]
            )
            self.streams[name].append(stream)
            try:
                with self._router.submit(name, request) as cursor:
                    async for batch in cursor.batches():
                        stream.deltas += (delta for _, delta in batch)
                        stream.times.append(anyio.current_time())
                stream.times.append(anyio.current_time())
            except RequestError as error:
                stream.error = error.message
                return

    def is_under_way(self, name: str) -> bool:
        """Whether a fault now would hit a request that is far from its end."""
        return any(
            stream.error or not stream.wanted or 0 < len(stream.deltas) <= stream.wanted // 2
            for stream in self.streams[name]
        )


async def drill(path: Path) -> None:
    """Raises `CommandError` if a model does not start, or if anything is lost."""
    rows, errors = [], []
    if load_config(path)[0].cluster:
        raise CommandError("The drill signals engines on this machine, so it cannot use a cluster.")
    async with Router.open(path, watch=False) as router:
        print("Starting the models...", flush=True)
        await router.started()
        for name, entry in router.config.models.items():
            if entry.command:
                print(plain(f"{name}: left out, because a command's streams are not resumed"))
                continue
            if router.model_status(name).state == "unloaded":
                await router.load(name)
            if (status := router.model_status(name)).state != "ready":
                raise CommandError(f"{name} did not start: {status.last_error}")
            for fault in _FAULTS:
                wait = f" (watchdog_timeout is {entry.watchdog_timeout:g} s)" * (fault == "freeze")
                print(plain(f"{name}: {fault}{wait}"), flush=True)
                streams = await _round(router, name, _FAULTS[fault])
                own = streams.pop(name)
                others = [stream for each in streams.values() for stream in each]
                failed = [stream.error for stream in own + others if stream.error]
                lost = sum(stream.lost for stream in own + others)
                repeated = sum(stream.repeated for stream in own + others)
                counts = (len(own + others), len(failed), lost, repeated)
                rows.append((name, fault, *counts, _worst_gap(own), _worst_gap(others)))
                if failed or lost or repeated:
                    errors.append(f"{name}, {fault}: {failed[0] if failed else 'tokens were lost'}")
                if router.model_status(name).state == "failed":
                    break
    print()
    losses = ("requests lost", "tokens lost", "tokens repeated")
    print_table(("model", "fault", "requests", *losses, "pause", "neighbours' worst gap"), rows)
    if errors:
        raise CommandError("\n".join(errors))
    print("\nNothing was lost.")


async def _round(router: Router, name: str, number: int) -> dict[str, list[_Stream]]:
    ready = [model.name for model in router.status() if model.state == "ready"]
    traffic = _Traffic(router, [each for each in ready if not router.relays(each)])
    restarts = router.model_status(name).restarts
    async with anyio.create_task_group() as tasks:
        for each in traffic.streams:
            for _ in range(_STREAMS if each == name else 1):
                tasks.start_soon(traffic.client, each)
        while not traffic.is_under_way(name):
            await anyio.sleep(0.002)
        engines = sorted(router.model_status(name).engines, key=lambda engine: -engine.running)
        if pids := [engine.pid for engine in engines if engine.pid]:
            os.kill(pids[0], number)
        while (status := router.model_status(name)).state != "failed" and pids:
            back = sum(engine.state == "ready" for engine in status.engines) >= len(engines)
            if status.restarts > restarts and back:
                break
            await anyio.sleep(0.05)
        traffic.stopping = True
    return traffic.streams


def _worst_gap(streams: list[_Stream]) -> str | None:
    return f"{max(stream.worst_gap for stream in streams):.2f} s" if streams else None
