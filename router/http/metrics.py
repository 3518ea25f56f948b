"""Renders the router's and the models' statistics as Prometheus metrics.

They are read at each scrape. Every label value comes from the file or from a fixed set.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from router.config.keys import named_keys
from router.config.schema import NamedKey
from router.policy.quota import LIMITS, Quota
from router.policy.state import State
from router.policy.stats import SECONDS, KeyUsage, ModelStats
from router.router import Router
from router.status import EngineStatus, ModelStatus
from router.telemetry.logs import dropped_lines

_USAGE = {  # each has its field of KeyUsage, and its help text
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of the requests that have ended."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked for in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the prefix cache."),
}
# A series must exist before its first event, or `rate` and `increase` miss that event.
_REASONS = ("stop", "length", "tool_calls")
_STATUSES = (400, 404, 422, 429, 499, 500, 502, 503)
_COUNTERS = {  # each has its field of ModelStats, and its help text
    "num_preemptions": ("preemptions", "Times that a request was put out of a batch."),
    "spec_decode_num_draft_tokens": ("guessed_tokens", "Tokens that were guessed."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Guessed tokens that were right."),
    "requests_resumed": ("resumed", "Times that a request went on in another engine."),
    "requests_convicted": ("convicted", "Requests found to crash the engine."),
}
_HISTOGRAMS = {
    "request_queue_time": ("queue_time", "From a request's arrival to its first step."),
    "request_prefill_time": ("prefill_time", "From a request's first step to its first token."),
    "request_decode_time": ("decode_time", "From its first token to its last, without pauses."),
    "time_to_first_token": ("first_token", "From a request's arrival to its first token."),
    "request_time_per_output_token": ("per_token", "A request's mean time between tokens."),
    "e2e_request_latency": ("latency", "From a request's arrival to its successful end."),
    "engine_recovery": ("recovery", "From noticing an engine's end to its successor being ready."),
}
_GAUGES: dict[str, tuple[Callable[[ModelStatus], float], str]] = {
    "num_requests_running": (attrgetter("running"), "Requests in a batch."),
    "num_requests_waiting": (
        attrgetter("waiting"),
        "Requests in the router's queue or an engine's.",
    ),
    "model_generation": (attrgetter("generation"), "The generation that is serving."),
    "engines_ready": (
        lambda model: sum(engine.state == "ready" for engine in model.engines),
        "Engines that take requests.",
    ),
}
_ENGINE_GAUGES = {
    "memory_used_bytes": ("memory_used_bytes", "Memory that an engine uses."),
    "memory_budget_bytes": ("memory_budget_bytes", "An engine's share."),
    "kv_cache_usage_perc": ("kv_cache_usage", "The part of the KV cache in use, from 0 to 1."),
    "batch_limit": ("batch_limit", "Sequences that an engine may run at once."),
}


def render(router: Router, quotas: Mapping[str, Quota]) -> bytes:
    registry, models, tallies = CollectorRegistry(), router.status(), router.tallies()
    keys = named_keys(router.config.api_keys)
    registry.register(_Models(models, tallies))
    registry.register(_Usage(models, tallies, keys))
    registry.register(_Quotas([quotas.get(name) or Quota(key) for name, key in keys.items()]))
    registry.register(_Router(router.config_error))
    ProcessCollector(namespace="bulkhead", registry=registry)
    return generate_latest(registry)


class _Router(Collector):
    def __init__(self, config_error: str | None) -> None:
        self._config_error = config_error

    def collect(self) -> Iterator[Metric]:
        help = "1 while the saved config file, or a part of it, is refused."
        yield GaugeMetricFamily("bulkhead_config_error", help, self._config_error is not None)
        help = "Log lines that stderr did not take."
        yield CounterMetricFamily("bulkhead_log_lines_dropped", help, dropped_lines())


class _Quotas(Collector):
    def __init__(self, quotas: Sequence[Quota]) -> None:
        self._quotas = quotas

    def collect(self) -> Iterator[Metric]:
        help = "Requests refused because their key had reached a limit."
        refusals = CounterMetricFamily("bulkhead_key_refusals", help, labels=["key", "limit"])
        opened = GaugeMetricFamily(
            "bulkhead_key_open_requests", "A key's open requests.", labels=["key"]
        )
        for quota in self._quotas:
            opened.add_metric([quota.key.name], quota.open_requests)
            for limit in LIMITS:
                refusals.add_metric([quota.key.name, limit], quota.refusals[limit])
        yield from (refusals, opened)


class _Usage(Collector):
    """Usage by model and key. A series has the label `key` only for a named key."""

    def __init__(
        self,
        models: Sequence[ModelStatus],
        tallies: Mapping[str, ModelStats],
        keys: Mapping[str, NamedKey],
    ) -> None:
        self._series: list[tuple[dict[str, str], KeyUsage]] = []
        for model in models:
            names = set(model.names)
            users = (n for n, key in keys.items() if key.models is None or names & {*key.models})
            usage = dict.fromkeys(("", *users), KeyUsage()) | tallies[model.name].usage
            for key, own in usage.items():
                self._series.append(({"model": model.name} | ({"key": key} if key else {}), own))

    def collect(self) -> Iterator[Metric]:
        for name, (field, help) in _USAGE.items():
            counter = CounterMetricFamily(f"bulkhead_{name}", help)
            for labels, usage in self._series:
                counter.add_sample(f"{counter.name}_total", labels, getattr(usage, field))
            yield counter
        for name, field, label, usual, help in (
            ("request_success", "finished", "finished_reason", _REASONS, "Requests answered."),
            ("request_failure", "failed", "status", _STATUSES, "Failures; 499 if the client left."),
        ):
            counter = CounterMetricFamily(f"bulkhead_{name}", help)
            for labels, usage in self._series:
                for value, count in (dict.fromkeys(usual, 0) | dict(getattr(usage, field))).items():
                    counter.add_sample(f"{counter.name}_total", labels | {label: str(value)}, count)
            yield counter


class _Models(Collector):
    def __init__(self, models: Sequence[ModelStatus], tallies: Mapping[str, ModelStats]) -> None:
        self._models = models
        self._tallies = tallies

    def collect(self) -> Iterator[Metric]:
        for families in (self._states, self._engines, self._counts, self._times):
            yield from families()

    def _states(self) -> Iterator[Metric]:
        for name, (read, help) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"bulkhead_{name}", help, labels=["model"])
            for model in self._models:
                gauge.add_metric([model.name], read(model))
            yield gauge
        help = "1 for the state that a model is in."
        states = GaugeMetricFamily("bulkhead_model_state", help, labels=["model", "state"])
        help = "Engines replaced after a fault."
        restarts = CounterMetricFamily("bulkhead_engine_restarts", help, labels=["model"])
        for model in self._models:
            restarts.add_metric([model.name], model.restarts)
            for state in get_args(State):
                states.add_metric([model.name, state], state == model.state)
        yield from (states, restarts)

    def _engines(self) -> Iterator[Metric]:
        engines: dict[tuple[str, str], EngineStatus] = {}
        for model in self._models:
            for engine in model.engines:  # during a reload, the one that serves is listed first
                engines.setdefault((model.name, str(engine.replica)), engine)
        for name, (field, help) in _ENGINE_GAUGES.items():
            gauge = GaugeMetricFamily(f"bulkhead_{name}", help, labels=["model", "replica"])
            for labels, engine in engines.items():
                if (value := getattr(engine, field)) is not None:
                    gauge.add_metric(labels, value)
            yield gauge

    def _counts(self) -> Iterator[Metric]:
        for name, (field, help) in _COUNTERS.items():
            counter = CounterMetricFamily(f"bulkhead_{name}", help, labels=["model"])
            for model, tally in self._tallies.items():
                counter.add_metric([model], getattr(tally, field))
            yield counter

    def _times(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for name, (field, help) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"bulkhead_{name}_seconds", help, labels=["model"])
            for model, tally in self._tallies.items():
                histogram = getattr(tally, field)
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric([model], buckets, histogram.total)
            yield family
