"""One model on one backend: its price, limits, context, capabilities and learned speed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from laneway.adapter.interface import Capabilities, corrected
from laneway.core.events import Usage
from laneway.core.settings import Limits, model_settings
from laneway.scheduling import tuning
from laneway.scheduling.budget import Amount, Budget, ProviderLimits
from laneway.scheduling.latency import latency_model
from laneway.scheduling.ticket import Ticket
from laneway.scheduling.tokens import ReplyLength, TokenCounts

if TYPE_CHECKING:
    from laneway.scheduling.backend_state import BackendState


class Listing(NamedTuple):
    """What a backend says of a model, before the operator's corrections."""

    context_tokens: int | None = None
    #: It is called only when needed, since an adapter may not have started yet.
    capabilities: Callable[[], Capabilities] = lambda: Capabilities(continues=True)


class Deployment:
    """Its load is its backend's, which the models on one engine share."""

    def __init__(self, backend: BackendState, model: str, reply_length: ReplyLength) -> None:
        self.backend = backend
        self.model = model
        #: The backend's name for the model.
        self.own_name = ""
        self.budget = Budget(Limits())
        self.latency = latency_model(backend.settings)
        self.tokens = TokenCounts()
        self.reply_length = reply_length
        #: Whether it has refused the reasoning effort `none`, and then taken `low`.
        self.always_reasons = False
        self._has_reported_cached = False
        self._open_leases = 0
        self._idle_since = math.inf
        self._reset_after_s = tuning.FIRST_RESET_AFTER_S

    def configure(self, listing: Listing, providers: dict[str, ProviderLimits]) -> None:
        """Takes up its backend's present settings. What was spent is kept, and so is what was
        learned, unless it is now another model or another kind of backend."""
        backend = self.backend
        self._settings = own = model_settings(backend.settings, self.model)
        self.tags, self.hardware = backend.settings.tags, backend.settings.hardware
        self.price = own.price
        self.context_tokens = own.context_tokens or listing.context_tokens
        self.budget.configure(own.limits, backend.budget)
        self.budget.provider = providers.setdefault(own.name, ProviderLimits())
        self._listing = listing
        self._capabilities: Capabilities | None = None
        if own.name != self.own_name or not self.latency.suits(backend.settings):
            self.own_name, self.latency = own.name, latency_model(backend.settings)

    def missing(self, features: frozenset[str]) -> frozenset[str]:
        """Returns those of `features` that it would not honour."""
        if self._capabilities is None:
            self._capabilities = corrected(self._listing.capabilities(), self._settings)
        return self._capabilities.missing(features)

    def estimate(self, ticket: Ticket, prompt: float, cached_tokens: float = 0) -> Amount:
        """Estimates what a ticket of `prompt` tokens would use here.

        Ranking, budgets and `explain` all rest on this one estimate.
        """
        choices = ticket.choice_count
        likely = self.reply_tokens(ticket) * choices
        most = (ticket.max_tokens or tuning.ASSUMED_MAX_TOKENS) * choices
        return Amount(
            requests=1,
            declared_tokens=prompt + (ticket.max_tokens or 0) * choices,
            likely_tokens=prompt + likely,
            most_tokens=prompt + most,
            likely_dollars=self.price.dollars(prompt, likely, cached_tokens),
            most_dollars=self.price.dollars(prompt, most),
        )

    def reply_tokens(self, ticket: Ticket) -> float:
        return min(self.reply_length.tokens, ticket.max_tokens or math.inf)

    def step_s(self, more_sequences: int = 0, more_tokens: float = 0.0) -> float:
        """Predicts a decoding step at its backend's present load, with this much more."""
        backend = self.backend
        sequences = backend.occupancy.sequences + backend.capacity.foreign_running
        context_tokens = backend.occupancy.context_tokens + more_tokens
        return self.latency.step_s(sequences + more_sequences, context_tokens)

    def reports_cached(self, usage: Usage | None = None) -> bool:
        """Whether its usage counts cached tokens, so that a zero there means a miss."""
        self._has_reported_cached |= bool(usage and usage.cached_tokens > 0)
        return self._has_reported_cached or self.price.cached_input_per_mtok is not None

    def lease_opened(self) -> None:
        self._open_leases += 1

    def lease_closed(self, now: float) -> None:
        self._open_leases -= 1
        self._idle_since = now
        if self.latency.is_trained:
            self._reset_after_s = tuning.FIRST_RESET_AFTER_S

    def reset_if_idle_and_slow(self, now: float) -> None:
        """Drops the learned speed of a deployment that is unused and thought slow.

        It would otherwise get no traffic, and so could never show that it has recovered.
        """
        idle_s = 0.0 if self._open_leases else now - self._idle_since
        if idle_s > self._reset_after_s and self.latency.is_slow_for_its_kind():
            self._idle_since = math.inf
            self._reset_after_s = min(2 * self._reset_after_s, tuning.MAX_RESET_AFTER_S)
            self.latency.reset()
