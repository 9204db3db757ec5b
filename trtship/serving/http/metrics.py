"""Prometheus metrics. No label value comes from a client, so label cardinality is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from trtship.serving.http.admission import QueueUsage

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class ServerMetrics:
    def __init__(self, usage: QueueUsage) -> None:
        self.registry = registry = CollectorRegistry()
        self._request_counter = Counter("trtship_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self._latency_histogram = Histogram(
            "trtship_request_seconds",
            "Latency of requests with status 200.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.image_counter = Counter(
            "trtship_images", "Images processed, by outcome: ok or the error kind.", ["outcome"], registry=registry
        )
        self.swap_counter = Counter(
            "trtship_swaps", "Bundle reloads, by outcome: swapped or rejected.", ["outcome"], registry=registry
        )
        self.model_info = Info("trtship_model", "The active model.", registry=registry)
        queued_images = Gauge("trtship_queue_images", "Images in in-flight requests.", registry=registry)
        queued_images.set_function(lambda: usage.image_count)
        queued_bytes = Gauge("trtship_queue_bytes", "Body bytes of in-flight requests.", registry=registry)
        queued_bytes.set_function(lambda: usage.byte_count)
        ProcessCollector(registry=registry)
        for outcome in ("swapped", "rejected"):  # export 0, since PromQL's increase() misses a series that starts at 1
            self.swap_counter.labels(outcome)

    def record_request(self, route: str, status: int, latency_seconds: float) -> None:
        self._request_counter.labels(route, status).inc()
        if status == 200:
            self._latency_histogram.labels(route).observe(latency_seconds)
