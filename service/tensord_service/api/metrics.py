"""Prometheus metrics. No label holds a tenant, a name or anything else that a caller chooses."""

import functools
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensord_service.backends.xla.backend import XlaBackend
from tensord_service.engine.core import Engine

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, prometheus.CollectorRegistry()
        own: Any = {"namespace": "tensord", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests.", ("route", "method", "status", "code"), **own)
        self._seconds = prometheus.Histogram("request_seconds", "Their latency.", ("route",), buckets=_BUCKETS, **own)
        self._waits = prometheus.Histogram("queue_seconds", "The waits of those that waited.", buckets=_BUCKETS, **own)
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
        """It starts no device, so a card shows once it has been used."""
        engine = self._engine
        running, waiting = engine.admission.counts
        yield GaugeMetricFamily("tensord_running_requests", "Requests that have been admitted.", running)
        yield GaugeMetricFamily("tensord_queue_length", "Requests that wait.", waiting)
        yield GaugeMetricFamily(
            "tensord_stored_bytes", "Stored, by all tenants.", sum(list(engine.store.used.values()))
        )
        limit = GaugeMetricFamily("tensord_memory_limit_bytes", "The limit of each memory.", labels=["device"])
        used = GaugeMetricFamily("tensord_memory_bytes", "What counts against it.", labels=["device", "kind"])
        for memory in engine.memories():
            limit.add_metric([memory.name], memory.limit)
            used.add_metric([memory.name, "resident"], memory.resident())
            used.add_metric([memory.name, "claimed"], memory.claimed)
        used.add_metric([engine.host.name, "pooled"], engine.pool.idle_bytes)
        yield from (limit, used)
        if engine.router:
            link = engine.router.link
            yield GaugeMetricFamily("tensord_scheduler_up", "1 while it answers.", link.status != "no scheduler")
            yield GaugeMetricFamily("tensord_scheduler_tasks", "Tasks and values that it knows of.", link.tasks)
            yield GaugeMetricFamily("tensord_workers", "Workers that take programs.", len(link.available()))
        for backend in engine.runner.backends:
            if isinstance(backend, XlaBackend):
                cache = backend.device.cache.describe()
                yield GaugeMetricFamily("tensord_compile_cache_entries", "XLA's executables.", cache["count"])
                yield CounterMetricFamily("tensord_compile_cache_hits", "Executables reused.", cache["hits"])
                yield CounterMetricFamily("tensord_compile_cache_misses", "Executables compiled.", cache["misses"])
                yield CounterMetricFamily("tensord_compile_seconds", "Spent compiling them.", cache["compile_seconds"])

    def _find_series(self, route: str, method: str, status: int, code: str) -> tuple[Any, Any]:
        return self._requests.labels(route, method, status, code), self._seconds.labels(route)
