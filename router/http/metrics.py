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

from router.policy.state import State
from router.policy.stats import SECONDS, ModelStats
from router.status import EngineStatus, ModelStatus
from router.telemetry.logs import dropped_lines

_COUNTERS = {  # each has its field of ModelStats, and its help text
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of the requests that have ended."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked for in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the prefix cache."),
    "requests_resumed": ("resumed", "Times that a request went on in another engine."),
    "requests_convicted": ("convicted", "Requests found to crash the engine."),
}
_HISTOGRAMS = {
    "request_queue_time": ("queue_time", "From a request's arrival to its first engine."),
    "time_to_first_token": ("first_token", "From a request's arrival to its first token."),
    "request_time_per_output_token": ("per_token", "A request's mean time between tokens."),
    "e2e_request_latency": ("latency", "From a request's arrival to its successful end."),
    "engine_recovery": ("recovery", "From noticing an engine's end to its successor being ready."),
}
_GAUGES: dict[str, tuple[Callable[[ModelStatus], float], str]] = {
    "num_requests_running": (attrgetter("running"), "Requests in an engine."),
    "num_requests_waiting": (attrgetter("waiting"), "Requests that wait for an engine."),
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


def render(
    models: Sequence[ModelStatus], tallies: Mapping[str, ModelStats], config_error: str | None
) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Models(models, tallies))
    registry.register(_Router(config_error))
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
        for name, field, label, help in (
            ("request_success", "finished", "finished_reason", "Requests answered."),
            ("request_failure", "failed", "status", "Requests failed; 499 if the client left."),
        ):
            counter = CounterMetricFamily(f"bulkhead_{name}", help, labels=["model", label])
            for model, tally in self._tallies.items():
                for value, count in getattr(tally, field).items():
                    counter.add_metric([model, str(value)], count)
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
