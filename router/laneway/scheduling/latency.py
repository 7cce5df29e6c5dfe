"""Predicts a deployment's times, and learns from those observed. Engines and providers differ."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.prefills import Plan, Prefill, work_s
from laneway.scheduling.regression import LinearModel
from laneway.scheduling.ticket import Lease

if TYPE_CHECKING:
    from laneway.scheduling.backend_state import BackendState


class Forecast(Struct, gc=False):
    """What would happen if a prompt were sent to a deployment now."""

    prompt_tokens: int
    cached_tokens: int
    #: The time a token once it is running.
    step_s: float
    ttft_s: float
    #: Of `ttft_s`: the time behind other prompts, and the time that its own prefill takes.
    wait_s: float
    prefill_s: float
    #: The steps that its prefill adds.
    steps: int
    #: When the streams already there resume their pace, and the time a token that they then get.
    stall_ends_at: float
    others_step_s: float
    plan: Plan


class LatencyModel(ABC):
    """Time to a first token is a fixed latency, plus a cost for each prompt token that is new,
    cached or queued ahead, plus each new token's attention to those before it. A decoding step
    costs a base, plus its sequences and their context."""

    #: Whether requests share one device, so that holding one back helps the others.
    shares_device: ClassVar[bool]

    def __init__(self, hardware: str, prior: tuning.Prior, cached_share: float) -> None:
        per_token_s = 1 / prior.prefill_tokens_per_s
        self._hardware = hardware
        self._first_token = LinearModel(
            (
                prior.latency_s,
                per_token_s,
                per_token_s * cached_share,
                per_token_s * tuning.QUEUED_TOKEN_SHARE,
                per_token_s / tuning.ATTENTION_DOUBLES_AT,
            )
        )
        self._step = LinearModel(prior.step)
        self._second, self._samples_this_second = 0, 0
        self.reset()

    def reset(self) -> None:
        self._first_token.reset()
        self._step.reset()
        #: The mean error of TTFT predictions, as a share of each.
        self.error = tuning.PRIOR_ERROR
        #: What first tokens have needed beyond the margin that `error` gives, as on a busy host.
        self._overrun_s = 0.0
        self.chunk_tokens: float = tuning.PRIOR_CHUNK_TOKENS
        self._name_weights()

    def suits(self, settings: BackendSettings) -> bool:
        """Whether what it has learned still applies to a backend with these settings."""
        return settings.hardware == self._hardware and type(self) is _kind(settings)

    @property
    def samples(self) -> int:
        return self._first_token.samples

    @property
    def is_trained(self) -> bool:
        return self.samples > tuning.TRAINED_SAMPLES

    def is_slow_for_its_kind(self) -> bool:
        """Whether a typical request would take far longer than the prior says."""
        tokens = tuning.TYPICAL_PROMPT_TOKENS
        first_token = self._first_token.against_prior((1, tokens, 0, 0, 0))
        return max(first_token, self._step.against_prior((1, 1, tokens))) > tuning.SLOW_FOR_ITS_KIND

    def step_s(self, sequences: float, context_tokens: float) -> float:
        return (
            self.step_base_s
            + self.step_s_per_sequence * sequences
            + self.step_s_per_context_token * context_tokens
        )

    def prefill_s(self, new: float, cached: float) -> float:
        """Predicts what a prompt adds to the steps in which it is prefilled."""
        return (
            new * (self.prefill_s_per_token + self.attention_s_per_pair * (cached + new / 2))
            + cached * self.prefill_s_per_cached_token
        )

    def saving_s(self, tokens: float, cached: float) -> float:
        """Predicts how much sooner a prompt is prefilled for having `cached` tokens cached."""
        return self.prefill_s(tokens, 0) - self.prefill_s(tokens - cached, cached)

    def was_cached(self, lease: Lease, found: int, observed_s: float) -> bool | None:
        """Tells from its TTFT whether a prompt's `found` tokens were cached, if that is plain."""
        saving_s = self.saving_s(lease.prompt_tokens, found)
        was_expected = lease.new_tokens < lease.prompt_tokens
        warm_s = lease.predicted_ttft_s - (0.0 if was_expected else saving_s)
        is_plain = saving_s > tuning.TELLING_MARGINS * self.margin_s(warm_s)
        if is_plain and self.samples >= tuning.TELLING_SAMPLES:
            return observed_s < warm_s + saving_s / 2
        return None

    def margin_s(self, ttft_s: float) -> float:
        """Returns how far a prediction must clear its deadline to be safe."""
        return tuning.MARGIN_ERRORS * self.error * (ttft_s + tuning.ERROR_FLOOR_S) + self._overrun_s

    def overdue_after_s(self, ttft_s: float) -> float:
        """Returns how long a first token may take before something is probably wrong."""
        return ttft_s * (1 + tuning.OVERDUE_ERRORS * self.error) + tuning.OVERDUE_GRACE_S

    @abstractmethod
    def forecast(
        self,
        backend: BackendState,
        tokens: int,
        cached: int,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        """Predicts the first token of a prompt that is sent now, with `victims` preempted."""

    def prefill(self, backend: BackendState, forecast: Forecast, now: float) -> Prefill:
        """Splits a forecast that is being acted on into the terms from which it will learn."""
        starts_at, ends_at = now + forecast.wait_s, now + forecast.ttft_s - self.fixed_s
        if backend.capacity.foreign_waiting or not self._takes_sample(now):
            return Prefill(None, 0.0, starts_at, ends_at)
        return Prefill(*self._terms(backend, forecast), starts_at, ends_at)

    def learn_first_token(self, prefill: Prefill, predicted_s: float, observed_s: float) -> None:
        if not prefill.features:
            return
        share = max(tuning.MIN_TTFT_NOISE, tuning.TTFT_NOISE_AN_ERROR * self.error)
        noise_s = share * math.sqrt(predicted_s * observed_s) + tuning.TTFT_NOISE_S
        self._first_token.learn(prefill.features, max(0.0, observed_s - prefill.known_s), noise_s)
        overran = observed_s > predicted_s + self.margin_s(predicted_s)
        step_s = max(tuning.OVERRUN_STEP_S, tuning.OVERRUN_STEP_SHARE * self._overrun_s)
        self._overrun_s = max(0.0, self._overrun_s + step_s * (overran - tuning.OVERRUN_SHARE))
        miss = min(1.0, abs(observed_s - predicted_s) / (predicted_s + tuning.ERROR_FLOOR_S))
        self.error += tuning.SMOOTHING * (miss - self.error)
        self._name_weights()

    def learn_step(self, sequences: int, context_tokens: float, step_s: float, steps: int) -> None:
        """Learns from the mean of `steps` steps during which nothing was being prefilled."""
        expected_s = self.step_s(sequences, context_tokens)
        noise_s = tuning.STEP_NOISE * expected_s + tuning.STEP_NOISE_S / steps
        self._step.learn((1.0, sequences, context_tokens), step_s, noise_s)
        self._name_weights()

    def learn_chunk(self, tokens: int, pauses_s: Sequence[float]) -> None:
        """Learns the chunk size from how a lone prefill of `tokens` held up a stream's steps."""
        longest_s = max(pauses_s)
        whole_s = [each for each in pauses_s if each > longest_s * tuning.WHOLE_CHUNK_SHARE]
        seen = tokens * statistics.median(whole_s) / sum(pauses_s)
        if len(whole_s) > 1 or seen > self.chunk_tokens:  # One step shows only a lower bound.
            self.chunk_tokens *= (seen / self.chunk_tokens) ** tuning.CHUNK_SMOOTHING

    def export(self) -> tuple[list[float], list[float]]:
        """Returns the weights for other replicas to `adopt`: of first tokens, and of steps."""
        first_token, step = (
            model.weights if model.samples >= tuning.TRAINED_SAMPLES else []
            for model in (self._first_token, self._step)
        )
        return first_token, step

    def adopt(self, first_token: Sequence[float], step: Sequence[float]) -> None:
        for model, theirs in ((self._first_token, first_token), (self._step, step)):
            if model.samples < tuning.TRAINED_SAMPLES and theirs:  # Versions differ in length.
                model.adopt([*theirs, *model.weights[len(theirs) :]][: len(model.weights)])
        self._name_weights()

    @abstractmethod
    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        """Returns the features of a first token, and the part of its time that steps explain."""

    def _takes_sample(self, now: float) -> bool:
        if int(now) != self._second:
            self._second, self._samples_this_second = int(now), 0
        self._samples_this_second += 1
        return self._samples_this_second <= tuning.MAX_SAMPLES_A_SECOND

    def _name_weights(self) -> None:
        (
            self.fixed_s,
            self.prefill_s_per_token,
            self.prefill_s_per_cached_token,
            self.wait_s_per_queued_token,
            self.attention_s_per_pair,
        ) = self._first_token.weights
        (
            self.step_base_s,
            self.step_s_per_sequence,
            self.step_s_per_context_token,
        ) = self._step.weights


class EngineLatency(LatencyModel):
    """An engine prefills its prompts in one line, and each stalls the streams beside it."""

    shares_device = True

    def __init__(self, hardware: str) -> None:
        super().__init__(
            hardware, tuning.PRIORS.get(hardware, tuning.OTHER_PRIOR), tuning.ENGINE_CACHED_SHARE
        )

    def forecast(
        self,
        backend: BackendState,
        tokens: int,
        cached: int,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        new = tokens - cached
        own_s = self.prefill_s(new, cached)
        queue, free_at = backend.prefills, now
        plan = queue.plan
        if queue.pending:
            if victims:
                plan = queue.plan_without(victims, now)
            if overdue_s := queue.overdue_s(now):  # It is as likely as not to take as long again.
                free_at += overdue_s
                plan = plan.delayed(overdue_s) if plan.ends_at > now else plan
        free_at += (
            backend.capacity.foreign_waiting
            * tuning.FOREIGN_PROMPT_TOKENS
            * self.prefill_s_per_token
        )
        if backend.occupancy.sequences:
            free_at += step_s / 2  # On average, half of the step under way is left.
        plan, steps = plan.plus(new, own_s, now, free_at, step_s, self.chunk_tokens)
        prefill_s, ends_at = own_s + steps * step_s, plan.ends_at
        ttft_s, wait_s = ends_at - now + self.fixed_s, ends_at - now - prefill_s
        return Forecast(
            tokens, cached, step_s, ttft_s, wait_s, prefill_s, steps, ends_at, step_s, plan
        )

    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        sizes = [(forecast.prompt_tokens - forecast.cached_tokens, forecast.cached_tokens, 1.0)]
        known_s = forecast.ttft_s - self.fixed_s - self.prefill_s(*sizes[0][:2])
        ahead_s = forecast.wait_s
        for prompt in reversed(backend.prefills.pending):  # What is left of each prompt ahead.
            if ahead_s <= 0:
                break
            share = ahead_s / max(ahead_s, each_s := work_s(prompt))
            sizes.append((prompt.new_tokens, prompt.prompt_tokens - prompt.new_tokens, share))
            ahead_s, known_s = ahead_s - share * each_s, known_s - share * each_s
        return (
            1.0,
            sum(share * new for new, _, share in sizes),
            sum(share * cached for _, cached, share in sizes),
            0.0,
            sum(share * new * (cached + new / 2) for new, cached, share in sizes),
        ), known_s


class ProviderLatency(LatencyModel):
    """A provider spreads requests over many devices, and is reached over a network."""

    shares_device = False

    def __init__(self, hardware: str) -> None:
        prior = tuning.PRIORS.get(hardware, tuning.OTHER_PRIOR)
        prior = prior._replace(latency_s=max(tuning.PROVIDER_LATENCY_S, prior.latency_s))
        super().__init__(hardware, prior, tuning.PROVIDER_CACHED_SHARE)

    def forecast(
        self,
        backend: BackendState,
        tokens: int,
        cached: int,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        own_s, queue = self.prefill_s(tokens - cached, cached), backend.prefills
        wait_s = self.wait_s_per_queued_token * queue.tokens
        stall_ends_at = now + wait_s + (tokens - cached) * self.wait_s_per_queued_token + step_s
        wait_s = max(wait_s, queue.overdue_s(now))
        prefill_s = own_s + step_s
        ttft_s = wait_s + prefill_s + self.fixed_s
        return Forecast(
            tokens, cached, step_s, ttft_s, wait_s, prefill_s, 1, stall_ends_at, 0, queue.plan
        )

    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        cached = forecast.cached_tokens
        new = forecast.prompt_tokens - cached
        return (
            1.0,
            new,
            cached,
            backend.prefills.tokens,
            new * (cached + new / 2),
        ), forecast.step_s


def latency_model(settings: BackendSettings) -> LatencyModel:
    return _kind(settings)(settings.hardware)


def _kind(settings: BackendSettings) -> type[EngineLatency | ProviderLatency]:
    return ProviderLatency if "hosted" in settings.tags else EngineLatency
