"""Adjusts the optional parts of a request to suit the deployment of each attempt.

An agent asks every model for a `reasoning_effort` and for far more `max_tokens` than it will use,
and shows every model the images that its tools returned. A request with no `max_tokens` may need
one to stay within a cap.
"""

import contextlib
import math
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from laneway.core.errors import ContextTooLong, GatewayError, InvalidRequest, Overloaded
from laneway.core.request import MEDIA_FEATURES, Call, Request
from laneway.core.tool_media import Part, feature_of, with_notes
from laneway.fleet.registry import Fleet
from laneway.policy.classify import Verdict
from laneway.scheduling.state.backend import Deployment
from laneway.scheduling.state.queued import Lease
from laneway.scheduling.tuning import ASSUMED_MAX_TOKENS
from laneway.serving.tenant_budgets import TenantBudgets

# About the longest reply that hosted models write. A cap with more room needs no `max_tokens`.
LONGEST_REPLY_TOKENS = 128_000

_EFFORT = "reasoning_effort"
_READ_CHARS = 2000


@dataclass
class _Refused:
    """The hints of one request that a deployment has refused."""

    effort: bool = False
    #: The deployment refused the effort `none`, with a message which suggests that it takes `low`.
    no_reasoning: bool = False
    limit: bool = False
    #: The `id()` of each refused part that a tool returned.
    media: set[int] = field(default_factory=set)


class Hints:
    """Tracks one request's hints, which are the parts that the gateway may change or leave out.

    They are a reasoning effort that is not among the request's features, a `max_tokens` that was
    not reserved, and media that tools returned.
    """

    def __init__(self) -> None:
        self._refused: dict[Deployment, _Refused] = {}
        # What the latest attempt was sent.
        self._effort: str | None = None
        self._has_limit = False
        self._media: list[Part] = []

    def fit(self, request: Request, lease: Lease, budgets: TenantBudgets) -> Request:
        """Returns the request to send on one attempt."""
        refused = self._refused.setdefault(lease.deployment, _Refused())
        if refused.media:
            request = with_notes(request, lambda part: id(part) in refused.media)
        self._media = [part for _, part in request.tool_media]
        request = self._fit_effort(request, lease.deployment, refused)
        self._has_limit = False
        if (limit := _affordable_limit(request, lease, budgets)) is None:
            return request
        context_left = (lease.deployment.context_tokens or math.inf) - lease.prompt_tokens
        self._has_limit = limit <= context_left and not refused.limit
        # With no limit, the backend knows exactly what is left.
        return replace(request, max_tokens=limit if self._has_limit else None)

    def served(self, lease: Lease) -> None:
        """Remembers that a deployment refused the effort `none` and then accepted `low`."""
        refused = self._refused[lease.deployment]
        if refused.no_reasoning and not refused.effort:
            lease.deployment.always_reasons = True

    def withdraw(self, lease: Lease, error: GatewayError) -> bool:
        """Drops the hints that an error may be about. Returns whether to retry without them."""
        refused = self._refused.setdefault(lease.deployment, _Refused())
        words = f"{error.field} {error.detail[:_READ_CHARS]}".lower()
        is_invalid = isinstance(error, InvalidRequest)
        is_too_large = isinstance(error, ContextTooLong) or (
            isinstance(error, Overloaded) and not error.retry_after_s
        )
        if self._effort and is_invalid and ("reasoning" in words or "effort" in words):
            if self._effort == "none" and re.search(r"\b(none|low)\b", words):
                refused.no_reasoning = True
            else:
                refused.effort = True
        elif self._has_limit and (is_too_large or (is_invalid and _blames_limit(words))):
            refused.limit = True
        elif self._media and not is_too_large and (is_invalid or re.search("image|modal", words)):
            refused.media.update(map(id, self._blamed_media(words)))
        else:
            return False
        return True

    def _fit_effort(self, request: Request, deployment: Deployment, refused: _Refused) -> Request:
        self._effort = None if _EFFORT in request.features else request.parameters.get(_EFFORT)
        others = dict(request.parameters)
        if self._effort and refused.effort:
            self._effort = None
            del others[_EFFORT]
        elif self._effort == "none" and (refused.no_reasoning or _always_reasons(deployment)):
            self._effort = others[_EFFORT] = "low"
        else:
            return request
        return replace(request, parameters=others)

    def _blamed_media(self, words: str) -> list[Part]:
        """Returns the media to drop next. Images go last, since more models can read them."""
        if others := [part for part in self._media if feature_of(part) != "images"]:
            return others
        is_too_many = re.search(r"at most [1-9]|too many", words)
        return (self._media[:-1] if is_too_many else None) or self._media


def fit_tool_media(models: list[tuple[Call, Verdict]], fleet: Fleet) -> list[tuple[Call, Verdict]]:
    """Replaces media from tools with a note, if none of the request's models can read it."""
    request = models[0][0].request
    serving: list[Deployment] = []
    for call, verdict in models:
        with contextlib.suppress(GatewayError):  # It is raised again if that model is tried.
            serving += fleet.eligible(
                Request(model=call.request.model), verdict, call.tuned
            ).deployments
    if not serving:
        return models
    features = request.features - MEDIA_FEATURES
    for feature in ("images", "audio", "video", "files"):
        if any(not each.missing(features | {feature}) for each in serving):
            features |= {feature}
    request = with_notes(request, lambda part: feature_of(part) not in features)
    return [
        (replace(call, request=replace(request, model=call.request.model)), verdict)
        for call, verdict in models
    ]


def _affordable_limit(request: Request, lease: Lease, budgets: TenantBudgets) -> int | None:
    """Returns a `max_tokens` within the budgets, or None if the request needs no other limit.

    A reservation grows only as text arrives, so only the backend can stop hidden reasoning in time.
    """
    if lease.queued.max_tokens or request.audio:
        return None
    if request.max_tokens:
        spare = budgets.spare_tokens(lease, within_rate=True)
        return int(min(request.max_tokens, max(ASSUMED_MAX_TOKENS, spare)))
    if request.max_tokens is None and lease.deployment.price.metered:
        limit = ASSUMED_MAX_TOKENS + max(0.0, budgets.spare_tokens(lease, within_rate=False))
        return int(limit) if limit < LONGEST_REPLY_TOKENS else None
    return None


def _blames_limit(words: str) -> bool:
    """Whether a refusal may say that `max_tokens` is too high, and not too low for the thinking."""
    return (
        bool(re.search(r"max_|max\w* ?(output ?)?tokens", words)) and "budget_tokens" not in words
    )


def _always_reasons(deployment: Deployment) -> bool:
    return deployment.always_reasons or "gpt-oss" in deployment.own_name.lower()
