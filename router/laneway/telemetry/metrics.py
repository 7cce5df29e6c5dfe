"""The Prometheus series. Label values come from the configuration or a backend, never a caller.

Prometheus sees no increase in a series that is born above zero, so counters are made ahead of use.
A pool's members come and go, so they are counted under the pool's name.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, product
from typing import Any

from laneway.config.rules import Rule
from laneway.config.schema import Config
from laneway.core.latency_class import LatencyClass
from laneway.core.pools import entry_of
from laneway.core.settings import BackendSettings
from laneway.core.slices import gather_in_slices
from laneway.policy.tiers import find_tiers
from laneway.policy.virtual_models import VirtualModels
from laneway.telemetry.record import MISS_CAUSES
from laneway.telemetry.series import Buckets, Count, Counter, Family, Histogram, Labels

OUTCOMES = ("on_target", "late", "cancelled", "refused", "invalid", "failed")
# An engine may list hundreds of adapters. The counters of the rest are made at their first use.
MAX_EXPECTED_MODELS, MAX_EXPECTED_SPLITS = 8, 1000
SPLIT_OUTCOMES = ("transferred", "failed", "cancelled")

#: By family.
Gains = dict[str, dict[Labels, Any]]

_ROUTE_LABELS = ("class", "backend", "hardware", "model")
# The OpenTelemetry GenAI edges, extended down for LPUs and up for queued bulk work.
_TTFT_EDGES_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640),
)
_TPOT_EDGES_S = (
    *(0.0001, 0.00025, 0.0005, 0.00075, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.035),
    *(0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5),
)
_LAG_EDGES_S = (0.002, 0.005, 0.01, 0.02, 0.04, 0.075, 0.125, 0.2, 0.5, 1, 5)


class RouteSeries:
    """The series of one class, backend and model, looked up once."""

    def __init__(self, metrics: "Metrics", labels: tuple[str, str, str, str]) -> None:
        self._metrics = metrics
        self._labels = labels
        self.ended = {outcome: metrics.requests.labels(*labels, outcome) for outcome in OUTCOMES}
        _, backend, _, _ = labels
        if backend:
            self.prompt_tokens = metrics.tokens.labels(*labels, "prompt")
            self.completion_tokens = metrics.tokens.labels(*labels, "completion")
            self.cached_tokens = metrics.cached_tokens.labels(*labels)
            self.expected_cached_tokens = metrics.expected_cached_tokens.labels(*labels)
            self.spend = metrics.spend.labels(*labels)

    # A histogram is dozens of series, too many to make for a route that may never be taken.
    @cached_property
    def ttft(self) -> Buckets:
        return self._metrics.ttft.labels(*self._labels)

    @cached_property
    def audio_latency(self) -> Buckets:
        return self._metrics.audio_latency.labels(*self._labels)

    @cached_property
    def transcribed(self) -> Count:
        return self._metrics.transcribed.labels(*self._labels)

    @cached_property
    def tpot(self) -> Buckets:
        return self._metrics.tpot.labels(*self._labels)

    @cached_property
    def queue_wait(self) -> Buckets:
        return self._metrics.queue_wait.labels(self._labels[0])


class TenantSeries:
    def __init__(self, metrics: "Metrics", tenant: str) -> None:
        self.ended = {each: metrics.tenant_requests.labels(tenant, each) for each in OUTCOMES}
        self.prompt_tokens = metrics.tenant_tokens.labels(tenant, "prompt")
        self.completion_tokens = metrics.tenant_tokens.labels(tenant, "completion")
        self.spend = metrics.tenant_spend.labels(tenant)


class Metrics:
    """What is counted as it happens. What can be read at any time is in `gauges`."""

    def __init__(self) -> None:
        self.families: dict[str, Family[Any]] = {}
        self._routes: dict[tuple[str, str, str, str], RouteSeries] = {}
        self._tenants: dict[str, TenantSeries] = {}
        self._listed: dict[str, list[str]] = {}
        counter, route = self._counter, _ROUTE_LABELS
        self.requests = counter(
            "requests", "This counts the requests that have ended, by outcome.", *route, "outcome"
        )
        self.misses = counter(
            "target_misses",
            "This counts the requests that missed their latency target, by cause.",
            "class",
            "model",
            "cause",
        )
        self.tokens = counter(
            "tokens",
            "This counts the tokens of every attempt on a backend, finished or not.",
            *route,
            "kind",
        )
        self.cached_tokens = counter(
            "cached_tokens",
            "This counts the prompt tokens that a backend reported as cached.",
            *route,
        )
        self.expected_cached_tokens = counter(
            "expected_cached_tokens",
            "This counts the prompt tokens that the gateway expected a backend to have cached.",
            *route,
        )
        self.transcribed = counter(
            "transcribed_seconds", "This counts the seconds of audio that were transcribed.", *route
        )
        self.moves = counter(
            "session_moves",
            "This counts the session turns that moved to a backend from another backend or rank.",
            "backend",
        )
        self.spend = counter(
            "spend_dollars",
            "This counts the dollars spent on backends' usage, without hourly prices.",
            *route,
        )
        self.tenant_requests = counter(
            "tenant_requests",
            "This counts a tenant's requests that have ended, by outcome.",
            "tenant",
            "outcome",
        )
        self.tenant_tokens = counter(
            "tenant_tokens",
            "This counts a tenant's tokens, once per request however many attempts it took.",
            "tenant",
            "kind",
        )
        self.tenant_spend = counter(
            "tenant_spend_dollars",
            "This counts the dollars spent on a tenant's requests, without hourly prices.",
            "tenant",
        )
        self.model_requests = counter(
            "model_requests",
            "This counts the ended requests for a virtual model, by the model that answered.",
            *("requested_model", "model", "outcome"),
        )
        self.model_fallbacks = counter(
            "model_fallbacks",
            "This counts the requests that fell back from a model to the next model.",
            "requested_model",
            "model",
        )
        self.usage_dropped = counter(
            "usage_dropped_rows",
            "This counts the usage rows that were lost because too many were waiting to be stored.",
        ).labels()
        self.worker_restarts = counter(
            "worker_restarts", "This counts the worker processes that were replaced."
        ).labels()
        self.spills = counter(
            "spills",
            "This counts the attempts sent to a spill backend in place of a preferred backend.",
            "class",
            "backend",
        )
        self.hedges = counter(
            "hedges",
            "This counts the second attempts started beside a slow first attempt.",
            "class",
            "outcome",
        )
        self.failovers = counter(
            "failovers",
            "This counts the requests retried or continued after a backend failed or was busy.",
            "backend",
            "kind",
        )
        self.splits = counter(
            "disaggregated_attempts",
            "This counts the attempts whose prefill and decode were sent to different backends.",
            *("prefill_backend", "backend", "outcome"),
        )
        self.preemptions = counter(
            "preemptions",
            "This counts the attempts stopped to make room for a more urgent class.",
            "class",
            "backend",
        )
        self.reloads = counter(
            "config_reloads",
            "This counts the configuration changes that were applied or rejected.",
            "outcome",
        )
        self.job_lines = counter(
            "job_lines", "This counts the job lines that got a result on this replica.", "outcome"
        )
        for outcome in ("applied", "rejected"):
            self.reloads.labels(outcome)
        for outcome in ("succeeded", "failed"):
            self.job_lines.labels(outcome)
        self.loop_lag = self._histogram(
            "event_loop_lag",
            "This measures how long work waits for the event loop, 20 times per second.",
            (),
            _LAG_EDGES_S,
        ).labels()
        self.split_phase = self._histogram(
            "disaggregated_phase",
            "This measures a disaggregated request's prefill, cache transfer and first step.",
            ("backend", "phase"),
            _TTFT_EDGES_S,
        )
        self.queue_wait = self._histogram(
            "queue_wait",
            "This measures each request's total time in the gateway's queue.",
            ("class",),
            _TTFT_EDGES_S,
        )

    def configure(self, config: Config) -> None:
        """Makes each target an edge of its histogram. A new edge starts that histogram again."""
        targets: list[LatencyClass | Rule] = [*config.classes.values(), *config.rules]
        self.ttft = self._histogram(
            "time_to_first_token",
            "This measures the time from a request's arrival to its first token of any kind.",
            _ROUTE_LABELS,
            (*_TTFT_EDGES_S, *(each.ttft_s for each in targets)),
        )
        self.audio_latency = self._histogram(
            "audio_time_to_first_output",
            "This measures the time from an audio request's arrival to its first text or audio.",
            _ROUTE_LABELS,
            (*_TTFT_EDGES_S, *(each.ttft_s for each in targets)),
        )
        self.tpot = self._histogram(
            "time_per_output_token",
            "This measures each finished reply's mean time between tokens.",
            _ROUTE_LABELS,
            (*_TPOT_EDGES_S, *(each.tpot_s for each in targets)),
        )
        self._routes.clear()
        self._config = config
        for name, latency_class in config.classes.items():
            self.queue_wait.labels(name)
            for outcome in ("won", "lost") if latency_class.hedge else ():
                self.hedges.labels(name, outcome)
        for backend, kind in product(config.backends, ("retry", "continuation", "throttled")):
            self.failovers.labels(backend.name, kind)
        for backend in config.backends:
            self.moves.labels(backend.name)
        prefillers = {each.entry for each in config.backends if each.prefills_for_others}
        decoders = {each.entry for each in config.backends if each.takes_transfers}
        for labels in islice(product(prefillers, decoders, SPLIT_OUTCOMES), MAX_EXPECTED_SPLITS):
            self.splits.labels(*labels)
        for tenant in config.tenants:
            self.of_tenant(tenant.name)
        for name, models in VirtualModels(config.models).served.items():
            for model, outcome in product(models, OUTCOMES):
                self.model_requests.labels(name, model, outcome)
                self.model_fallbacks.labels(name, model)
        self._is_expected = False

    def note_models(self, backend: str, models: Iterable[str]) -> None:
        """Notes the models that a backend lists, in case the configuration names none."""
        listed = list(islice(models, MAX_EXPECTED_MODELS))
        if listed != self._listed.get(backend, []):
            self._listed[backend], self._is_expected = listed, False

    def of(self, class_name: str, backend: str, hardware: str, model: str) -> RouteSeries:
        labels = class_name, entry_of(backend), hardware, model
        if not (series := self._routes.get(labels)):
            series = self._routes[labels] = RouteSeries(self, labels)
        return series

    def of_tenant(self, tenant: str) -> TenantSeries:
        if not (series := self._tenants.get(tenant)):
            series = self._tenants[tenant] = TenantSeries(self, tenant)
        return series

    async def render(self, gauges: Iterable[str] = (), with_tenants: bool = True) -> list[bytes]:
        """Returns the exposition in small parts, since joining them would hold up streams."""
        await self._expect()
        families = [
            each.lines()
            for name, each in self.families.items()
            if with_tenants or not name.startswith("tenant_")
        ]
        lines = chain(*families, gauges)
        pieces = iter(lambda: "".join(islice(lines, 16)).encode(), b"")
        return await gather_in_slices(pieces)

    async def take(self) -> Gains:
        """Hands over all that has been counted since the last call, for another's `add`."""
        await self._expect()
        return {
            name: dict(filter(None, await gather_in_slices(family.take())))
            for name, family in list(self.families.items())
        }

    def add(self, gains: Gains) -> None:
        for name, own in gains.items():
            self.families[name].add(own)

    async def _expect(self) -> None:
        if not self._is_expected:
            self._is_expected = True
            await gather_in_slices(self._expected_routes())

    def _expected_routes(self) -> Iterator[RouteSeries]:
        # A request can end before its class or its model is known.
        yield self.of("", "", "", "")
        serving: dict[str, list[BackendSettings]] = defaultdict(list, {"": []})
        for backend in self._config.backends:
            for model in list(backend.models) or self._listed.get(backend.name, []):
                serving[model].append(backend)
        for (name, latency_class), model in product(self._config.classes.items(), serving):
            self.of(name, "", "", model)
            for cause in MISS_CAUSES if latency_class.ttft_s else ():
                self.misses.labels(name, model, cause)
            tiers = find_tiers(latency_class, latency_class.require, serving[model])
            for backend in tiers.spill if tiers.preferred else ():
                self.spills.labels(name, backend.name)
            for backend in tiers.all:
                yield self.of(name, backend.name, backend.hardware, model)
                if latency_class.preemptible:
                    self.preemptions.labels(name, backend.name)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        counter = self.families[name] = Counter(f"laneway_{name}_total", description, labels)
        return counter

    def _histogram(
        self, name: str, description: str, labels: tuple[str, ...], edges: Iterable[float | None]
    ) -> Histogram:
        wanted = {round(edge, 9) for edge in edges if edge}
        if isinstance(old := self.families.get(name), Histogram) and wanted.issubset(old.edges):
            return old
        new = self.families[name] = Histogram(
            f"laneway_{name}_seconds", description, labels, wanted
        )
        return new
