"""What /metrics says."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..results import Replica
from ..stages.playback import Playback

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 60, 120)
_FACTORS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 5, 10)


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._replicas: Sequence[Replica] = ()
        self._registry.register(self)
        self.requests = Counter(
            "omni_requests",
            "Requests that were given to the graph, by HTTP status. 499 means that the client left.",
            ["route", "status"],
            registry=self._registry,
        )
        self.sessions = Gauge("omni_sessions", "WebSockets that are open.", registry=self._registry)
        self.duration = self._histogram("request_seconds", "From a request's start to its last output.", _SECONDS)
        self.first_audio = self._histogram(
            "time_to_first_audio_seconds", "From a request's start to its first audio.", _SECONDS
        )
        self.real_time_factor = self._histogram(
            "real_time_factor", "Seconds that a finished request took, for each second of its audio.", _FACTORS
        )
        self.gaps = self._histogram(
            "playback_gap_seconds", "Each silence in a player that starts at the first audio, unbuffered.", _SECONDS
        )

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"omni_{name}", meaning, buckets=buckets, registry=self._registry)

    def render(self, replicas: Sequence[Replica]) -> bytes:
        # During a rolling restart two have one index. The one that works stands for both.
        by_place = {(each.stage, each.index): each for each in sorted(replicas, key=lambda each: each.state == "ready")}
        self._replicas = list(by_place.values())
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gauge, counter, replicas = GaugeMetricFamily, CounterMetricFamily, self._replicas
        for kind, name, meaning, values in (
            (gauge, "ready", "1 while the replica works.", [float(r.state == "ready") for r in replicas]),
            (gauge, "active_requests", "Requests that it holds.", [r.active_requests for r in replicas]),
            (gauge, "queued_requests", "Requests that wait for a slot in it.", [r.queued for r in replicas]),
            (gauge, "batch_size", "Requests in its last step.", [r.batch_size for r in replicas]),
            (gauge, "cache_use_ratio", "The share of its KV cache in use.", [r.cache_use for r in replicas]),
            (counter, "steps", "Steps that it has run.", [r.steps for r in replicas]),
            (counter, "step_seconds", "Time that it has spent in steps.", [r.step_seconds for r in replicas]),
            (
                counter,
                "busy_seconds",
                "Time that it has worked. Its rate is its load.",
                [r.busy_seconds for r in replicas],
            ),
            (counter, "restarts", "Times that it was respawned.", [r.restarts for r in replicas]),
        ):
            family = kind(f"omni_stage_{name}", meaning, labels=["stage", "replica"])
            for replica, value in zip(replicas, values, strict=True):
                family.add_metric([replica.stage, str(replica.index)], value)
            yield family


class RequestMeter:
    """Adds one request to the metrics. `now` is in seconds from the request's start."""

    def __init__(self, metrics: Metrics, speed: float) -> None:
        self._metrics, self._playback = metrics, Playback(speed)

    @property
    def seconds(self) -> float:
        """How long the audio so far takes to play."""
        return self._playback.delivered / self._playback.speed

    def deliver(self, now: float, seconds: float) -> None:
        if not self._playback.delivered:
            self._metrics.first_audio.observe(now)
        if gap := self._playback.gap(now):
            self._metrics.gaps.observe(gap)
        self._playback = self._playback.after(seconds, now)

    def finish(self, now: float) -> None:
        self._metrics.duration.observe(now)
        if self.seconds:
            self._metrics.real_time_factor.observe(now / self.seconds)
