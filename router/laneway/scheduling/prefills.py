"""The prompts that a backend has been sent and has not answered, from every replica."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.ticket import PeerPrompt, Prompt

_EPSILON = 1e-6


class Plan(NamedTuple):
    """When an engine will have prefilled the prompts that it has been sent.

    An engine works in steps. Each gives every running sequence one token, and prefills up to a
    chunk of the waiting prompts, first come, first served. Only the end of that plan is kept.
    """

    ends_at: float = -math.inf
    last_step_at: float = -math.inf
    last_step_tokens: float = 0.0

    def plus(
        self,
        tokens: float,
        work_s: float,
        sent_at: float,
        free_at: float,
        step_s: float,
        chunk: float,
    ) -> tuple["Plan", int]:
        """Returns the plan with one more prompt, and the steps that this adds.

        `free_at` is when the engine could begin if it had nothing else to prefill.
        """
        ends_at, last_step_at, shared = self
        if sent_at <= last_step_at:  # It joins the last step, which has not begun.
            steps, rest = divmod(shared + tokens - _EPSILON, chunk)
        else:
            steps, rest = divmod(tokens - _EPSILON, chunk)
            steps += 1
            ends_at = max(ends_at, free_at)
        ends_at += work_s + steps * step_s
        if steps:
            last_step_at = ends_at - work_s * rest / tokens - step_s + _EPSILON
        return Plan(ends_at, last_step_at, rest), int(steps)

    def after(self, prompt: Prompt, free_at: float) -> "Plan":
        """Returns the plan with a prompt that has been sent."""
        step_s, chunk = prompt.deployment.step_s(), prompt.deployment.latency.chunk_tokens
        return self.plus(
            prompt.new_tokens, work_s(prompt), prompt.started_at, free_at, step_s, chunk
        )[0]

    def delayed(self, delay_s: float) -> "Plan":
        return Plan(self.ends_at + delay_s, self.last_step_at + delay_s, self.last_step_tokens)


def work_s(prompt: Prompt) -> float:
    """Predicts the time that a prompt's own prefill adds to the steps that it is in."""
    cached = prompt.prompt_tokens - prompt.new_tokens
    return prompt.deployment.latency.prefill_s(prompt.new_tokens, cached)


@dataclass(slots=True)
class Prefill:
    """How the first token of one prompt was predicted."""

    #: For the latency model to learn from. None once something has happened that would mislead it.
    features: tuple[float, ...] | None
    known_s: float
    #: When the backend should reach it and finish it.
    starts_at: float
    ends_at: float


class PrefillQueue(ABC):
    def __init__(self, pending: dict[Prompt, Prefill]) -> None:
        #: From the oldest.
        self.pending = pending
        self.tokens = sum(prompt.new_tokens for prompt in pending)
        self.plan = Plan()
        self._drained_at = -math.inf

    def add(self, prompt: Prompt, prefill: Prefill, plan: Plan) -> None:
        if not self.pending:
            self._drained_at = prompt.started_at
        elif prompt.started_at <= self.plan.last_step_at:
            next(reversed(self.pending.values())).features = None  # It will share a step.
        self.pending[prompt], self.plan = prefill, plan
        self.tokens += prompt.new_tokens

    def answered(self, prompt: Prompt, now: float) -> None:
        """Removes a prompt that has had its first token, and any that it left far behind."""
        for earlier in list(self.pending):
            if earlier is prompt or earlier.started_at > prompt.started_at - tuning.OVERTAKEN_S:
                break
            self._remove(earlier)
        self._remove(prompt)

    def withdraw(self, prompt: Prompt, now: float) -> None:
        """Removes a prompt that will have no first token."""
        self.forget_predictions()
        self._remove(prompt)

    def forget_predictions(self) -> None:
        """Keeps the pending prompts from teaching the latency model."""
        for prefill in self.pending.values():
            prefill.features = None

    def plan_without(self, prompts: tuple[Prompt, ...], now: float) -> Plan:
        """Returns the plan if these were stopped now."""
        return self.plan

    def should_drain(self, now: float) -> bool:
        """Whether bulk work should let it empty, since steps can be timed only then."""
        return False

    def stuck(self, now: float) -> tuple[Prompt, Prefill] | None:
        """Returns the prompt that holds up all the others, if it is overdue."""
        return None

    @abstractmethod
    def overdue_s(self, now: float) -> float:
        """Returns how far the backend has fallen behind its predictions."""

    @abstractmethod
    def expect(self, prompt: PeerPrompt, is_busy: bool) -> tuple[Prefill, Plan]:
        """Predicts a prompt that another replica has sent."""

    def _overdue_s(self, place: int, now: float) -> float:
        prompt, prefill = next(islice(self.pending.items(), place, None))
        return max(0.0, now - prefill.ends_at - prompt.deployment.latency.fixed_s)

    def _remove(self, prompt: Prompt) -> None:
        del self.pending[prompt]
        self.tokens -= prompt.new_tokens


class EnginePrefills(PrefillQueue):
    """They form one line."""

    def answered(self, prompt: Prompt, now: float) -> None:
        super().answered(prompt, now)
        done = Plan(now - prompt.deployment.latency.fixed_s)
        self.plan = self._replan(done, (), keep=True)

    def withdraw(self, prompt: Prompt, now: float) -> None:
        self.plan = self._replan(self._free_of((prompt,), now), (prompt,), keep=True)
        super().withdraw(prompt, now)

    def plan_without(self, prompts: tuple[Prompt, ...], now: float) -> Plan:
        return self._replan(self._free_of(prompts, now), prompts, keep=False)

    def should_drain(self, now: float) -> bool:
        return bool(self.pending) and now - self._drained_at > tuning.RESAMPLE_STEPS_S

    def stuck(self, now: float) -> tuple[Prompt, Prefill] | None:
        return next(iter(self.pending.items())) if self.overdue_s(now) else None

    def overdue_s(self, now: float) -> float:
        return self._overdue_s(0, now) if self.pending else 0.0

    def expect(self, prompt: PeerPrompt, is_busy: bool) -> tuple[Prefill, Plan]:
        sent_at = prompt.started_at
        free_at = sent_at + (prompt.deployment.step_s() / 2 if is_busy else 0.0)
        starts_at = max(self.plan.ends_at, free_at)
        plan = self.plan.after(prompt, starts_at)
        for other, prefill in reversed(self.pending.items()):
            if other.started_at < sent_at:
                break
            prefill.features = None  # It was predicted before this was known to be ahead.
        return Prefill(None, 0.0, starts_at, plan.ends_at), plan

    def _free_of(self, prompts: tuple[Prompt, ...], now: float) -> Plan:
        """Returns where planning starts if these stop now. A step under way runs to its end."""
        first, prefill = next(iter(self.pending.items()))
        if first not in prompts or prefill.starts_at > now:
            return Plan(prefill.starts_at)
        chunks = max(1.0, first.new_tokens / first.deployment.latency.chunk_tokens)
        chunk_s = first.deployment.step_s() + work_s(first) / chunks
        step_ends_at = now + chunk_s - (now - prefill.starts_at) % chunk_s
        return Plan(max(now, min(prefill.ends_at, step_ends_at)))

    def _replan(self, plan: Plan, skip: tuple[Prompt, ...], keep: bool) -> Plan:
        """Plans the pending prompts again after `plan`; with `keep`, records their times."""
        for prompt, prefill in self.pending.items():
            if prompt not in skip:
                starts_at = max(plan.ends_at, prompt.started_at)
                plan = plan.after(prompt, prompt.started_at)
                if keep:
                    prefill.starts_at, prefill.ends_at = starts_at, plan.ends_at
        return plan


class ProviderPrefills(PrefillQueue):
    """They run side by side."""

    def overdue_s(self, now: float) -> float:
        """Goes by the middle prompt, since a provider's slowest hold up no other."""
        count = len(self.pending)
        return self._overdue_s(count // 2, now) if count >= tuning.PROVIDER_QUORUM else 0.0

    def expect(self, prompt: PeerPrompt, is_busy: bool) -> tuple[Prefill, Plan]:
        ends_at = prompt.started_at + work_s(prompt) + prompt.deployment.step_s()
        return Prefill(None, 0.0, prompt.started_at, ends_at), self.plan


def prefill_queue(settings: BackendSettings, old: PrefillQueue | None = None) -> PrefillQueue:
    """Returns the kind of queue that suits a backend, with the prompts of the `old` one."""
    kind = ProviderPrefills if "hosted" in settings.tags else EnginePrefills
    return old if isinstance(old, kind) else kind(old.pending if old else {})
