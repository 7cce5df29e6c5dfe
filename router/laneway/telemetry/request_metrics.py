"""Counts requests and their attempts in the Prometheus series."""

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import GatewayError
from laneway.core.pools import entry_of
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.metrics import Metrics, RouteSeries
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import EXCUSED, RequestRecord


class RequestMetrics(Observer):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def first_token(self, record: RequestRecord) -> None:
        # A call that is not streamed may yet start again, so its sample waits for its end.
        if record.queued and record.queued.streaming and not record.earlier_arrivals:
            self._observe_ttft(record)

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        metrics, class_name, usage = self._metrics, lease.queued.class_name, result.usage
        entry = entry_of(lease.backend)
        series = metrics.of(class_name, entry, lease.deployment.hardware, lease.queued.model)
        series.prompt_tokens.inc(usage.prompt_tokens)
        series.completion_tokens.inc(usage.completion_tokens)
        if usage.cached_tokens > 0:
            series.cached_tokens.inc(usage.cached_tokens)
        if usage.audio_seconds:
            series.transcribed.inc(usage.audio_seconds)
        prefill = lease.prefill or lease  # A decode engine reports what its prefill engine had.
        if usage.prompt_tokens and prefill.new_tokens < prefill.prompt_tokens:
            share = 1 - prefill.new_tokens / prefill.prompt_tokens
            series.expected_cached_tokens.inc(round(share * usage.prompt_tokens))
        if lease.prefill:
            self._count_split(lease, lease.prefill, result)
        if lease.moved:
            metrics.moves.labels(entry).inc()
        if result.dollars:
            series.spend.inc(result.dollars)
            if record.tenant:
                metrics.of_tenant(record.tenant).spend.inc(result.dollars)
        if lease.candidate.spill:
            metrics.spills.labels(class_name, entry).inc()
        if result.outcome is AttemptOutcome.PREEMPTED:
            metrics.preemptions.labels(class_name, entry).inc()
        if lease.queued.hedge:
            metrics.hedges.labels(class_name, "won" if lease is record.lease else "lost").inc()

    def retrying(self, record: RequestRecord, lease: Lease, error: GatewayError) -> None:
        if kind := record.failover_kind(lease, error):
            self._metrics.failovers.labels(entry_of(lease.backend), kind).inc()

    def request_ended(self, record: RequestRecord) -> None:
        metrics, series, queued = self._metrics, self._series(record), record.queued
        series.ended[record.outcome].inc(record.count)
        if queued and not queued.streaming:
            self._observe_ttft(record)
        if record.outcome in ("on_target", "late"):
            arrivals, tokens = record.arrivals, record.reply_tokens
            if tokens > 1 and len(arrivals) > 1 and not (queued and queued.audio):
                series.tpot.observe((arrivals[-1] - arrivals[0]) / (tokens - 1))
        if record.miss:
            misses = metrics.misses.labels(record.route.latency_class, record.model, record.miss)
            misses.inc(record.count)
        if name := record.requested_model:
            metrics.model_requests.labels(name, record.model, record.outcome).inc()
            for model, _ in record.fallbacks:
                metrics.model_fallbacks.labels(name, model).inc()
        if record.route.backend or (queued and not isinstance(record.error, EXCUSED)):
            series.queue_wait.observe(record.queue_s)
        if record.tenant:
            tenant = metrics.of_tenant(record.tenant)
            tenant.ended[record.outcome].inc(record.count)
            tenant.prompt_tokens.inc(record.used.prompt_tokens)
            tenant.completion_tokens.inc(record.used.completion_tokens)

    def _count_split(self, lease: Lease, prefill: Lease, result: AttemptResult) -> None:
        prefiller, decoder = entry_of(prefill.backend), entry_of(lease.backend)
        has_arrived = lease.arrivals or result.outcome is AttemptOutcome.FINISHED
        outcome = "transferred" if has_arrived else "failed" if result.error else "cancelled"
        self._metrics.splits.labels(prefiller, decoder, outcome).inc()
        if times := lease.split_times:
            for (phase, seconds), where in zip(
                times._asdict().items(), (prefiller, decoder, decoder), strict=True
            ):
                self._metrics.split_phase.labels(where, phase).observe(seconds)

    def _series(self, record: RequestRecord) -> RouteSeries:
        route = record.route
        return self._metrics.of(route.latency_class, route.backend, route.hardware, record.model)

    def _observe_ttft(self, record: RequestRecord) -> None:
        if (ttft_s := record.ttft_s) is not None:
            series, is_audio = self._series(record), record.queued and record.queued.audio
            (series.audio_latency if is_audio else series.ttft).observe(ttft_s)
