"""An endpoint is one KV cache with one queue: an engine, a data-parallel rank or a provider's API.

Its load is updated when a request is sent, not at the next scrape, so each request of a burst sees
those before it.
"""

import math
from collections import Counter
from operator import add, sub
from typing import NamedTuple

from msgspec import Struct, field

from laneway.core.events import Load, PromptTokens
from laneway.scheduling import tuning
from laneway.scheduling.state.cache import CacheIndex
from laneway.scheduling.state.cache_events import CacheEvents
from laneway.scheduling.state.deadlines import Deadlines
from laneway.scheduling.state.host_size import HostSize
from laneway.scheduling.state.prefill_timer import PrefillTimer
from laneway.scheduling.state.prefills import Prefills
from laneway.scheduling.state.prefixes import Blocks
from laneway.scheduling.state.regression import Rate
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.speed import Speed
from laneway.scheduling.state.transfers import Transfers
from laneway.scheduling.state.working_set import WorkingSet, count

# vLLM's largest default.
UNKNOWN_SLOTS = 1024


class Counts(NamedTuple):
    """What other replicas have on an endpoint."""

    sequences: int = 0
    #: Requests that are past their prefill, that have a target, and that have none.
    decoding: int = 0
    streams: int = 0
    bulk: int = 0
    context_tokens: int = 0


class _Window(Struct):
    """A period over which the engine's speed is measured. One stream's tokens count its steps."""

    stream: Sequence
    began_at: float
    deltas_before: int
    sequences: int
    context_tokens: int
    #: The time that each of its siblings had spent on prefills when it began.
    siblings_s: list[float]
    #: The new tokens that were prefilled in it, their pairs with earlier ones, and the cached.
    prefilled: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])


class Endpoint:
    def __init__(self, backend_name: str, rank: int | None = None) -> None:
        """`rank` is None unless its backend has several."""
        self.backend_name, self.rank = backend_name, rank
        #: Names it to other replicas.
        self.name = f"{backend_name}#{rank}" if rank else backend_name
        #: A sample of the backend's other ranks, which stands for all of them.
        self.siblings: list[Endpoint] = []
        #: Its backend's reason, or its own. Empty while it is up.
        self.down_reason = ""
        #: By the model's public name.
        self.speeds: dict[str, Speed] = {}
        self.memory = CacheIndex()
        self._host_size = HostSize(self.memory)
        #: Set once the engine is known to publish KV events.
        self.events: CacheEvents | None = None
        #: The engine's own counts, as of the last scrape that had them.
        self.prompt_tokens: PromptTokens | None = None
        self.working_set, self.prefills, self.deadlines = WorkingSet(), Prefills(), Deadlines()
        #: The sequences and context tokens from every replica.
        self.sequences = self.context_tokens = 0
        self.peers = Counts()
        #: This replica's requests, and for each that is decoding, the reply tokens counted so far.
        self.requests = 0
        self.decoding: dict[Sequence, int] = {}
        self.transfers = Transfers()
        #: How many of its requests have their tokens sent in groups.
        self.grouped = 0
        #: This replica's requests that may be preempted, from the oldest, with their priorities.
        self.preemptible: dict[Sequence, int] = {}
        #: The sequences that cannot be preempted, and when each tenant last sent one.
        self.by_tenant: Counter[str] = Counter()
        self.tenant_seen_at: dict[str, float] = {}
        #: The shares of its time that have lately gone on prefills, and on reloads from the host.
        self.prefill_share, self.reload_share = Rate(tuning.RECENT_S), Rate(tuning.RECENT_S)
        self.tokens_done = self.own_tokens_done = 0.0
        self.answered_at = self.used_at = self.cold_since = -math.inf
        self.slots, self.slots_are_declared = UNKNOWN_SLOTS, False
        #: Sequences of other clients, as of the last scrape.
        self.foreign_running = self.foreign_waiting = 0
        #: How many replicas are assumed to share the slots: 1, unless some are unreachable.
        self.sharers = 1
        self._peak_sequences = self._stuck_scrapes = self._last_running = 0
        self._full_at = -math.inf
        self._window: _Window | None = None
        self._prefill_timer = PrefillTimer()

    @property
    def used_tokens(self) -> int:
        """The memory that running sequences take. A prefix that they share counts once."""
        return max(0, self.context_tokens - self.memory.running.shared_tokens)

    @property
    def streams(self) -> int:
        return len(self.deadlines) + self.peers.streams

    @property
    def bulk(self) -> int:
        return self.requests - len(self.deadlines) + self.peers.bulk

    def step_s(self, speed: Speed, more_sequences: int = 0, more_tokens: float = 0.0) -> float:
        """Predicts a decoding step at the present load, with this much more."""
        if not speed.shares_device:
            return speed.base_s
        sequences = self.sequences + self.foreign_running + more_sequences
        own_s = speed.step_s(sequences, self.context_tokens + more_tokens)
        return max(own_s, speed.step_s(*self._pace_load(speed))) if speed.in_lockstep else own_s

    def _pace_load(self, speed: Speed) -> tuple[int, int]:
        """Returns the sequences and context that set its pace: in lockstep, the busiest rank's."""
        if not speed.in_lockstep:
            return self.sequences + self.foreign_running, self.context_tokens
        ranks = self, *self.siblings
        loads = [(each.sequences + each.foreign_running, each.context_tokens) for each in ranks]
        return max(loads, key=lambda load: speed.step_s(*load))

    def warm_slots(self, now: float) -> float:
        """Returns how many sequences a cold engine may run. The number doubles each second.

        An engine's first requests compile kernels, and so are slow.
        """
        return 4 * math.pow(2, min(20.0, now - self.cold_since))

    def add(self, sequence: Sequence, preemptible_priority: int | None) -> None:
        """Adds a request of this replica.

        A priority above `preemptible_priority` may preempt it.
        """
        if not sequence.is_transferred:
            self.begin_prefill(sequence)
        self._count(sequence.choice_count, sequence.prompt_tokens)
        self.requests += 1
        self.grouped += sequence.stream_interval > 1
        if preemptible_priority is not None:
            self.preemptible[sequence] = preemptible_priority
        if sequence.tenant:
            count(self.by_tenant, sequence.tenant, sequence.choice_count)
            self.tenant_seen_at.pop(sequence.tenant, None)
            self.tenant_seen_at[sequence.tenant] = sequence.started_at

    def open_blocks(self, blocks: Blocks) -> int:
        """Enters a prompt in the cache index, and returns how many of its blocks were there."""
        if self.events and blocks:
            self.events.expect(blocks, is_alone=len(self.prefills.pending) <= 1)
        return self.memory.open(blocks)

    def begin_decoding(self, sequence: Sequence, now: float, is_seen: bool) -> None:
        """Notes a first token. Once its caller has seen one, a request cannot be preempted."""
        self.decoding[sequence], self.answered_at = 0, now
        if sequence.is_transferred:
            self.transfers.discard(sequence)
        if is_seen:
            self.preemptible.pop(sequence, None)
        if not self.slots_are_declared:
            self.slots = max(self.slots, self._all_decoding)

    def remove(self, sequence: Sequence, tokens_done: int, now: float) -> None:
        if sequence in self.prefills.pending:
            self.end_prefill(sequence, now, was_answered=False)
        elif sequence.is_transferred:
            self.transfers.discard(sequence)
        self.measure(now)
        context_tokens = sequence.prompt_tokens + self.decoding.pop(sequence, 0)
        self._count(-sequence.choice_count, -context_tokens)
        self.requests -= 1
        self.grouped -= sequence.stream_interval > 1
        self.preemptible.pop(sequence, None)
        self.deadlines.remove(sequence, now)
        if sequence.tenant:
            count(self.by_tenant, sequence.tenant, -sequence.choice_count)
        self.tokens_done += tokens_done
        self.own_tokens_done += tokens_done
        self.used_at = now

    def peer_changed(self, old: Counts, new: Counts, tokens_done: float, now: float) -> None:
        """Replaces one other replica's load."""
        change = Counts(*map(sub, new, old))
        self.peers = Counts(*map(add, self.peers, change))
        self._count(change.sequences, change.context_tokens)
        self.tokens_done += tokens_done
        if new.decoding > self.warm_slots(now):
            self.cold_since = -math.inf

    def adopt_slots(self, slots: int) -> None:
        """Takes what another replica has learned, unless this one knows better."""
        if self.slots == UNKNOWN_SLOTS:
            self.slots = slots

    def declare_slots(self, slots: int) -> None:
        self.slots, self.slots_are_declared = slots, True

    @property
    def _all_decoding(self) -> int:
        return len(self.decoding) + self.peers.decoding + self.foreign_running

    def _count(self, sequences: int, context_tokens: int) -> None:
        self.sequences += sequences
        self.context_tokens += context_tokens
        self._peak_sequences = max(self._peak_sequences, self.sequences)

    def begin_prefill(self, sequence: Sequence) -> None:
        speed, new = sequence.speed, sequence.new_tokens
        work_s = speed.prefill_s(new, sequence.cached_tokens)
        self.prefill_share.add(work_s, sequence.started_at)
        if sequence.reloaded_tokens:
            self.reload_share.add(speed.reload_s(sequence.reloaded_tokens), sequence.started_at)
        self.prefills.add(sequence, work_s + new / speed.chunk_tokens * self.step_s(speed))

    def end_prefill(self, sequence: Sequence, now: float, was_answered: bool) -> None:
        if sequence in self.prefills.pending:
            self.prefills.remove(sequence, now, was_answered)
        if was_answered and self.memory.host.size:
            self._host_size.answered(sequence)
        if not was_answered:  # Nobody knows how much of it was done.
            self._window = None
        elif self._window:
            new, cached, done = sequence.new_tokens, sequence.cached_tokens, self._window.prefilled
            done[:] = done[0] + new, done[1] + new * (cached + new / 2), done[2] + cached
        self.measure(now, at_first_token=was_answered)

    def end_prefill_for_another(self, sequence: Sequence, now: float) -> None:
        """Ends the prefill of a request that another engine will decode.

        A prefill engine has no streams to show its steps, so its speed is learned from prefill
        times.
        """
        if sequence in self.prefills.pending and not self._all_decoding:
            self._prefill_timer.answered(sequence, self.prefills, now)
        self.answered_at = now
        self.end_prefill(sequence, now, was_answered=True)

    def measure(self, now: float, at_first_token: bool = False) -> None:
        """Ends a window that is long enough, learns from it, and begins the next.

        A window ends where no prefill is half done. If the engine always has one, a longer window
        ends at a first token.
        """
        window, is_busy = self._window, bool(self.prefills.pending)
        if window and (window.stream not in self.decoding or window.stream.held_back_until > 0):
            window = self._window = None
        least_s = tuning.WINDOW_S * (4 if is_busy else 1)
        if not self.decoding or (window and now < window.began_at + least_s):
            return
        deltas = window.stream.arrivals[window.deltas_before - 1 :] if window else ()
        if (window and len(deltas) <= tuning.OUTLIERS + 1) or (is_busy and not at_first_token):
            return
        for sequence, counted in self.decoding.items():
            self.decoding[sequence] = tokens = round(sequence.steps * sequence.choice_count)
            self.context_tokens += tokens - counted
        siblings_s = [each.prefills.done_s(now) for each in self.siblings] if self.siblings else []
        if window:
            steps = (len(deltas) - 1) * window.stream.tokens_per_delta / window.stream.choice_count
            sequences, context_tokens = self._pace_load(window.stream.speed)
            sums = sequences + window.sequences, context_tokens + window.context_tokens
            work = steps, steps * sums[0] / 2, steps * sums[1] / 2, *window.prefilled
            beside_s = max((0.0, *map(sub, siblings_s, window.siblings_s)))
            window.stream.speed.learn_window((*work, beside_s), now - window.began_at)
            window.stream.speed.learn_chunk(
                max(map(sub, deltas[1:], deltas)), *window.prefilled[:2]
            )
        stream = next((each for each in reversed(self.decoding) if each.shows_steps), None)
        self._window = None
        if stream:
            load = self._pace_load(stream.speed)
            self._window = _Window(stream, now, len(stream.arrivals), *load, siblings_s)

    def scraped(self, load: Load, now: float, takes_transfers: bool = False) -> None:
        """Takes the engine's own counts: of other clients' work, its slots, and its memory."""
        self.measure(now)
        foreign = max(0, load.running + load.waiting - self._peak_sequences)
        self._peak_sequences = self.sequences
        self.foreign_waiting = min(foreign, load.waiting)
        self.foreign_running = foreign - self.foreign_waiting
        if not self.slots_are_declared:
            self._learn_slots(load, now, takes_transfers)
        if load.kv_tokens:
            self.memory.size = load.kv_tokens
        elif load.kv_usage and load.kv_usage > 0.2 and self.used_tokens and not foreign:
            self.memory.size = self.used_tokens / load.kv_usage
        self._host_size.scraped(load, self.used_tokens, now)
        self.prompt_tokens = load.prompt_tokens or self.prompt_tokens

    def _learn_slots(self, load: Load, now: float, takes_transfers: bool) -> None:
        """Infers the engine's limit on sequences from the count at which requests keep waiting.

        The limit is doubled after a while, in case it was too low.
        """
        # An engine counts a request as waiting while its KV cache is on the way.
        of_peers = (self.peers.sequences - self.peers.decoding) * takes_transfers
        has_queue = load.waiting > self.transfers.on_time(now) + of_peers
        is_stuck = has_queue and load.running == self._last_running
        self._stuck_scrapes = self._stuck_scrapes + 1 if is_stuck else int(has_queue)
        self._last_running = load.running
        # If one of those that run is being prefilled, the others may only be waiting for that.
        if self._stuck_scrapes >= tuning.OUTLIERS and 0 < load.running <= self._all_decoding:
            self.slots, self._full_at = load.running, now
        elif self.slots < UNKNOWN_SLOTS and now > self._full_at + tuning.RECENT_S:
            self.slots, self._full_at = min(UNKNOWN_SLOTS, 2 * self.slots), now
