"""The Prometheus metrics that `GET /metrics` exposes."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from thz_jax.inference.result import VERDICTS_BY_SEVERITY
from thz_jax.screening.people import INCOMPLETE

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16)
_ERROR_STATUSES = (307, 400, 401, 403, 405, 408, 409, 413, 415, 422, 500, 503, 504)


class ServiceMetrics:
    """The metrics of one service. They have their own registry, so that a process can run several services."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)
        self.screenings = Counter("thz_screenings", "Completed screenings.", ["verdict"], registry=registry)
        self.errors = Counter(
            "thz_refusals", "Screening requests that got an error response.", ["status"], registry=registry
        )
        self.outcomes = Counter("thz_outcomes", "Recorded search outcomes.", ["found"], registry=registry)
        self.request_latency = Histogram(
            "thz_request_seconds", "Latency from request to verdict.", buckets=_LATENCY_BUCKETS_S, registry=registry
        )
        self.batch_size = Histogram(
            "thz_batch_people", "People per inference batch.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        self.pending_requests = Gauge("thz_waiting", "Pending screening requests.", registry=registry)
        self.model = Info("thz_model", "The current model.", registry=registry)
        self._ready = Gauge("thz_ready", "1 if the service is ready, otherwise 0.", registry=registry)
        self._warning_count = Gauge("thz_warnings", "The number of active warnings.", registry=registry)
        self._warning_by_kind = Gauge("thz_warning", "1 for each active warning.", ["kind"], registry=registry)
        # rate() and increase() need a zero sample before the first increment.
        for verdict in (*VERDICTS_BY_SEVERITY, INCOMPLETE):
            self.screenings.labels(verdict)
        for status in _ERROR_STATUSES:
            self.errors.labels(status)
        for found in ("yes", "no"):
            self.outcomes.labels(found)

    def render_text(self, is_ready: bool, warning_kinds: Iterable[str]) -> bytes:
        """Updates the readiness and warning gauges, and returns all metrics in the Prometheus text format."""
        kinds = list(warning_kinds)
        self._ready.set(is_ready)
        self._warning_count.set(len(kinds))
        self._warning_by_kind.clear()
        for kind in kinds:
            self._warning_by_kind.labels(kind).set(1)
        return generate_latest(self._registry)
