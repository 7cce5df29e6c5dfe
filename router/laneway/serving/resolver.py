"""Applies the operator's policy to find a request's class, models and eligible deployments."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from laneway.config.schema import Config
from laneway.config.tenants import Tenant
from laneway.config.virtual_models import Path
from laneway.core.errors import ContextTooLong, Forbidden, Unavailable
from laneway.core.objectives import OBJECTIVE_HEADERS, objective_in
from laneway.core.request import (
    BYTES_A_TOKEN,
    MEDIA_FEATURES,
    ONLY_MODEL,
    Call,
    Operation,
    Request,
    carries_token_ids,
    message_text,
    read_prompt,
)
from laneway.core.tuned import PUBLIC_PREFIX
from laneway.fleet.registry import Fleet, down_reasons
from laneway.policy.classify import Classifier, Verdict
from laneway.policy.tiers import Tagged, may_fall_back
from laneway.policy.virtual_models import VirtualModels
from laneway.scheduling.state.eligible import Eligible, fewest_tokens
from laneway.scheduling.state.prefixes import hash_name, hash_prefixes
from laneway.scheduling.state.queued import QueuedRequest
from laneway.scheduling.tuning import ASSUMED_MAX_TOKENS, MIN_SESSION_TOKENS
from laneway.serving.caller import Caller
from laneway.serving.hints import fit_tool_media
from laneway.serving.media import check_media_urls
from laneway.serving.permits import Permits
from laneway.telemetry.record import RequestRecord

# What a usual vector takes as it is read, decoded and written.
VECTOR_BYTES = 32 << 10
# A request of this size is validated on a thread, so that the event loop can keep running.
THREAD_BYTES = 32 << 20
MAX_USER_CHARS = 256

_NOWHERE = Eligible()

#: A call as it would be sent to one model, and its class there.
Classified = tuple[Call, Verdict]


class Resolver:
    """Turns a caller's request into what the scheduler and the backends need."""

    def __init__(self, config: Config, fleet: Fleet, permits: Permits) -> None:
        self.classifier = Classifier(config)
        self.virtual_models, self._media = VirtualModels(config.models), config.media
        self._fleet, self._permits = fleet, permits

    def configure(self, config: Config) -> None:
        self.classifier.configure(config)
        self.virtual_models, self._media = VirtualModels(config.models), config.media

    def models(self, tenant: Tenant | None) -> dict[str, int | None]:
        """Returns the names that a tenant can ask for, each with its context."""
        listed = tenant.models if tenant else None
        return self._fleet.models(listed) | self.virtual_models.contexts(
            self._fleet.models(None), listed
        )

    def lists_only_hosted(self, tenant: Tenant | None) -> bool:
        """Whether a tenant's names all lead to providers, while an engine may add another."""
        listed, names = tenant.models if tenant else None, frozenset(self.models(tenant))
        served = set[str]()
        for name in names:
            is_virtual = name in self.virtual_models.served
            served |= self.virtual_models.allowed(name, listed, name) if is_virtual else {name}
        return bool(names) and names != listed and self._fleet.only_hosted_so_far(served)

    def check_model(self, asked: str, tenant: Tenant | None) -> str:
        """Raises for a name that a tenant cannot use. Returns its virtual model, if it has one."""
        listed = tenant.models if tenant else None
        is_served = bool(self._fleet.deployments(asked))
        name = self.virtual_models.find(asked, is_served)
        if name and self.virtual_models.allowed(name, listed, asked):
            return name
        if not is_served or listed is not None:
            self._fleet.check_model(asked, listed, partial(self.models, tenant))
        return ""

    def first_choice(self, call: Call, tenant: Tenant | None, now: float) -> Classified:
        """Returns a call as it would be tried first, even if its model is not listed yet."""
        asked = call.request.model
        if tuned := self._fleet.find_tuned(tenant.name if tenant else "", asked):
            call = replace(call, request=replace(call.request, model=tuned.base), tuned=tuned)
        elif asked != ONLY_MODEL and (
            name := self.virtual_models.find(asked, bool(self._fleet.deployments(asked)))
        ):
            with suppress(Unavailable):  # An engine may yet list the name.
                return self._resolve(name, call, tenant, now)[0]
        listed = tenant.models if tenant else None
        if listed is not None and call.request.model not in listed | {ONLY_MODEL}:
            raise Forbidden("the tenant may not use this model")
        return call, self.classifier.classify(call, tenant, now)

    async def classify(self, caller: Caller, record: RequestRecord) -> list[Classified]:
        """Reads a call, and gives it a class for each model that may answer it, in order.

        Each fact goes into `record` once it is known, so that a refusal is counted under it.
        """
        tenant = caller.permit.tenant
        if caller.refers_to_state:
            await caller.fetch()
        is_large = caller.permit.held_bytes > THREAD_BYTES
        call = await asyncio.to_thread(caller.read) if is_large else caller.read()
        caller.accepted(call)
        record.user = (call.user or caller.permit.credential.user)[:MAX_USER_CHARS]
        if not caller.headers.keys().isdisjoint(OBJECTIVE_HEADERS):
            call = self.classifier.with_objective(call, objective_in(caller.headers))
        if call.request.model == ONLY_MODEL:
            only = self._fleet.only_model(tenant.models if tenant else None)
            call = replace(call, request=replace(call.request, model=only))
        may_be_tuned = call.request.model.startswith(PUBLIC_PREFIX)
        if tuned := may_be_tuned and self._fleet.find_tuned(record.tenant, call.request.model):
            call = replace(call, request=replace(call.request, model=tuned.base), tuned=tuned)
        verdict = self.classifier.classify(call, tenant, caller.arrived_at)
        record.classified(verdict)
        if call.request.audio or not MEDIA_FEATURES.isdisjoint(call.request.features):
            await check_media_urls(call.request, self._media)
        if call.request.operation is Operation.EMBEDDING:
            caller.permit.hold("reply", VECTOR_BYTES * len(call.request.prompt or ()))
        models = [(call, verdict)]
        if tuned:
            self._fleet.check_model(tuned.base, tenant.models if tenant else None)
        if not tuned and (name := self.check_model(call.request.model, tenant)):
            record.requested(name)
            models = self._resolve(name, call, tenant, caller.arrived_at)
        else:
            record.resolved(call.request)
        return fit_tool_media(models, self._fleet) if call.request.tool_media else models

    def prepare(
        self, model: Classified, record: RequestRecord, later: Sequence[Classified] | None
    ) -> tuple[Request, QueuedRequest, Callable[[], Eligible]]:
        """Prepares a request for one model.

        Returns the request for the backend, its entry for the scheduler, and a function that finds
        its eligible deployments again.

        `later` holds the fallback models, or is None on the last try. If the prompt is clearly too
        long and a fallback has a larger context, this method raises `ContextTooLong`. Nearer the
        limit, the engine decides.
        """
        call, verdict = model
        request, tenants = call.request, self._permits.tenants
        if call.virtual_models:
            record.classified(verdict)
            record.resolved(request)
            self._fleet.check_model(request.model, None)
        text, size, media = read_prompt(request)
        # One user may have many conversations, so the user names the session only if the prompt is
        # too short to be recognised by its prefix.
        session = call.session or (call.user if size < MIN_SESSION_TOKENS * BYTES_A_TOKEN else "")
        only_reads = request.operation.has_no_reply_tokens
        name = call.tuned.engine_name if call.tuned else request.model
        salt = tenants.cache_salt(record.tenant, request.cache_salt)
        max_tokens = 1 if only_reads else request.max_tokens
        if call.agent_mode and max_tokens and max_tokens > ASSUMED_MAX_TOKENS:
            max_tokens = None  # `Hints` fits it to each attempt.
        if audio := request.audio.size if request.audio else None:
            max_tokens, session = audio.most_reply_tokens, ""
        queued = QueuedRequest(
            class_name=verdict.latency_class,
            latency_class=verdict.target,
            eligible=_NOWHERE,
            arrived_at=record.arrived_at,
            prompt_bytes=size,
            media=media,
            tenant=record.tenant,
            account=record.account,
            model=request.model,
            max_tokens=max_tokens,
            choice_count=_choices_billed(request) if request.features else request.choice_count,
            streaming=call.streaming,
            cache_ttl=request.cache_ttl,
            prefixes=() if only_reads else hash_prefixes(text, (salt, name), media),
            session=hash_name(tenants.cache_salt(record.tenant), name, session) if session else 0,
            audio=audio,
            is_rollout=bool(request.features) and carries_token_ids(request),
            wanted_ttft_s=call.wanted_ttft_s,
            has_next_model=later is not None,
        )
        record.accepted(queued)
        tokens = (size - media.unsure_bytes) / BYTES_A_TOKEN  # Only its engine can size media.
        reply_tokens = max_tokens or (ASSUMED_MAX_TOKENS if request.max_tokens else 0)
        if audio:  # An engine cuts a recording into clips that fit its context.
            tokens = reply_tokens = 0
        eligible = self._fleet.eligible(request, verdict, call.tuned)
        queued.eligible = eligible = eligible.with_context_for(tokens, reply_tokens)
        if later and fewest_tokens(tokens) + reply_tokens > (most := eligible.largest_context):
            others = (d for each, _ in later for d in self._fleet.deployments(each.request.model))
            if any((other.context_tokens or math.inf) > most for other in others):
                raise ContextTooLong("the model's context is too small for the request")
        request = replace(
            request,
            cache_salt=salt,
            priority=verdict.target.priority,
            streaming=call.streaming,
            metadata=call.metadata,
            among_tenants=tenants.are_several,
        )
        return request, queued, partial(self._eligible, model, record.tenant, self._fleet.version)

    def _resolve(
        self, name: str, call: Call, tenant: Tenant | None, now: float
    ) -> list[Classified]:
        asked = call.request.model
        allowed = self.virtual_models.allowed(name, tenant.models if tenant else None, asked)
        classified: dict[Path, Classified] = {}

        def is_open(path: Path) -> bool:
            if path[-1] not in allowed:
                return False
            request = replace(call.request, model=path[-1])
            own = replace(call, request=request, virtual_models=(asked, *path[:-1]))
            classified[path] = own, (verdict := self.classifier.classify(own, tenant, now))
            serving = self._fleet.deployments(path[-1])
            return not serving or any(each.tags >= verdict.require for each in serving)

        sticky = call.user or call.session or _opening(call)
        owner = f"{tenant.name if tenant else ''}\0{sticky}" if sticky else ""
        if not (paths := self.virtual_models.resolve(name, owner, is_open)):
            raise Forbidden(f"policy leaves no model that may answer for {name}")
        # A name that only a pattern matches may be one that an engine has yet to list.
        unlisted = self._fleet.unlisted if name != asked else []
        earlier: list[Sequence[Tagged]] = [[each.settings] for each in unlisted[:1]]
        models = []
        for path in paths:
            serving = self._fleet.deployments(path[-1])
            if may_fall_back(classified[path][1].target, earlier, serving):
                models.append(classified[path])
            earlier.append(serving)
        if not models:
            raise Unavailable(down_reasons(unlisted), retry_after_s=2)
        return models

    def _eligible(self, model: Classified, tenant: str, fleet_version: int) -> Eligible:
        call, verdict = model
        if self._fleet.version != fleet_version:  # What a reload requires holds for it too.
            settings = self._permits.tenants.get(tenant)
            more = self.classifier.requirement(call, settings, verdict.latency_class)
            verdict = replace(verdict, require=verdict.require | more)
        return self._fleet.eligible(call.request, verdict, call.tuned)


def _opening(call: Call) -> str:
    """Returns the start of an agent's conversation, if that is long enough to be worth caching."""
    if not (call.agent_mode or "tools" in call.request.features):
        return ""
    messages = call.request.messages
    end = next((n for n, each in enumerate(messages) if each["role"] == "assistant"), None)
    text = "".join(map(message_text, messages[:end]))
    return text if len(text) >= MIN_SESSION_TOKENS * BYTES_A_TOKEN else ""


def _choices_billed(request: Request) -> int:
    """With `best_of`, a backend writes more choices than it returns."""
    if request.operation not in (Operation.CHAT, Operation.COMPLETION):
        return request.choice_count
    returned, written = request.parameters.get("n", 1), request.parameters.get("best_of", 1)
    return int(request.choice_count // returned * max(returned, written))
