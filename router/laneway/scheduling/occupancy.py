"""Counts the sequences and context on one backend: this replica's, and those of its peers.

Every count is a whole number that is only added to and taken from, so a leak shows.
"""

from typing import NamedTuple

from laneway.scheduling.tenant_load import TenantLoad
from laneway.scheduling.ticket import Lease


class Counts(NamedTuple):
    sequences: int = 0
    #: Its requests that are past their prefill, that have a target, and that have none.
    decoding: int = 0
    streams: int = 0
    bulk: int = 0
    context_tokens: int = 0


class Occupancy:
    def __init__(self) -> None:
        self.sequences = self.context_tokens = 0
        self.peers = Counts()
        #: This replica's leases that are past their prefill, each with its tokens counted so far.
        self.decoding: dict[Lease, int] = {}
        #: How many of this replica's leases are of a class that can be preempted.
        self.preemptible = 0
        self.tokens_done = self.own_tokens_done = 0.0
        self.tenants = TenantLoad()
        self._peak_sequences = 0

    def add(self, lease: Lease) -> None:
        self.tenants.add(lease)
        self.preemptible += lease.ticket.latency_class.preemptible
        self._count(lease.ticket.choice_count, lease.prompt_tokens)

    def began_decoding(self, lease: Lease) -> None:
        self.decoding[lease] = 0

    def catch_up(self) -> None:
        """Counts the tokens that have come as context."""
        for lease, counted in self.decoding.items():
            tokens = round(len(lease.arrivals) * lease.deployment.tokens.per_delta)
            self.decoding[lease] = tokens
            self.context_tokens += tokens - counted

    def remove(self, lease: Lease, tokens_done: int) -> None:
        self.tenants.remove(lease)
        self.preemptible -= lease.ticket.latency_class.preemptible
        self._count(-lease.ticket.choice_count, -lease.prompt_tokens - self.decoding.pop(lease, 0))
        self.tokens_done += tokens_done
        self.own_tokens_done += tokens_done

    def change_peer(self, old: Counts, new: Counts, tokens_done: float) -> None:
        self.peers = Counts(*(n + b - a for n, a, b in zip(self.peers, old, new, strict=True)))
        self._count(new.sequences - old.sequences, new.context_tokens - old.context_tokens)
        self.tokens_done += tokens_done

    def take_peak(self) -> int:
        """Returns the most sequences that it has had since the last call."""
        peak, self._peak_sequences = self._peak_sequences, self.sequences
        return peak

    def running_since(self, moment: float) -> Lease | None:
        """Returns a stream that has been running since then, whose deltas show the engine's steps.

        The newest is best: a spell with no prefill begins exactly at its first token.
        """
        for lease in reversed(self.decoding):
            shows_steps = lease.ticket.choice_count == 1 and lease.streamed
            if shows_steps and lease.arrivals[0] <= moment and lease.held_back_until < 0:
                return lease
        return None

    def _count(self, sequences: int, context_tokens: int) -> None:
        self.sequences += sequences
        self.context_tokens += context_tokens
        self._peak_sequences = max(self._peak_sequences, self.sequences)
