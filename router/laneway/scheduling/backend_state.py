"""One backend as the scheduler knows it: its deployments, and the load that they share.

It changes when a request is sent, not at the next scrape, so a burst never lands blind.
"""

import bisect
import math

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import GatewayError, Overloaded
from laneway.core.events import Load, Usage
from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.budget import Budget, Reservation
from laneway.scheduling.capacity import Capacity
from laneway.scheduling.deadlines import StreamDeadlines
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.kv_cache import CacheUse, KvCache
from laneway.scheduling.occupancy import Occupancy
from laneway.scheduling.prefills import Plan, Prefill, prefill_queue, work_s
from laneway.scheduling.prefixes import blocks_of
from laneway.scheduling.residents import Residents
from laneway.scheduling.sessions import Session, Turn
from laneway.scheduling.steps import StepSampler
from laneway.scheduling.thermal_throttle import ThermalThrottle
from laneway.scheduling.ticket import Lease, Prompt


class BackendState:
    """It passes each event in a lease's life to the parts that it concerns."""

    def __init__(self, settings: BackendSettings) -> None:
        self.name = settings.name
        self.settings = settings
        #: By the model's public name.
        self.deployments: dict[str, Deployment] = {}
        #: Empty while it is up.
        self.down_reason = "it is starting"
        self.is_paused = False
        #: This replica's, from the oldest, each with what it holds of its deployment's budget.
        self.leases: dict[Lease, Reservation] = {}
        #: The limits on all of its models together.
        self.budget = Budget(settings.limits)
        self.capacity = Capacity()
        self.occupancy = Occupancy()
        self.prefills = prefill_queue(settings)
        self.deadlines = StreamDeadlines()
        self.throttle = ThermalThrottle()
        #: When it last gave this replica a first token.
        self.answered_at = -math.inf
        self.kv = KvCache(self.occupancy)
        self.residents = Residents()
        #: Those of its leases that are turns of a session.
        self.turns: dict[Lease, tuple[Turn, Session]] = {}
        self._cache_uses: dict[Lease, CacheUse] = {}
        self._steps = StepSampler(self.occupancy)
        self._review_at = -math.inf

    def configure(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.budget.configure(settings.limits)
        self.prefills = prefill_queue(settings, self.prefills)

    def set_health(self, down_reason: str) -> None:
        if down_reason and not self.down_reason:
            self.kv.clear()  # It may come back with an empty cache.
        self.down_reason = down_reason

    def set_paused(self, is_paused: bool, now: float) -> None:
        """Notes that its engine stands still, or goes on. The time between teaches nothing."""
        self.is_paused = is_paused
        for lease in self.leases:
            lease.held_back_until = math.inf if is_paused else now
            self.deadlines.remove(lease)
        self.prefills.forget_predictions()

    def displacement(self) -> float:
        """Returns how much one more stream would slow its bulk work: 1 for the first, then less."""
        streams, peers = len(self.deadlines), self.occupancy.peers
        has_bulk = len(self.leases) > streams or peers.bulk
        return 1 / (1 + streams + peers.streams) if has_bulk else 0.0

    def open(self, lease: Lease, prefill: Prefill, plan: Plan, now: float) -> CacheUse:
        deployment, ticket = lease.deployment, lease.ticket
        blocks = blocks_of(ticket.prefixes, ticket.prompt_bytes, lease.prompt_tokens)
        self._cache_uses[lease] = use = self.kv.open(blocks, now)
        self.begin_prefill(lease, prefill, plan)
        self.occupancy.add(lease)
        self.deadlines.add(lease)
        amount = deployment.estimate(lease.ticket, lease.prompt_tokens)
        self.leases[lease] = deployment.budget.reserve(amount, now)
        deployment.lease_opened()
        return use

    def first_token(self, lease: Lease, now: float) -> None:
        self._sample_steps(now)
        self.occupancy.began_decoding(lease)
        self.answered_at = now
        self.capacity.coped(len(self.occupancy.decoding) + self.occupancy.peers.decoding)
        if prefill := self.prefills.pending.get(lease):
            if prefill.features:
                self._learn_from(lease, prefill, now)
            self.end_prefill(lease, now)

    def not_streamed(self, lease: Lease, now: float) -> None:
        """Stops expecting a first token. An engine's prefill is taken to last as predicted."""
        lease.streamed = False
        self.deadlines.remove(lease)
        if prefill := self.prefills.pending.get(lease):
            prefill.features = None
            if not lease.deployment.latency.shares_device:
                self.withdraw_prefill(lease, now)

    def close(
        self,
        lease: Lease,
        outcome: AttemptOutcome,
        now: float,
        usage: Usage | None = None,
        error: GatewayError | None = None,
    ) -> None:
        """Ends a lease, settles its budget, and gives it its result."""
        if lease in self.prefills.pending:
            self.withdraw_prefill(lease, now)
        elif not self.prefills.pending:
            self._sample_steps(now)
        deployment, ticket, deltas = lease.deployment, lease.ticket, len(lease.arrivals)
        use = self._cache_uses.pop(lease)
        if usage:
            if deployment.reports_cached(usage) and use.found_tokens >= tuning.MIN_SESSION_TOKENS:
                self.kv.learn(use, usage.cached_tokens > use.found_tokens * tuning.WARM_SHARE)
            deployment.tokens.learn(ticket.prompt_bytes, deltas, usage)
            deployment.reply_length.learn(
                usage.completion_tokens / ticket.choice_count, ticket.max_tokens
            )
        elif deltas or (lease.sent and outcome is not AttemptOutcome.FAILED):
            # A reply that is not streamed is written to its end, whether or not it is awaited.
            unseen = 0 if lease.streamed else round(deployment.reply_tokens(ticket))
            usage = Usage(lease.prompt_tokens, max(lease.reply_tokens, unseen))
        else:
            usage = Usage(0, 0)
        tokens = usage.prompt_tokens + usage.completion_tokens
        dollars = deployment.price.dollars(
            usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
        )
        lease.result = AttemptResult(outcome, usage, dollars, error)
        self.occupancy.remove(lease, tokens)
        self.deadlines.remove(lease)
        self.kv.close(use, tokens, bool(deltas), now)
        self.leases.pop(lease).settle(tokens, dollars, now)
        if isinstance(error, Overloaded) and error.retry_after_s:
            deployment.budget.provider.pause(now + error.retry_after_s)
        deployment.lease_closed(now)
        self.review(now)

    def begin_prefill(self, prompt: Prompt, prefill: Prefill, plan: Plan) -> None:
        if not self.prefills.pending:
            self._steps.end_spell(prompt.started_at)
        self.prefills.add(prompt, prefill, plan)
        self.throttle.worked(work_s(prompt), prompt.started_at)

    def end_prefill(self, prompt: Prompt, now: float) -> None:
        self._sample_steps(now)
        self.prefills.answered(prompt, now)
        if not self.prefills.pending:
            self._steps.begin_spell(now)

    def withdraw_prefill(self, prompt: Prompt, now: float) -> None:
        self.prefills.withdraw(prompt, now)
        if not self.prefills.pending:  # The engine may go on with it for a step.
            free_at = max(now, self.prefills.plan.ends_at)
            self._steps.begin_spell(free_at + prompt.deployment.step_s())

    def review(self, now: float) -> None:
        """Catches up with the tokens that have come, which the scheduler is not told one by one."""
        if now < self._review_at:
            return
        self._review_at = now + tuning.REVIEW_EVERY_S
        self.occupancy.catch_up()
        while (stuck := self.prefills.stuck(now)) and not getattr(stuck[0], "streamed", True):
            self.prefills.forget_predictions()
            self.end_prefill(stuck[0], now)
        if not self.prefills.pending:
            self._sample_steps(now)
        elif stuck := self.prefills.stuck(now):
            self._check_slots(*stuck, now)

    def scraped(self, load: Load, now: float) -> None:
        self.review(now)
        self.capacity.count_others(load, self.occupancy.take_peak())
        if load.kv_tokens:
            self.capacity.state_cache(load.kv_tokens)
        if load.kv_usage is not None:
            unanswered = sum(prompt.prompt_tokens for prompt in self.prefills.pending)
            self.capacity.size_cache(load.kv_usage, self.kv.running_tokens - unanswered, unanswered)
        if self.capacity.cache_tokens < math.inf:
            self.kv.state_size(self.capacity.cache_tokens / tuning.KV_CEILING)

    def _learn_from(self, lease: Lease, prefill: Prefill, now: float) -> None:
        """Learns from a first token: whether its prefix was cached, and if expected, its time."""
        deployment, use, observed_s = (
            lease.deployment,
            self._cache_uses[lease],
            now - lease.started_at,
        )
        was_hit = deployment.latency.was_cached(lease, use.found_tokens, observed_s)
        if was_hit is not None and not deployment.reports_cached():
            self.kv.learn(use, was_hit)
        if was_hit in (None, lease.new_tokens < lease.prompt_tokens):
            deployment.latency.learn_first_token(prefill, lease.predicted_ttft_s, observed_s)
            if len(self.prefills.pending) == 1:
                self._steps.sample_chunk(lease, now)

    def _sample_steps(self, now: float) -> None:
        self._steps.sample(self.capacity.foreign_running, now)

    def _check_slots(self, prompt: Prompt, prefill: Prefill, now: float) -> None:
        """Takes the engine to be out of slots if streams keep their pace while a prompt waits."""
        stream = self.occupancy.running_since(prefill.starts_at)
        if not (stream and isinstance(prompt, Lease)):
            return
        steps = len(stream.arrivals) - bisect.bisect_left(stream.arrivals, prefill.starts_at)
        if steps <= tuning.SKIPPED_STEPS + prompt.new_tokens / tuning.SMALLEST_CHUNK_TOKENS:
            return
        step_s = (now - prefill.starts_at) / steps / stream.deployment.tokens.per_delta
        if step_s < tuning.USUAL_PACE * stream.deployment.step_s():
            running = sum(each.ticket.choice_count for each in self.occupancy.decoding)
            self.capacity.saturated(running + self.occupancy.peers.decoding, now)
            self.prefills.forget_predictions()
