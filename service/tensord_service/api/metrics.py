"""Prometheus metrics. No label holds a tenant, a name or anything else that a caller chooses."""

import functools
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensord_service.executors import Executor

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


class Metrics(Collector):
    """Counts requests as they end, and reads the state of the scheduler and the executor when it is scraped."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._registry = executor, prometheus.CollectorRegistry()
        common: Any = {"namespace": "tensord", "registry": self._registry}
        self._requests = prometheus.Counter(
            "requests", "Finished requests.", ("route", "method", "status", "code"), **common
        )
        self._seconds = prometheus.Histogram(
            "request_seconds", "The latency of requests.", ("route",), buckets=_BUCKETS, **common
        )
        self._waits = prometheus.Histogram(
            "queue_seconds", "The wait of requests that were queued.", buckets=_BUCKETS, **common
        )
        self._series = functools.cache(self._find_series)
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def count(self, route: str, method: str, status: int, code: str, seconds: float, waited: float) -> None:
        requests, latency = self._series(route, method if method in _METHODS else "other", status, code)
        requests.inc()
        latency.observe(seconds)
        if waited:
            self._waits.observe(waited)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the present values. This initializes no device, so a GPU appears only once it has been used."""
        executor, accounts = self._executor, self._executor.scheduler.accounts
        running, waiting = executor.scheduler.queue.counts
        entries, hits, misses, seconds = executor.compile_counts()
        for name, description, value in (
            ("running_requests", "Requests that have been admitted.", running),
            ("queue_length", "Requests that are waiting in the queue.", waiting),
            (
                "stored_bytes",
                "The disk space that all tenants use.",
                sum(list(executor.directory.index.footprints.values())),
            ),
            ("compile_cache_entries", "XLA executables in the cache.", entries),
            *executor.gauges(),
        ):
            yield GaugeMetricFamily(f"tensord_{name}", description, value)
        yield CounterMetricFamily("tensord_compile_cache_hits", "XLA executables that were reused.", hits)
        yield CounterMetricFamily("tensord_compile_cache_misses", "XLA executables that were compiled.", misses)
        yield CounterMetricFamily("tensord_compile_seconds", "The time spent compiling XLA executables.", seconds)

        limit = GaugeMetricFamily("tensord_memory_limit_bytes", "The limit of each memory.", labels=["device"])
        used = GaugeMetricFamily("tensord_memory_bytes", "The memory in use.", labels=["device", "kind"])
        for memory in list(accounts.values()):
            limit.add_metric([memory.name], memory.limit)
            used.add_metric([memory.name, "resident"], memory.resident())
            used.add_metric([memory.name, "claimed"], memory.claimed)
        used.add_metric([accounts.host.name, "pooled"], accounts.host.reclaimer.idle_bytes(accounts.host))
        yield from (limit, used)

    def _find_series(self, route: str, method: str, status: int, code: str) -> tuple[Any, Any]:
        return self._requests.labels(route, method, status, code), self._seconds.labels(route)
