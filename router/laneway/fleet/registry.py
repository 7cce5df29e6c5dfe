"""All the backends, and which of them a given request may use. It does not choose among them."""

import asyncio
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from laneway.adapter import Adapter
from laneway.config.schema import Config
from laneway.core.errors import Forbidden, Unavailable, UnknownModel, Unsupported, quote
from laneway.core.lane import Lane
from laneway.core.request import Request
from laneway.core.tuned import PUBLIC_PREFIX, TunedModel
from laneway.fleet.backend import Backend
from laneway.policy.classify import Verdict
from laneway.policy.lanes import find_lane

MAX_REMEMBERED = 1000
# Each index goes over every backend and waiting request, so a large fleet's changes are gathered.
INDEX_AT_ONCE_UP_TO, INDEX_DELAY_S = 32, 0.5

# The part of a request to blame, for each feature that is not itself one.
_FIELDS = dict.fromkeys(("images", "audio", "video", "files"), "messages") | {
    "embeddings": "input",
    "json_schema": "response_format",
    "more_than_4_stops": "stop",
    "prompt_list": "prompt",
    "token_inputs": "input",
}


class Fleet:
    def __init__(self) -> None:
        #: One that has been removed stays here, since requests may still be on it.
        self.backends: dict[str, Backend] = {}
        #: It rises whenever a lane that was found earlier may no longer hold.
        self.version = 0
        self.on_new_version: Callable[[], None] = lambda: None
        #: Called in order with a backend, after each probe that passes, and when it goes down.
        self.listeners: list[Callable[[Backend], None]] = []
        #: By tenant and public name.
        self.tuned: dict[tuple[str, str], TunedModel] = {}
        self.knows_tuned = False
        self._listings: dict[str, Mapping[str, int | None] | None] = {}
        self._serving: dict[str, list[Backend]] = {}
        self._smallest_context: dict[str, float] = {}
        self._lanes: dict[tuple[object, ...], Lane] = {}
        self._able: dict[tuple[Lane, str, frozenset[str]], Lane] = {}
        self._configured: list[Backend] = []
        self._indexing: asyncio.TimerHandle | None = None

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._configured)

    def configure(self, config: Config, adapters: Mapping[str, Adapter]) -> None:
        """`adapters` has a new one for each backend that needs it."""
        was_enabled = {backend: backend.settings.enabled for backend in self}
        self._configured = []
        for settings in config.backends:
            if backend := self.backends.get(settings.name):
                backend.configure(settings, adapters.get(settings.name))
            else:
                backend = Backend(settings, adapters[settings.name], self._changed)
            backend.fleet_size = len(config.backends)
            self._configured.append(self.backends.setdefault(settings.name, backend))
        for backend in was_enabled.keys() - self._configured:
            backend.remove()
        self._index()
        for backend, enabled in was_enabled.items():
            if backend.settings.enabled != enabled:
                backend.note_change()

    def set_tuned(self, models: Iterable[TunedModel]) -> None:
        self.tuned, self.knows_tuned = {(each.tenant, each.name): each for each in models}, True

    def find_tuned(self, tenant: str, model: str) -> TunedModel | None:
        if not model.startswith(PUBLIC_PREFIX) or model in self._serving:
            return None
        if not self.knows_tuned:
            raise Unavailable("the fine-tuned models have not been read yet", retry_after_s=1)
        return self.tuned.get((tenant, model))

    def able_to_serve(self, model: TunedModel) -> list[Backend]:
        return [backend for backend in self.serving(model.base) if backend.adapter.serves_loras]

    def models(self, allowed: Container[str] | None) -> dict[str, int | None]:
        """Each public model name, with the longest context that a backend reports for it."""
        return {
            model: max(backend.context_tokens(model) or 0 for backend in backends) or None
            for model, backends in sorted(self._serving.items())
            if allowed is None or model in allowed
        }

    def check_model(self, model: str, allowed: Container[str] | None) -> None:
        """To a tenant, a model that it may not use is one that does not exist."""
        may_use = allowed is None or model in allowed
        if may_use and model in self._serving:
            return
        known = f"the models are {', '.join(names)}" if (names := self.models(allowed)) else ""
        if may_use and (silent := [b.name for b in self if not b.models and not b.status]):
            cause = f"{self.down_reasons(silent)}, so the model {quote(model)} is not known yet"
            raise Unavailable(f"{cause}; {known}" if known else cause, retry_after_s=2)
        cause = f"unknown model {quote(model)}; {known or 'no backend lists any'}"
        raise UnknownModel(cause, field="model")

    def lane(self, request: Request, verdict: Verdict, tuned: TunedModel | None = None) -> Lane:
        """The backends that policy opens to the request and that honour all that it asks for."""
        lane = (
            self._tuned_lane(tuned, verdict) if tuned else self._policy_lane(request.model, verdict)
        )
        if not request.features:
            return lane
        able = self.able(lane, request)
        if not able.backends:
            lacking = (sorted(self._missing(name, request)) for name in lane.backends)
            missing = min(lacking, key=len)
            raise Unsupported(
                f"no backend open to class {verdict.latency_class} supports "
                f"{' with '.join(map(quote, missing))} for the model {request.model}",
                field=_FIELDS.get(missing[0], missing[0]),
            )
        return able

    def able(self, lane: Lane, request: Request) -> Lane:
        """The part of a lane that honours all that the request asks for."""
        key = lane, request.model, request.features
        if key not in self._able:
            if len(self._able) >= MAX_REMEMBERED:  # Callers choose the names of parameters.
                self._able.clear()
            self._able[key] = lane.only(lambda name: not self._missing(name, request))
        return self._able[key]

    def roomy(self, lane: Lane, model: str, tokens: float) -> Lane:
        """Those whose context holds about `tokens`. If none does, the largest will say so best."""
        if tokens <= self._smallest_context[model]:
            return lane
        sizes = {n: self.backends[n].context_tokens(model) or math.inf for n in lane.backends}
        needed = min(tokens, max(sizes.values()))
        return lane.only(lambda name: sizes[name] >= needed)

    def _missing(self, name: str, request: Request) -> frozenset[str]:
        return self.backends[name].capabilities(request.model).missing(request.features)

    def serving(self, model: str) -> list[Backend]:
        return self._serving.get(model, [])

    def why_closed(
        self, backend: Backend, request: Request, verdict: Verdict, tuned: TunedModel | None
    ) -> str:
        """For a backend of the request's model that is not in its lane."""
        if tuned and not backend.lists(tuned.engine_name):
            return "does not have the fine-tuned model"
        if unmet := verdict.require - backend.settings.tags:
            return f"is not {' or '.join(sorted(unmet))}, which policy requires"
        if backend.name not in self._policy_lane(request.model, verdict).backends:
            return f"is in neither prefer nor spill of class {verdict.latency_class}"
        if missing := self._missing(backend.name, request):
            return f"does not support {', '.join(map(quote, sorted(missing)))}"
        return "has too small a context"

    def down_reasons(self, names: Iterable[str]) -> str:
        return "; ".join(f"backend {n} is down ({self.backends[n].down_reason})" for n in names)

    def _tuned_lane(self, tuned: TunedModel, verdict: Verdict) -> Lane:
        """One that has yet to load it still counts as configured for it, so nothing drifts."""
        lane = Lane(())
        if self.able_to_serve(tuned):
            lane = self._policy_lane(tuned.base, verdict, needs_loras=True)
            lane = lane.only(lambda name: self.backends[name].lists(tuned.engine_name))
        if not lane.backends:
            cause = f"no backend has loaded {tuned.name}; the job {tuned.job_id} says why"
            raise Unavailable(cause, retry_after_s=2)
        return lane

    def _policy_lane(self, model: str, verdict: Verdict, needs_loras: bool = False) -> Lane:
        target = verdict.target  # Not its name: a request may outlive its class's definition.
        key = (model, target.prefer, target.spill, not target.ttft_s, verdict.require, needs_loras)
        if lane := self._lanes.get(key):
            return lane
        if model not in self._serving:
            raise Unavailable(f"no backend serves {model} any more", retry_after_s=2)
        serving = [
            b.settings for b in self._serving[model] if b.adapter.serves_loras or not needs_loras
        ]
        unlisted = [b.settings for b in self if not b.models and not b.status]
        lane = find_lane(target, verdict.require, serving, unlisted)
        if lane.backends:
            self._lanes[key] = lane
            return lane
        if awaited := [b.name for b in unlisted if b.tags >= verdict.require]:
            raise Unavailable(self.down_reasons(awaited), retry_after_s=2)
        required = " and ".join(sorted(verdict.require))
        raise Forbidden(f"policy requires a backend that is {required}, and none serves {model}")

    def _changed(self, backend: Backend) -> None:
        if not backend.removed and _listing(backend) != self._listings[backend.name]:
            if len(self._configured) <= INDEX_AT_ONCE_UP_TO:
                self._index()
            elif not self._indexing:
                self._indexing = asyncio.get_running_loop().call_later(INDEX_DELAY_S, self._index)
        for listener in self.listeners:
            listener(backend)

    def _index(self) -> None:
        if self._indexing:
            self._indexing.cancel()
            self._indexing = None
        self._listings = {backend.name: _listing(backend) for backend in self}
        self._serving, self._lanes, self._able = {}, {}, {}
        for backend in self:
            for model in backend.models:
                self._serving.setdefault(model, []).append(backend)
        self._smallest_context = {
            model: min(backend.context_tokens(model) or math.inf for backend in backends)
            for model, backends in self._serving.items()
        }
        self.version += 1
        self.on_new_version()


def _listing(backend: Backend) -> Mapping[str, int | None] | None:
    return backend.status.models if backend.status else None
