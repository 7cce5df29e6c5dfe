"""Holds all the backends, and finds which deployments a request may use."""

import asyncio
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic

from laneway.adapter import Adapter, Status
from laneway.config.schema import Config
from laneway.core.errors import (
    Forbidden,
    InvalidRequest,
    Unavailable,
    UnknownModel,
    Unsupported,
    quote,
)
from laneway.core.events import CacheEvent, Load
from laneway.core.parameters import OPERATION_FEATURES
from laneway.core.request import Request
from laneway.core.tuned import PUBLIC_PREFIX, TunedModel
from laneway.fleet.backend import PAUSED, STARTING, Backend
from laneway.fleet.breaker import Breaker
from laneway.policy.classify import Verdict
from laneway.policy.tiers import find_tiers
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Deployment, Listing
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.telemetry.observers import observe

MAX_CACHED = 1000
AVOID_S = 10.0
# Each index goes over every backend and waiting request, so a large fleet's changes are gathered.
INDEX_AT_ONCE_UP_TO, INDEX_DELAY_S = 32, 0.5

# The part of a request to blame, for each feature that is not itself one.
_FIELDS = dict.fromkeys(("images", "audio", "video", "files", "continue"), "messages") | {
    "embeddings": "input",
    **dict.fromkeys(OPERATION_FEATURES, "model"),
    "json_schema": "response_format",
    "more_than_4_stops": "stop",
    "prompt_list": "prompt",
    "token_inputs": "input",
}


class Fleet:
    """The set of backends. It keeps the scheduler informed of their models, health and load."""

    def __init__(self, scheduler: Scheduler, on_new_version: Callable[[], None]) -> None:
        self.scheduler = scheduler
        #: One that has been removed stays here, since requests may still be on it.
        self.backends: dict[str, Backend] = {}
        #: It rises whenever the deployments that are eligible for a request may have changed.
        self.version = 0
        #: Called in order with a backend, after each probe that passes, and when it goes down.
        self.listeners: list[Callable[[Backend], None]] = []
        #: By tenant and public name.
        self.tuned: dict[tuple[str, str], TunedModel] = {}
        #: The backends whose models are not in the index yet, though they may have stated them.
        self.unlisted: list[Backend] = []
        self._knows_tuned = False
        self._on_new_version = on_new_version
        self._configured: list[Backend] = []
        # For each backend: all that its deployments were made from, and those.
        self._deployed: dict[Backend, tuple[object, dict[str, Deployment]]] = {}
        #: By backend, the last status whose load the scheduler was given.
        self._scraped: dict[str, Status | None] = {}
        self._by_model: dict[str, list[Deployment]] = {}
        self._eligible: dict[tuple[object, ...], Eligible] = {}
        #: By tenant and backend, until when.
        self._avoided: dict[str, dict[str, float]] = {}
        self._drained: Mapping[str, float] = {}
        self._indexing: asyncio.TimerHandle | None = None

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._configured)

    def configure(self, config: Config, adapters: Mapping[str, Adapter]) -> None:
        """Takes up a configuration. `adapters` has a new one for each backend that needs it."""
        was_enabled = {backend: backend.settings.enabled for backend in self}
        self._configured = []
        for settings in config.backends:
            self.scheduler.configure(settings)
            if settings.name not in self.backends:
                self.backends[settings.name] = Backend(
                    settings, adapters[settings.name], self._changed
                )
            self._configured.append(backend := self.backends[settings.name])
            backend.configure(settings, adapters.get(settings.name), len(config.backends))
        for backend in was_enabled.keys() - self._configured:
            backend.remove()
        self._index()
        self.set_drained(self._drained)
        for backend, enabled in was_enabled.items():
            if backend.settings.enabled != enabled:
                backend.note_change()

    def set_drained(self, since: Mapping[str, float]) -> None:
        """Drains these backends and pools, by their lower-case names, and no others."""
        self._drained = since
        for backend in self:
            backend.drain(
                since.get(backend.name.lower()) or since.get(backend.settings.entry.lower())
            )

    def forget(self, name: str) -> None:
        """Drops all trace of a backend that was removed and has drained."""
        del self.backends[name]
        self._scraped.pop(name, None)
        self.scheduler.forget(name)

    def set_tuned(self, models: Iterable[TunedModel]) -> None:
        self.tuned, self._knows_tuned = {(each.tenant, each.name): each for each in models}, True

    def find_tuned(self, tenant: str, model: str) -> TunedModel | None:
        if not model.startswith(PUBLIC_PREFIX) or model in self._by_model:
            return None
        if not self._knows_tuned:
            raise Unavailable("the fine-tuned models have not been read yet", retry_after_s=1)
        return self.tuned.get((tenant, model))

    def deployments(self, model: str) -> list[Deployment]:
        return self._by_model.get(model, [])

    def serving(self, model: str) -> list[Backend]:
        return list(map(self._backend, self.deployments(model)))

    def able_to_serve(self, model: TunedModel) -> list[Backend]:
        return [backend for backend in self.serving(model.base) if backend.adapter.serves_loras]

    def models(self, allowed: Container[str] | None) -> dict[str, int | None]:
        """Returns each public model name, with the longest context that is known for it."""
        return {
            model: max(each.context_tokens or 0 for each in deployments) or None
            for model, deployments in sorted(self._by_model.items())
            if allowed is None or model in allowed
        }

    def only_hosted_so_far(self, models: Iterable[str]) -> bool:
        """Whether no owned backend serves any of these, while an engine has yet to list its own."""
        serving = (each for model in models for each in self.deployments(model))
        return bool(self.unlisted) and not any("owned" in each.tags for each in serving)

    def only_model(self, allowed: frozenset[str] | None) -> str:
        """Returns the model for a request that names none.

        While an engine is unlisted, a provider's model may only seem to be the only one.
        """
        names = frozenset(self.models(allowed))
        if len(names) <= 1 and names != allowed and self.only_hosted_so_far(names):
            raise Unavailable(down_reasons(self.unlisted), retry_after_s=2)
        if len(names) != 1:
            raise InvalidRequest("model is required, unless there is only one", field="model")
        return min(names)

    def check_model(
        self,
        model: str,
        allowed: Container[str] | None,
        suggest: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """Raises for a model that is unknown. To a tenant, so is one that it may not use."""
        may_use = allowed is None or model in allowed
        if may_use and model in self._by_model:
            return
        known = f"the models are {', '.join(names)}" if (names := suggest()) else ""
        if may_use and self.unlisted:
            detail = "; ".join(filter(None, (f"the model {quote(model)} is not known yet", known)))
            raise Unavailable(down_reasons(self.unlisted), detail=detail, retry_after_s=2)
        cause = f"unknown model {quote(model)}; {known or 'no backend lists it'}"
        raise UnknownModel(cause, field="model")

    def eligible(
        self, request: Request, verdict: Verdict, tuned: TunedModel | None = None
    ) -> Eligible:
        """Returns the deployments that policy allows and that support the request's features."""
        eligible = (
            self._with_tuned_model(tuned, verdict)
            if tuned
            else self._allowed_by_policy(request.model, verdict)
        )
        if not request.features:
            return eligible
        if not (supporting := self._eligible.get(key := (eligible, request.features))):
            if len(self._eligible) >= MAX_CACHED:  # Callers choose the names of parameters.
                self._eligible.clear()
            supporting = self._eligible[key] = eligible.supporting(request.features)
        if supporting:
            return supporting
        lacking = (sorted(each.missing(request.features)) for each in eligible.deployments)
        missing = min(filter(None, lacking), key=len)
        raise Unsupported(
            f"no backend that class {verdict.latency_class} may use supports "
            f"{' with '.join(map(quote, missing))} for the model {request.model}",
            field=_FIELDS.get(missing[0], missing[0].removeprefix("parameter ")),
        )

    def breaker_of(self, lease: Lease) -> Breaker:
        return self.backends[lease.backend].breakers[lease.endpoint.rank or 0]

    def report_failure(self, lease: Lease, counts: bool) -> None:
        """Tells a breaker of an attempt that failed by its backend's fault."""
        if self.breaker_of(lease).failed(tenant := lease.queued.tenant, counts):
            self._avoided.setdefault(tenant, {})[lease.backend] = monotonic() + AVOID_S

    def cache_changed(
        self, backend: Backend, adapter: Adapter, rank: int, events: Sequence[CacheEvent]
    ) -> None:
        """Passes on an engine's events, unless their adapter is only draining."""
        if backend.adapter is adapter and not backend.removed:
            self.scheduler.cache_changed(backend.name, rank, events, monotonic())

    def steer_from_failures(self, queued: QueuedRequest) -> None:
        """Keeps a request off the backends that keep failing its tenant, if it has others."""
        if not (avoided := self._avoided.get(queued.tenant)):
            return
        now = monotonic()
        avoided = self._avoided[queued.tenant] = {k: at for k, at in avoided.items() if at > now}
        others = queued.eligible.only(lambda each: each.backend.name not in avoided)
        if others != queued.eligible and others.any_up():
            queued.eligible, queued.fallback = others, queued.eligible

    def why_closed(
        self,
        deployment: Deployment,
        features: frozenset[str],
        verdict: Verdict,
        tuned: TunedModel | None = None,
    ) -> str:
        """Returns why `eligible` leaves out a deployment of the request's model, if it does."""
        if tuned and not self._backend(deployment).lists(tuned.engine_name):
            return "does not have the fine-tuned model"
        if unmet := verdict.require - deployment.tags:
            return f"does not match {' or '.join(sorted(unmet))}, which policy requires"
        if (
            deployment
            not in self._allowed_by_policy(deployment.model, verdict, bool(tuned)).deployments
        ):
            return f"matches neither `prefer` nor `spill` of the class {verdict.latency_class}"
        if missing := deployment.missing(features):
            return f"does not support {', '.join(map(quote, sorted(missing)))}"
        return ""

    def _backend(self, deployment: Deployment) -> Backend:
        return self.backends[deployment.backend.name]

    def _with_tuned_model(self, tuned: TunedModel, verdict: Verdict) -> Eligible:
        """Returns the deployments that have loaded a fine-tuned model.

        Tiers are chosen among all backends that could load it, so that traffic does not change tier
        while it loads.
        """
        if self.able_to_serve(tuned):
            eligible = self._allowed_by_policy(tuned.base, verdict, needs_loras=True)
            if loaded := eligible.only(lambda each: self._backend(each).lists(tuned.engine_name)):
                return loaded
        cause = f"no backend has loaded {tuned.name}; the job {tuned.job_id} says why"
        raise Unavailable(cause, retry_after_s=2)

    def _allowed_by_policy(
        self, model: str, verdict: Verdict, needs_loras: bool = False
    ) -> Eligible:
        target = verdict.target  # Not its name: a request may outlive its class's definition.
        key = (model, target.prefer, target.spill, not target.ttft_s, verdict.require, needs_loras)
        if eligible := self._eligible.get(key):
            return eligible
        if not (serving := self.deployments(model)):
            raise Unavailable(f"no backend serves {model} any more", retry_after_s=2)
        if needs_loras:
            serving = [each for each in serving if self._backend(each).adapter.serves_loras]
        unlisted = self.unlisted
        tiers = find_tiers(target, verdict.require, serving, [each.settings for each in unlisted])
        if eligible := Eligible(*tiers):
            self._eligible[key] = eligible
            return eligible
        if awaited := [each for each in unlisted if each.settings.tags >= verdict.require]:
            raise Unavailable(down_reasons(awaited), retry_after_s=2)
        if unpaired := ", ".join(each.backend.name for each in tiers.all):
            cause = f"no prefill engine and decode engine among {unpaired} are compatible"
            raise Unavailable(f"{cause}; `laneway check --probe` says why", retry_after_s=2)
        required = " and ".join(sorted(verdict.require))
        raise Forbidden(f"policy requires a backend that is {required}, and none serves {model}")

    def _changed(self, backend: Backend) -> None:
        if backend in self._deployed and _source(backend) != self._deployed[backend][0]:
            if len(self._configured) <= INDEX_AT_ONCE_UP_TO:
                self._index()
            elif not self._indexing:
                self._indexing = asyncio.get_running_loop().call_later(INDEX_DELAY_S, self._index)
        scheduler, name, status = self.scheduler, backend.name, backend.status
        if backend.up and scheduler.backends[name].down_reason not in ("", PAUSED):
            scheduler.slow_start(name, monotonic())
        scheduler.set_paused(name, backend.down_reason == PAUSED, monotonic())
        slots = status.slots if status else None
        scheduler.set_health(name, backend.down_reason, slots, backend.rank_faults)
        if backend.up and status is not self._scraped.get(name):
            self._scraped[name] = status
            # With no load, the last count of other clients' work must not stand.
            load = (status and status.load) or Load(0, 0)
            for rank, each in enumerate((status and status.ranks) or [load] * backend.ranks):
                scheduler.scraped(name, each, monotonic(), rank)
        for listener in self.listeners:
            observe(listener, backend)

    def _index(self) -> None:
        if self._indexing:
            self._indexing.cancel()
            self._indexing = None
        self._deployed = {backend: self._deploy(backend) for backend in self}
        self._by_model, self._eligible = {}, {}
        self.unlisted = [backend for backend in self if not backend.models and not backend.status]
        for _, deployments in self._deployed.values():
            for model, deployment in deployments.items():
                self._by_model.setdefault(model, []).append(deployment)
        self.version += 1
        self._on_new_version()

    def _deploy(self, backend: Backend) -> tuple[object, dict[str, Deployment]]:
        source, old = _source(backend), self._deployed.get(backend)
        if old and old[0] == source:
            return old
        status, capabilities = backend.status or Status(models={}), backend.adapter.capabilities
        listings = {
            model: Listing(
                status.models.get(name), partial(capabilities, name), status.cache_format
            )
            for model, name in backend.models.items()
        }
        deployments = self.scheduler.deploy(backend.name, listings, backend.ranks)
        # If the ranks have changed, their endpoints are new and know nothing of their breakers.
        down_reason = self.scheduler.backends[backend.name].down_reason
        self.scheduler.set_health(backend.name, down_reason, status.slots, backend.rank_faults)
        return source, deployments


def down_reasons(backends: Iterable[Backend]) -> str:
    return "; ".join(
        f"backend {each.name} is down ({each.down_reason or STARTING})" for each in backends
    )


def _source(backend: Backend) -> object:
    stated = backend.status and (backend.status.models, backend.status.cache_format)
    return backend.settings, backend.adapter, stated, backend.ranks
