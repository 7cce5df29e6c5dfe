"""A backend as the scheduler knows it, and each model on it."""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from laneway.adapter.interface import Capabilities, corrected
from laneway.core.audio import AudioSize
from laneway.core.limits import Limits
from laneway.core.settings import (
    BackendSettings,
    TransferProtocol,
    cache_formats_match,
    is_priced,
    model_settings,
)
from laneway.scheduling import tuning
from laneway.scheduling.state.budget import Budget, ProviderLimits
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.speed import Speed
from laneway.scheduling.state.tokens import ReplyLength, TokenCounts


class Listing(NamedTuple):
    """What a backend says of a model, before the operator's corrections."""

    context_tokens: int | None = None
    #: It is called only when needed, since an adapter may not have started yet.
    capabilities: Callable[[], Capabilities] = lambda: Capabilities(continues=True)
    #: Empty if it is not known.
    cache_format: str = ""


class Role(Enum):
    """The part of one request that an endpoint does."""

    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class Leg(NamedTuple):
    deployment: "Deployment"
    endpoint: Endpoint
    role: Role = Role.WHOLE

    def in_role(self, role: Role) -> "Leg":
        return Leg(self.deployment, self.endpoint, role)


class FailedSplits(NamedTuple):
    in_a_row: int
    last_at: float


class BackendState:
    """A backend's health and limits. Its endpoints hold the load."""

    def __init__(self, settings: BackendSettings) -> None:
        self.name, self.settings = settings.name, settings
        #: By the model's public name.
        self.deployments: dict[str, Deployment] = {}
        #: Empty while it is up.
        self.down_reason = "it is starting"
        self.endpoints = [Endpoint(self.name)]
        self.endpoints[0].down_reason = self.down_reason
        self.is_paused = False
        #: The limits on all of its models together.
        self.budget = Budget(settings.limits)
        #: The share of bulk work that the backend sheds while hot, and its sequences while cool.
        self.heat, self.cool_sequences = 0.0, 0

    @property
    def sequences(self) -> int:
        return sum(each.sequences for each in self.endpoints)

    def set_ranks(self, count: int) -> None:
        """Starts afresh with this many endpoints. Each deployment must then be configured again."""
        cold_since = self.endpoints[0].cold_since
        self.endpoints = [Endpoint(self.name, rank if count > 1 else None) for rank in range(count)]
        for rank, endpoint in enumerate(self.endpoints):
            others = self.endpoints[rank + 1 :] + self.endpoints[:rank]
            endpoint.siblings = others[: tuning.SHORTLIST]
            endpoint.down_reason, endpoint.cold_since = self.down_reason, cold_since


class Deployment:
    """One model on one backend: its price, limits, context and capabilities."""

    def __init__(self, backend: BackendState, model: str, reply_length: ReplyLength) -> None:
        self.backend, self.model, self.reply_length = backend, model, reply_length
        #: The backend's name for the model.
        self.own_name = ""
        self.budget = Budget(Limits())
        self.tokens = TokenCounts()
        #: Whether it has refused the reasoning effort `none`, and then taken `low`.
        self.always_reasons = False
        #: Each of its endpoints, in the role `WHOLE`.
        self.legs: list[Leg] = []
        #: The recent consecutive failures of disaggregated requests, by the prefill backend's name.
        self.failed_splits: dict[str, FailedSplits] = {}
        self._kind: object = None

    def configure(self, listing: Listing, providers: dict[str, ProviderLimits]) -> None:
        """Applies the backend's current settings.

        Spending is kept. Learned speeds are kept too, unless the model, the kind of backend or the
        ranks have changed.
        """
        backend, settings = self.backend, self.backend.settings
        self._settings = own = model_settings(settings, self.model)
        self.tags, self.hardware, self.role = settings.tags, settings.hardware, settings.role
        self.own_name, self.price = own.name, own.price
        self._lacks_token_price = "hosted" in self.tags and not is_priced(
            settings, self.model, True
        )
        self.context_tokens = own.context_tokens or listing.context_tokens
        self.budget.configure(own.limits, backend.budget)
        self.budget.provider = providers.setdefault(own.name, ProviderLimits())
        self._listing, self.cache_format = listing, listing.cache_format
        self.pairing, self.serves_whole = settings.pairing(self.model), settings.serves_whole
        self.prefills_for_others = settings.prefills_for_others
        self.takes_transfers = settings.takes_transfers
        #: The features that a request cannot have if this deployment is to do only a part of it.
        self.lacks_if_split = (settings.transfer_protocol or TransferProtocol("")).lacks
        self._capabilities: Capabilities | None = None
        self.legs = [Leg(self, endpoint) for endpoint in backend.endpoints]
        if self._kind != (kind := (own.name, self.hardware, "owned" in self.tags, self.legs)):
            self._kind = kind
            # Ranks are alike, and a chance difference in what each had learned would move sessions.
            speed = Speed(self.hardware, "owned" in self.tags)
            for endpoint in backend.endpoints:
                endpoint.speeds[self.model] = speed

    def missing(self, features: frozenset[str]) -> frozenset[str]:
        """Returns those of `features` that it would not honour."""
        if self._capabilities is None:
            self._capabilities = corrected(self._listing.capabilities(), self._settings)
        missing = self._capabilities.missing(features)
        return missing if self.serves_whole else missing | (features & self.lacks_if_split)

    def lacks_price_for(self, audio: AudioSize | None) -> bool:
        """Whether its provider would bill a request, on audio or not, at no stated price."""
        return self._lacks_token_price and (not audio or self.price.audio_dollars(audio, 0) is None)

    def can_take_from(self, other: "Deployment") -> bool:
        """Whether this deployment could read a KV cache that `other` computed."""
        formats_match = cache_formats_match(self.cache_format, other.cache_format)
        return formats_match and self.pairing == other.pairing

    def note_failed_split(self, prefiller: str, now: float) -> None:
        recent = self.failed_splits.items()
        self.failed_splits = {k: e for k, e in recent if now < e.last_at + tuning.HEADROOM_KEPT_S}
        in_a_row, _ = self.failed_splits.get(prefiller, (0, now))
        self.failed_splits[prefiller] = FailedSplits(in_a_row + 1, now)

    def reply_tokens(self, max_tokens: int | None) -> float:
        return min(self.reply_length.tokens, max_tokens or math.inf)
