"""One backend's account: what it has been sent, what it has answered, and what that teaches.

It changes when a request is dispatched, not at the next scrape, so a burst never lands blind. Its
prefills, sequences and context include those of other replicas, which `peers` enters.
"""

import bisect
import math
from dataclasses import dataclass
from itertools import islice

from laneway.core.events import Load
from laneway.core.settings import BackendSettings
from laneway.scheduling.backlog import CHUNK_TOKENS, Backlog
from laneway.scheduling.budget import Budget, Charge
from laneway.scheduling.capacity import USUAL_CACHE_TOKENS, Capacity
from laneway.scheduling.cooling import Cooling
from laneway.scheduling.deadlines import Promises
from laneway.scheduling.predictor import Predictor
from laneway.scheduling.ticket import Lease, Prompt

REVIEW_EVERY_S = 0.1
DOUBT_AFTER_S = 10.0
MAX_DOUBT_AFTER_S = 40.0


@dataclass(slots=True)
class Prefill:
    """A prompt that has not been answered, and how its prediction was made."""

    #: For `Predictor.first_token`. None once something has happened that would mislead it.
    features: tuple[float, ...] | None
    known_s: float
    #: When the engine should reach it and finish it.
    starts_at: float
    ends_at: float


class Ledger:
    def __init__(self, settings: BackendSettings) -> None:
        self.name = settings.name
        self._hardware = settings.hardware
        #: A provider spreads requests over many devices, so its prefills need not form one line.
        self.hosted = "hosted" in settings.tags
        self.predictor = Predictor(settings.hardware, self.hosted)
        self.budget = Budget(settings.limits, settings.price)
        self.capacity = Capacity()
        self.promises = Promises()
        self.cooling = Cooling()
        self.tokens_done = self.own_tokens_done = 0.0
        #: Why the backend is down. Empty while it is up.
        self.down_reason = "it is starting"
        self.charges: dict[Lease, Charge] = {}
        self.prefills: dict[Prompt, Prefill] = {}
        self.prefill_tokens = 0.0
        self.backlog = Backlog()
        self.sequences = 0
        self.context_tokens = 0.0
        #: Other replicas' sequences that are past their prefill, and their requests of each kind.
        self.peer_decoding = self.peer_streams = self.peer_bulk = 0
        #: When it last gave this replica a first token.
        self.answered_at = -math.inf
        #: All the tokens that have gone through its cache, which dates what is in there.
        self.cache_stamp = 0.0
        #: When it last had no prompt to prefill.
        self.drained_at = -math.inf
        self._own_sequences, self._own_context_tokens = 0, 0.0
        #: The tokens of each running reply that have been counted as context.
        self._decoding: dict[Lease, float] = {}
        #: The latest spell with nothing to prefill, less what has been sampled, and its load.
        self._quiet_since = self._quiet_until = math.inf
        self._quiet_load = (0, 0.0)
        self._reviewed_at = -math.inf
        self._most_sequences = 0
        self._idle_since = math.inf
        self._doubt_after_s = DOUBT_AFTER_S

    def configure(self, settings: BackendSettings) -> None:
        """Its learned speeds are kept, unless it is now another kind of backend."""
        kind = settings.hardware, "hosted" in settings.tags
        if kind != (self._hardware, self.hosted):
            self._hardware, self.hosted = kind
            self.predictor = Predictor(*kind)
        self.budget.configure(settings.limits, settings.price)

    def holds(self, stamp: float) -> bool:
        size = self.capacity.cache_tokens
        return self.cache_stamp - stamp < (size if size < math.inf else USUAL_CACHE_TOKENS)

    def step_s(self, more_sequences: int = 0, more_tokens: float = 0.0) -> float:
        sequences = self.sequences + self.capacity.foreign_running + more_sequences
        return self.predictor.step_s(sequences, self.context_tokens + more_tokens)

    def displacement(self) -> float:
        """How much one more stream would slow its bulk work: 1 as the first, then ever less."""
        streams = len(self.promises)
        has_bulk = len(self.charges) > streams or self.peer_bulk
        return 1 / (1 + streams + self.peer_streams) if has_bulk else 0.0

    def overdue_s(self, now: float) -> float:
        """How long its oldest prompt has gone unanswered beyond the prediction.

        A provider's slowest requests hold up no other, so there the middle one is taken.
        """
        count = len(self.prefills)
        if count < (3 if self.hosted else 1):
            return 0.0
        prefill = next(islice(self.prefills.values(), count // 2 if self.hosted else 0, None))
        latency_s = self.predictor.first_token.weights[0]
        return max(0.0, now - prefill.ends_at - latency_s)

    def open(self, lease: Lease, prefill: Prefill, backlog: Backlog, now: float) -> None:
        ticket = lease.ticket
        self.begin_prefill(lease, prefill, backlog)
        self._count_own(ticket.choice_count, lease.prompt_tokens)
        self.promises.add(lease, self.predictor.step_s(1, lease.prompt_tokens))
        likely = (
            min(self.predictor.reply_tokens, ticket.max_tokens or math.inf) * ticket.choice_count
        )
        self.charges[lease] = self.budget.charge(ticket, lease.prompt_tokens, likely, now)

    def begin_prefill(self, prompt: Prompt, prefill: Prefill, backlog: Backlog) -> None:
        at = prompt.started_at
        if not self.prefills:
            self.drained_at = at
            self._quiet_until, self._quiet_load = at, (self.sequences, self.context_tokens)
        elif not self.hosted and at <= self.backlog.last_step_at:
            next(reversed(self.prefills.values())).features = None  # It will share a step.
        self.prefills[prompt], self.backlog = prefill, backlog
        self.prefill_tokens += prompt.work_tokens
        self.cache_stamp += prompt.work_tokens
        if self.cooling.heat:
            per_token_s = self.predictor.first_token.weights[1]
            self.cooling.worked(prompt.work_tokens * per_token_s, at)

    def count(self, more_sequences: int, more_context_tokens: float) -> None:
        self.sequences += more_sequences
        self._most_sequences = max(self._most_sequences, self.sequences)
        self.context_tokens = self.context_tokens + more_context_tokens if self.sequences else 0.0

    def own_load(self) -> tuple[int, int, float]:
        """This replica's sequences, those of them that are decoding, and their context."""
        return self._own_sequences, len(self._decoding), self._own_context_tokens

    def first_token(self, lease: Lease, now: float) -> None:
        self._sample_steps(now)
        self._decoding[lease], self.answered_at = 0.0, now
        if self.predictor.first_token.samples > 20:
            self._doubt_after_s = DOUBT_AFTER_S
        self.capacity.coped(len(self._decoding) + self.peer_decoding)
        if (prefill := self.prefills.get(lease)) is None:
            return
        if prefill.features:
            observed_s = now - lease.started_at
            self.predictor.learn_first_token(
                prefill.features, prefill.known_s, lease.predicted_ttft_s, observed_s
            )
        self.answered(lease, now)

    def answered(self, prompt: Prompt, now: float) -> None:
        self._sample_steps(now)
        # One that has been overtaken by this long is stuck, and is no longer in anyone's way.
        for earlier in list(self.prefills):
            if earlier is prompt or earlier.started_at > prompt.started_at - 1:
                break
            self._end_prefill(earlier, now)
        self._end_prefill(prompt, now)
        latency_s = self.predictor.first_token.weights[0]
        self.backlog = self._replan(Backlog(now - latency_s), (), keep=True)

    def withdraw(self, prompt: Prompt, now: float) -> None:
        for prefill in self.prefills.values():
            prefill.features = None
        self.backlog = self.without((prompt,), now, keep=True)
        self._end_prefill(prompt, now)
        if not self.prefills:  # The engine may go on with it for a step.
            self._quiet_since = max(now, self.backlog.ends_at) + self.step_s()

    def close(self, lease: Lease, now: float) -> None:
        if lease in self.prefills:
            self.withdraw(lease, now)
        elif not self.prefills:
            self._sample_steps(now)
        ticket, deltas = lease.ticket, len(lease.arrivals)
        self._count_own(-ticket.choice_count, -lease.prompt_tokens - self._decoding.pop(lease, 0.0))
        self.promises.remove(lease)
        if usage := lease.usage:
            self.predictor.learn_usage(ticket.prompt_bytes, deltas, ticket.choice_count, usage)
            used: tuple[float, float] = usage.prompt_tokens, usage.completion_tokens
        else:
            used = lease.prompt_tokens * lease.charged, deltas * self.predictor.tokens_per_delta
        self.cache_stamp += used[1]
        lease.used_tokens = used
        self.tokens_done += sum(used)
        self.own_tokens_done += sum(used)
        self.budget.settle(
            self.charges.pop(lease), sum(used), self.budget.price.dollars(*used), now
        )
        if not self.charges:
            self._own_context_tokens, self._idle_since = 0.0, now
        self.review(now)

    def without(self, prompts: tuple[Prompt, ...], now: float, keep: bool = False) -> Backlog:
        """The backlog if these were stopped now. A step that has begun still runs to its end."""
        first, prefill = next(iter(self.prefills.items()))
        if first not in prompts or prefill.starts_at > now:
            return self._replan(Backlog(prefill.starts_at), prompts, keep)
        per_token_s = self.predictor.first_token.weights[1]
        chunk_s = self.step_s() + CHUNK_TOKENS * per_token_s
        step_ends_at = now + chunk_s - (now - prefill.starts_at) % chunk_s
        return self._replan(Backlog(max(now, min(prefill.ends_at, step_ends_at))), prompts, keep)

    def _replan(self, backlog: Backlog, skip: tuple[Prompt, ...], keep: bool) -> Backlog:
        """Plans the unanswered prompts again after `backlog`; with `keep`, records their times."""
        if self.hosted:
            return backlog
        per_token_s, step_s = self.predictor.first_token.weights[1], self.step_s()
        for prompt, prefill in self.prefills.items():
            if prompt not in skip:
                sent_at, starts_at = prompt.started_at, max(backlog.ends_at, prompt.started_at)
                backlog, _ = backlog.plus(prompt.work_tokens, sent_at, sent_at, per_token_s, step_s)
                if keep:
                    prefill.starts_at, prefill.ends_at = starts_at, backlog.ends_at
        return backlog

    def review(self, now: float) -> None:
        """Catches up with the tokens that have come, which the scheduler is not told one by one."""
        if now - self._reviewed_at < REVIEW_EVERY_S:
            return
        self._reviewed_at = now
        per_delta, grown = self.predictor.tokens_per_delta, 0.0
        for lease, counted in self._decoding.items():
            self._decoding[lease] = tokens = len(lease.arrivals) * per_delta
            grown += tokens - counted
        self._count_own(0, grown)
        if not self.prefills:
            self._sample_steps(now)
        elif not self.hosted:
            self._notice_saturation(now)

    def doubt_if_shunned(self, now: float) -> None:
        """A backend thought too slow gets no traffic, so it could never show that it has recovered.
        So what was learned of it is dropped now and then, less often each time."""
        idle_s = 0.0 if self.charges else now - self._idle_since
        if idle_s > self._doubt_after_s and self.predictor.is_slow_for_its_kind():
            self._idle_since = math.inf
            self._doubt_after_s = min(2 * self._doubt_after_s, MAX_DOUBT_AFTER_S)
            self.predictor.forget()

    def scraped(self, load: Load, now: float) -> None:
        self.review(now)
        self.capacity.count_others(load, self._most_sequences)
        if load.kv_usage is not None:
            unanswered = sum(prompt.prompt_tokens for prompt in self.prefills)
            self.capacity.size_cache(load.kv_usage, self.context_tokens - unanswered, unanswered)
        self._most_sequences = self.sequences

    def _count_own(self, more_sequences: int, more_context_tokens: float) -> None:
        self._own_sequences += more_sequences
        self._own_context_tokens += more_context_tokens
        self.count(more_sequences, more_context_tokens)

    def _end_prefill(self, prompt: Prompt, now: float) -> None:
        del self.prefills[prompt]
        self.prefill_tokens -= prompt.work_tokens
        if not self.prefills:
            self.prefill_tokens = 0.0
            self._quiet_since, self._quiet_until = now, math.inf

    def _witness(self, since: float) -> Lease | None:
        """A stream that has been running since then, whose deltas show the engine's steps.

        The newest is best: a quiet spell begins exactly at its first token.
        """
        for lease in reversed(self._decoding):
            if lease.ticket.choice_count == 1 and lease.arrivals and lease.arrivals[0] <= since:
                return lease
        return None

    def _sample_steps(self, now: float) -> None:
        """Learns from the steps that began while nothing was waiting to be prefilled."""
        since = self._quiet_since
        if since > now or not (witness := self._witness(since)):
            return
        arrivals, over = witness.arrivals, self._quiet_until <= now
        first = bisect.bisect_left(arrivals, since)
        last = min(bisect.bisect_right(arrivals, self._quiet_until), len(arrivals) - 1)
        if last - first >= (1 if over else 4):
            sequences, context = self._quiet_load if over else (self.sequences, self.context_tokens)
            gap_s = (arrivals[last] - arrivals[first]) / (last - first)
            self.predictor.learn_step(
                sequences + self.capacity.foreign_running, context, gap_s, last - first
            )
            self._quiet_since = arrivals[last]
        if over:
            self._quiet_since = math.inf

    def _notice_saturation(self, now: float) -> None:
        """If streams go on at their usual pace while a prompt waits, it has not been let in."""
        lease, prefill = next(iter(self.prefills.items()))
        if lease not in self.charges or not self.overdue_s(now):
            return
        if not (witness := self._witness(prefill.starts_at)):
            return
        steps = len(witness.arrivals) - bisect.bisect_left(witness.arrivals, prefill.starts_at)
        per_step_s = (now - prefill.starts_at) / max(1, steps) / self.predictor.tokens_per_delta
        if steps > 5 + lease.work_tokens / 512 and per_step_s < 1.5 * self.step_s():
            running = sum(each.ticket.choice_count for each in self._decoding)
            self.capacity.saturated(running + self.peer_decoding, now)
            for waiting in self.prefills.values():
                waiting.features = None
