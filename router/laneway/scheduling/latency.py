"""Predicts a deployment's times, and learns from those observed. Engines and providers differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.prefills import Plan, Prefill
from laneway.scheduling.regression import LinearModel
from laneway.scheduling.ticket import Lease

if TYPE_CHECKING:
    from laneway.scheduling.backend_state import BackendState


class Forecast(Struct, gc=False):
    """What would happen if a prompt were sent to a deployment now."""

    prompt_tokens: int
    cached_tokens: float
    work_tokens: int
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
    cached or queued ahead. A decoding step costs a base, plus its sequences and their context."""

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
            )
        )
        self._step = LinearModel(prior.step)
        self.reset()

    def reset(self) -> None:
        self._first_token.reset()
        self._step.reset()
        #: The mean error of TTFT predictions, as a share of each.
        self.error = tuning.PRIOR_ERROR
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
        first_token = self._first_token.against_prior((1, tokens, 0, 0))
        return max(first_token, self._step.against_prior((1, 1, tokens))) > tuning.SLOW_FOR_ITS_KIND

    def step_s(self, sequences: float, context_tokens: float) -> float:
        return (
            self.step_base_s
            + self.step_s_per_sequence * sequences
            + self.step_s_per_context_token * context_tokens
        )

    def margin_s(self, ttft_s: float) -> float:
        """Returns how far a prediction must clear its deadline to be safe."""
        return tuning.MARGIN_ERRORS * self.error * (ttft_s + tuning.ERROR_FLOOR_S)

    def overdue_after_s(self, ttft_s: float) -> float:
        """Returns how long a first token may take before something is probably wrong."""
        return ttft_s * (1 + tuning.OVERDUE_ERRORS * self.error) + tuning.OVERDUE_GRACE_S

    @abstractmethod
    def forecast(
        self,
        backend: BackendState,
        tokens: int,
        cached: float,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        """Predicts the first token of a prompt that is sent now, with `victims` preempted."""

    def prefill(self, backend: BackendState, forecast: Forecast, now: float) -> Prefill:
        """Splits a forecast that is being acted on into the terms from which it will learn."""
        features, known_s = self._terms(backend, forecast)
        ends_at = now + forecast.ttft_s - self.fixed_s
        return Prefill(
            None if backend.capacity.foreign_waiting else features,
            known_s,
            now + forecast.wait_s,
            ends_at,
        )

    def learn_first_token(self, prefill: Prefill, predicted_s: float, observed_s: float) -> None:
        if not prefill.features:
            return
        share = max(tuning.MIN_TTFT_NOISE, tuning.TTFT_NOISE_AN_ERROR * self.error)
        noise_s = share * predicted_s + tuning.TTFT_NOISE_S
        self._first_token.learn(prefill.features, max(0.0, observed_s - prefill.known_s), noise_s)
        miss = min(1.0, abs(observed_s - predicted_s) / (predicted_s + tuning.ERROR_FLOOR_S))
        self.error += tuning.SMOOTHING * (miss - self.error)
        self._name_weights()

    def learn_step(self, sequences: int, context_tokens: float, step_s: float, steps: int) -> None:
        """Learns from the mean of `steps` steps during which nothing was being prefilled."""
        expected_s = self.step_s(sequences, context_tokens)
        noise_s = tuning.STEP_NOISE * expected_s + tuning.STEP_NOISE_S / steps
        self._step.learn((1.0, sequences, context_tokens), step_s, noise_s)
        self._name_weights()

    def export(self) -> tuple[list[float], list[float]]:
        """Returns the weights for other replicas to `adopt`: of first tokens, and of steps."""
        first_token, step = (
            model.weights if model.samples >= tuning.TRAINED_SAMPLES else []
            for model in (self._first_token, self._step)
        )
        return first_token, step

    def adopt(self, first_token: Sequence[float], step: Sequence[float]) -> None:
        for model, theirs in ((self._first_token, first_token), (self._step, step)):
            if model.samples < tuning.TRAINED_SAMPLES and len(theirs) == len(model.weights):
                model.adopt(theirs)
        self._name_weights()

    @abstractmethod
    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        """Returns the features of a first token, and the part of its time that steps explain."""

    def _work_tokens(self, tokens: int, cached: float) -> int:
        return round(tokens - cached * self._cache_saving) if cached else tokens

    def _name_weights(self) -> None:
        (
            self.fixed_s,
            self.prefill_s_per_token,
            self.prefill_s_per_cached_token,
            self.wait_s_per_queued_token,
        ) = self._first_token.weights
        (
            self.step_base_s,
            self.step_s_per_sequence,
            self.step_s_per_context_token,
        ) = self._step.weights
        self._cache_saving = max(0, 1 - self.prefill_s_per_cached_token / self.prefill_s_per_token)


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
        cached: float,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        work, per_token_s = self._work_tokens(tokens, cached), self.prefill_s_per_token
        queue, free_at = backend.prefills, now
        plan = queue.plan
        if queue.pending:
            if victims:
                plan = queue.plan_without(victims, now)
            if overdue_s := queue.overdue_s(now):  # It is as likely as not to take as long again.
                free_at += overdue_s
                plan = plan.delayed(overdue_s) if plan.ends_at > now else plan
        free_at += backend.capacity.foreign_waiting * tuning.FOREIGN_PROMPT_TOKENS * per_token_s
        if backend.occupancy.sequences:
            free_at += step_s / 2  # On average, half of the step under way is left.
        plan, steps = plan.plus(work, now, free_at, per_token_s, step_s)
        prefill_s, ends_at = work * per_token_s + steps * step_s, plan.ends_at
        ttft_s, wait_s = ends_at - now + self.fixed_s, ends_at - now - prefill_s
        return Forecast(
            tokens, cached, work, step_s, ttft_s, wait_s, prefill_s, steps, ends_at, step_s, plan
        )

    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        cached = forecast.cached_tokens
        new = forecast.prompt_tokens - cached
        own_s = new * self.prefill_s_per_token + cached * self.prefill_s_per_cached_token
        ahead_s = forecast.wait_s if backend.prefills.pending else 0.0
        features = 1.0, new + ahead_s / self.prefill_s_per_token, cached, 0.0
        return features, forecast.ttft_s - self.fixed_s - own_s - ahead_s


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
        cached: float,
        step_s: float,
        now: float,
        victims: tuple[Lease, ...] = (),
    ) -> Forecast:
        work, queue = self._work_tokens(tokens, cached), backend.prefills
        wait_s = self.wait_s_per_queued_token * queue.tokens
        stall_ends_at = now + wait_s + work * self.wait_s_per_queued_token + step_s
        wait_s = max(wait_s, queue.overdue_s(now))
        prefill_s = work * self.prefill_s_per_token + step_s
        ttft_s = wait_s + prefill_s + self.fixed_s
        return Forecast(
            tokens, cached, work, step_s, ttft_s, wait_s, prefill_s, 1, stall_ends_at, 0, queue.plan
        )

    def _terms(self, backend: BackendState, forecast: Forecast) -> tuple[tuple[float, ...], float]:
        cached = forecast.cached_tokens
        features = 1.0, forecast.prompt_tokens - cached, cached, backend.prefills.tokens
        return features, forecast.step_s


def latency_model(settings: BackendSettings) -> LatencyModel:
    return _kind(settings)(settings.hardware)


def _kind(settings: BackendSettings) -> type[EngineLatency | ProviderLatency]:
    return ProviderLatency if "hosted" in settings.tags else EngineLatency
