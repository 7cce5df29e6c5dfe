"""Assigns a latency class to each call, with the reason. Backends play no part in this."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from laneway.config.classes import AGENT_TTFT_S_PER_1K_TOKENS, class_for_agents
from laneway.config.rules import Rule
from laneway.config.schema import Config
from laneway.config.tenants import Tenant
from laneway.core.audio import TOKENS_PER_SECOND, AudioSize
from laneway.core.errors import InvalidRequest, quote
from laneway.core.latency_class import LatencyClass
from laneway.core.objectives import Objective
from laneway.core.request import BYTES_A_TOKEN, FASTEST_TIER, Call, message_text, prompt_bytes
from laneway.policy.floods import Floods
from laneway.policy.rules import RuleIndex

SHORT_DEADLINE_S = 10.0
# From this size, a prompt's prefill alone takes much of an interactive target.
AGENT_PROMPT_TOKENS = 4000
# Audio up to these lengths counts as a turn in a conversation, and is interactive.
SHORT_CLIP_S, SHORT_SPEECH_CHARACTERS = 30.0, 1000
# If its class was inferred, a longer recording gets a tenth of its duration as extra TTFT.
RECORDING_TTFT_S_PER_1K_TOKENS = 1000 / TOKENS_PER_SECOND / 10
_SERVICE_TIERS = {"flex": "batch"} | dict.fromkeys(
    ("priority", "fast", FASTEST_TIER), "interactive"
)

#: Rules in their order, each with its number in the file.
_Rules = list[tuple[int, Rule]]


class Verdict(Struct, frozen=True):
    latency_class: str
    #: The class's settings, with any target that a rule has changed.
    target: LatencyClass
    reason: str
    require: frozenset[str]
    #: A hash of the user if flood detection applies to the call, and otherwise 0.
    watched_user: int = 0


class Classifier:
    def __init__(self, config: Config) -> None:
        self._floods = Floods(config.flood)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._classes = config.classes
        self._agent = class_for_agents(config.classes)
        self._rules = RuleIndex(config.rules)
        self._has_rules = bool(config.rules)
        self._rules_set_classes = any(rule.latency_class for rule in config.rules)
        self._needs_size = any(rule.when.prompt_tokens for rule in config.rules)
        self._retargeted: dict[tuple[int, str], LatencyClass] = {}
        self._floods.configure(config.flood)

    def classify(
        self, call: Call, tenant: Tenant | None, now: float, prompt_tokens: int | None = None
    ) -> Verdict:
        """Returns a call's class: from a rule, else from the caller, else inferred from the call.

        The tenant's `max_class` caps the result in all three cases.
        """
        rules = self._matching(call, tenant, prompt_tokens) if self._has_rules else []
        ruled, declared = _ruled(rules) if rules else None, self._declared(call)
        watched = 0
        if call.user and not (ruled or declared):
            watched = hash((tenant and tenant.name, call.user))
        if ruled and not (declared and self._is_below(declared[0], ruled[0])):
            name, reason = ruled
        elif watched and self._floods.is_flooding(watched, now):
            name = "batch"
            reason = "its user keeps so many calls open that it is taken for a script"
        else:
            name, reason = declared or self._by_signs(call)
        # If its class was inferred, an agent's long turn gets as much time as in class `agent`.
        is_named = bool(ruled or call.declared_class)
        if tenant and tenant.max_class and self._is_below(tenant.max_class, name):
            is_named = True
            reason = f"the tenant's ceiling, though {name} otherwise ({reason})"
            name = tenant.max_class

        target = self._classes[name]
        may_stretch = call.agent_mode and name != "agent" and target.ttft_s and not is_named
        if may_stretch and _is_long_turn(call):
            target = self._for_long_turn(target)
        for number, rule in rules if target.ttft_s else ():
            if (rule.ttft_s or rule.tpot_s) and rule.latency_class in (None, name):
                if (number, name) not in self._retargeted:
                    self._retargeted[number, name] = target.with_targets(rule.ttft_s, rule.tpot_s)
                target = self._retargeted[number, name]
                reason += f", with rule {number}'s target"
                break
        if audio := call.request.audio:
            target = _for_audio(target, audio.size, may_stretch=not is_named)
        if call.service_tier == FASTEST_TIER and name == "interactive":
            target, reason = _fastest(target), f"{reason}, on the fastest backend"
        return Verdict(name, target, reason, self._required(rules, tenant, name), watched)

    def with_objective(self, call: Call, objective: Objective) -> Call:
        return replace(
            call,
            declared_class=call.declared_class or self.class_for(objective),
            wanted_ttft_s=call.wanted_ttft_s or objective.ttft_s,
        )

    def class_for(self, objective: Objective) -> str:
        """Returns the class that an objective names or that its targets need, or else ""."""
        if objective.name in self._classes:
            return objective.name
        standard = self._classes["standard"]
        pairs = (objective.ttft_s, standard.ttft_s), (objective.tpot_s, standard.tpot_s)
        fits = [wanted >= (given or math.inf) for wanted, given in pairs if wanted]
        return "" if not fits else "standard" if all(fits) else "interactive"

    def guess(self, declared_class: str, service_tier: str, is_urgent: bool) -> str:
        """Returns the class that a call is likely to get, or "" if a rule may decide it."""
        if declared := declared_class.strip().lower() or _SERVICE_TIERS.get(service_tier):
            return declared
        return "" if self._rules_set_classes else "interactive" if is_urgent else "standard"

    def requirement(self, call: Call, tenant: Tenant | None, class_name: str) -> frozenset[str]:
        """Returns what the current policy requires of a call that was classified earlier."""
        return self._required(self._matching(call, tenant, None), tenant, class_name)

    def opened(self, verdict: Verdict, now: float) -> None:
        """Counts a call as open for flood detection, until `closed` is called."""
        if verdict.watched_user:
            self._floods.opened(verdict.watched_user, now)

    def closed(self, verdict: Verdict, now: float) -> None:
        if verdict.watched_user:
            self._floods.closed(verdict.watched_user, now)

    @contextmanager
    def counting(self, verdict: Verdict, clock: Callable[[], float]) -> Iterator[None]:
        self.opened(verdict, clock())
        try:
            yield
        finally:
            self.closed(verdict, clock())

    def _matching(self, call: Call, tenant: Tenant | None, prompt_tokens: int | None) -> _Rules:
        if prompt_tokens is None:
            prompt_tokens = (
                prompt_bytes(call.request)[1] // BYTES_A_TOKEN if self._needs_size else 0
            )
        return self._rules.matching(call, tenant, prompt_tokens)

    def _required(self, rules: _Rules, tenant: Tenant | None, class_name: str) -> frozenset[str]:
        require = set(tenant.require if tenant else ())
        if own := self._classes.get(class_name):  # A reload may have removed it.
            require.update(own.require)
        for _, rule in rules:
            require.update(rule.require)
        # A caller that asks for a lower class than a rule's must still meet that class's `require`.
        if rules and (ruled := _ruled(rules)):
            require.update(self._classes[ruled[0]].require)
        return frozenset(require)

    def _declared(self, call: Call) -> tuple[str, str] | None:
        if name := call.declared_class.strip().lower():
            if name not in self._classes:
                known = ", ".join(self._classes)
                raise InvalidRequest(
                    f"unknown latency class {quote(name)}; choose from {known}",
                    field="latency_class",
                )
            return name, "declared by the caller"
        if call.service_tier in _SERVICE_TIERS:
            return _SERVICE_TIERS[call.service_tier], f"service_tier is {call.service_tier}"
        return None

    def _by_signs(self, call: Call) -> tuple[str, str]:
        if audio := call.request.audio:
            if _is_short(audio.size):
                return "interactive", "the audio is short"
            return "standard", "the audio is long"
        if call.agent_task == "main":
            return self._agent, "it is an agent's main turn"
        if call.agent_task:
            return "standard", "it is an agent's side call"
        if call.streaming and call.agent_mode and _is_long_turn(call):
            return self._agent, "it is a long turn of an agent"
        if call.streaming:
            return "interactive", "the reply is streamed"
        hurried = call.timeout_s is not None and call.timeout_s <= SHORT_DEADLINE_S
        if hurried and not call.request.operation.has_no_reply_tokens:
            return "interactive", "the deadline is short"
        return "standard", "no sign of urgency"

    def _for_long_turn(self, target: LatencyClass) -> LatencyClass:
        standard = self._classes["standard"]
        return target.changed(
            ttft_s=max(target.ttft_s or 0, standard.ttft_s or 0),
            ttft_s_per_1k_tokens=max(target.ttft_s_per_1k_tokens, AGENT_TTFT_S_PER_1K_TOKENS),
        )

    def _is_below(self, name: str, other: str) -> bool:
        return self._classes[name].priority < self._classes[other].priority


def _fastest(target: LatencyClass) -> LatencyClass:
    """Returns a copy of a class that picks the fastest of all of its backends."""
    return target.changed(pick="fastest", prefer=target.prefer + target.spill, spill=())


def _is_short(size: AudioSize) -> bool:
    return size.seconds <= SHORT_CLIP_S and size.characters <= SHORT_SPEECH_CHARACTERS


def _for_audio(target: LatencyClass, size: AudioSize, may_stretch: bool) -> LatencyClass:
    """Adapts a class to audio. Its chunks have any size, so only the first has a deadline."""
    per_1k_tokens = target.ttft_s_per_1k_tokens
    if may_stretch and size.seconds > SHORT_CLIP_S:
        per_1k_tokens = max(per_1k_tokens, RECORDING_TTFT_S_PER_1K_TOKENS)
    return target.changed(tpot_s=None, ttft_s_per_1k_tokens=per_1k_tokens)


def _is_long_turn(call: Call) -> bool:
    long_bytes = AGENT_PROMPT_TOKENS * BYTES_A_TOKEN
    # The first messages often reach the size already, which saves measuring the whole prompt.
    sizes = accumulate(len(message_text(each)) for each in call.request.messages)
    return any(size >= long_bytes for size in sizes) or prompt_bytes(call.request)[1] >= long_bytes


def _ruled(rules: _Rules) -> tuple[str, str] | None:
    for number, rule in rules:
        if rule.latency_class:
            return rule.latency_class, f"set by rule {number}"
    return None
