"""How fast one model runs on each endpoint of one backend, as learned from its traffic."""

import math
from collections.abc import Sequence
from functools import cached_property

from laneway.core.audio import TOKENS_PER_SECOND
from laneway.scheduling import tuning
from laneway.scheduling.state.regression import LinearModel, toward_quantile

# A prior knows neither the model nor the machine. Past this many samples, a fit is worth sharing.
TRAINED_SAMPLES = 20


class Speed:
    """Two linear models of an engine's speed: one of device time, and one of time to first token.

    Device time is fitted to windows of many steps, in which delays outside the device cancel out.
    It predicts how much a request delays the others. Time to first token includes those delays, and
    predicts only whether a request will be on time. Keeping the two apart means that a slow API
    server or a busy gateway is never mistaken for a slow GPU.
    """

    def __init__(self, hardware: str, shares_device: bool) -> None:
        #: False for a provider, which spreads requests over many devices.
        self.shares_device, self._hardware = shares_device, hardware
        self._prior = prior = tuning.PRIORS.get(hardware, tuning.PRIORS["gpu"])
        token_s = prior.prefill_s_per_token
        # Attention doubles a token's prefill behind 50,000 others. A cached token is nearly free.
        # The last weight is the share of a sibling's prefill by which this rank is held up.
        self._device = LinearModel((*prior[2:], token_s, token_s / 50_000, token_s / 100, 1.0))
        # The last is for a token from host memory.
        self._first_token = LinearModel(
            (prior.latency_s, token_s, token_s / 30, token_s, token_s / 2)
            if shares_device
            else (tuning.PRIORS["lpu"].latency_s, token_s / 2, token_s / 2, token_s / 4, token_s)
        )
        # A fixed time, one for each token that is fetched, and one for each that is ahead of it.
        self._transfer = LinearModel((3 * prior.latency_s, token_s / 10, token_s / 100))
        self.forget()

    def forget(self) -> None:
        # A prior is also how far off a weight may be. Each last weight starts well below its own:
        # ranks as independent, and a reload as 20 times as fast as a prefill, as over PCIe.
        *usual, reload_s = self._first_token.prior
        self._first_token.start_from((*usual, reload_s / 10))
        self._device.start_from((*self._device.prior[:-1], 0.0))
        self._first_token.samples = self._device.samples = 0
        self.forget_transfers()
        #: The most that it prefills in one step.
        self.chunk_tokens: float = tuning.CHUNK_TOKENS
        #: The mean error of predicted first tokens, and the error that few exceed, as shares.
        self.error, self._margin = tuning.NOISE_SHARE, 3 * tuning.NOISE_SHARE
        self._name_weights()

    def forget_transfers(self) -> None:
        self._transfer.start_from(self._transfer.prior)
        self._transfer.samples, self.transfer_seen_at = 0, math.inf

    @cached_property
    def for_audio(self) -> "AudioSpeed":
        """One model may both chat and transcribe, and neither speed says anything of the other."""
        return AudioSpeed(self._hardware, self.shares_device)

    @property
    def samples(self) -> int:
        return self._first_token.samples + self._transfer.samples

    @property
    def is_slower_than_prior(self) -> bool:
        """Whether a step, or the first token of a usual prompt, takes twice as long as expected."""
        prior, tokens = self._prior, tuning.MIN_SESSION_TOKENS
        expected_s = self._first_token.prior[0] + tokens * prior.prefill_s_per_token
        first_token_s = self._first_token.predict((1, tokens, tokens, 0))
        return first_token_s > 2 * expected_s or self.step_s(1, tokens) > 2 * prior.step_s

    def step_s(self, sequences: float, context_tokens: float) -> float:
        """Predicts a step that prefills nothing."""
        return self.base_s + self._sequence_s * sequences + self._context_s * context_tokens

    def prefill_s(self, new: float, cached: float) -> float:
        """Predicts what a prompt adds to the steps in which it is prefilled."""
        attention_s = self._attention_s * (cached + new / 2)
        return new * (self.token_s + attention_s) + cached * self._cached_s

    def reload_s(self, tokens: float) -> float:
        """Predicts how much later a first token is for these tokens being in host memory."""
        return tokens * self._first_token.weights[-1]

    def caches(self, tokens: float) -> bool:
        """Whether a prompt that it has seen takes it less than half as long as a new one."""
        return 2 * self.prefill_s(0, tokens) < self.prefill_s(tokens, 0)

    def first_token_terms(
        self, tokens: int, own_s: float, ahead_s: float, reloaded: int = 0
    ) -> tuple[float, ...]:
        """Returns a prompt's size, its prefill, those ahead of it and its reload, all in tokens."""
        return 1.0, own_s / self.token_s, tokens, ahead_s / self.token_s, reloaded

    def first_token_s(self, terms: Sequence[float]) -> float:
        return self._first_token.predict(terms)

    def latency_s(self, tokens: int) -> float:
        """Predicts the part of a first token's time that is not spent on the device."""
        return self.first_token_s(self.first_token_terms(tokens, 0, 0))

    def transfer_s(self, terms: Sequence[float]) -> float:
        return self._transfer.predict(terms)

    def margin_s(self, ttft_s: float) -> float:
        """Returns by how much a first token may well be later than predicted."""
        return self._margin * (ttft_s + tuning.NOISE_S / tuning.NOISE_SHARE)

    def learn_first_token(
        self, terms: Sequence[float], known_s: float, predicted_s: float, observed_s: float
    ) -> None:
        """Learns from a first token, of whose time `known_s` is put down to the device's steps."""
        noise_s = self.error * math.sqrt(predicted_s * observed_s) + tuning.NOISE_S
        self._first_token.learn(terms, max(0.0, observed_s - known_s), noise_s)
        error = (observed_s - predicted_s) / (predicted_s + tuning.NOISE_S / tuning.NOISE_SHARE)
        self._margin = max(tuning.NOISE_SHARE, toward_quantile(self._margin, error))
        self.error += tuning.SMOOTHING * (min(1.0, abs(error)) - self.error)

    def learn_transfer(self, terms: Sequence[float], observed_s: float, now: float) -> None:
        self.transfer_seen_at = now
        noise_s = 3 * tuning.NOISE_SHARE * self.transfer_s(terms) + tuning.NOISE_S
        self._transfer.learn(terms, max(0.0, observed_s), noise_s)

    def learn_window(self, work: Sequence[float], seconds: float) -> None:
        """Learns from one window of time. `work` holds these seven totals, in order.

        They are the steps, steps times sequences, steps times context tokens, new prompt tokens,
        their attention pairs, cached prompt tokens, and the seconds that another rank spent on
        prefills.
        """
        work = work if self.shares_device else (work[0], 0, 0, 0, 0, 0, 0)
        self._device.learn(work, seconds, tuning.NOISE_SHARE * seconds / 2 + tuning.NOISE_S)
        self._name_weights()

    def learn_chunk(self, longest_gap_s: float, new: float, pairs: float) -> None:
        """Learns from a stream's longest wait for a token, if enough was prefilled meanwhile."""
        if new > self.chunk_tokens:
            tokens = (longest_gap_s - self.base_s) / (
                self.token_s + self._attention_s * pairs / new
            )
            self.chunk_tokens *= 1 + tuning.SMOOTHING * (3 if tokens > self.chunk_tokens else -1)

    def export(self) -> tuple[list[float], list[float]]:
        """Returns the weights for other replicas to `adopt`: of first tokens, and of the device."""
        first_token, device = (
            model.weights if model.samples >= TRAINED_SAMPLES else []
            for model in (self._first_token, self._device)
        )
        return first_token, device

    def adopt(self, first_token: Sequence[float], device: Sequence[float]) -> None:
        for model, theirs in ((self._first_token, first_token), (self._device, device)):
            if model.samples < TRAINED_SAMPLES and len(theirs) == len(model.weights):
                model.start_from(theirs, 2 * tuning.NOISE_SHARE)
                model.samples = max(model.samples, tuning.OUTLIERS)
        self._name_weights()

    def _name_weights(self) -> None:
        self.base_s, self._sequence_s, self._context_s = self._device.weights[:3]
        self.token_s, self._attention_s, self._cached_s = self._device.weights[3:6]
        #: Whether its steps wait for its siblings', as in a mixture of experts.
        self.in_lockstep = self._device.weights[6] > tuning.LOCKSTEP_SHARE


class AudioSpeed(Speed):
    """The speed of transcribing or speaking, which shows no steps.

    All that is seen is the time to the first output. That is fitted as a fixed time, a time for
    each second of audio or character of text, and a share of the work ahead. The first two also
    stand for the device's time.
    """

    def step_s(self, sequences: float, context_tokens: float) -> float:
        return tuning.TICK_S

    def prefill_s(self, new: float, cached: float) -> float:
        return self.first_token_s((1.0, new))

    def latency_s(self, tokens: int) -> float:
        return 0.0

    def first_token_terms(
        self, tokens: int, own_s: float, ahead_s: float, reloaded: int = 0
    ) -> tuple[float, ...]:
        return 1.0, tokens, 0.0, ahead_s / self.token_s, 0.0

    def learn_first_token(
        self, terms: Sequence[float], known_s: float, predicted_s: float, observed_s: float
    ) -> None:
        super().learn_first_token(terms, known_s, predicted_s, observed_s)
        self._name_weights()

    def _name_weights(self) -> None:
        self.base_s, self.token_s = tuning.TICK_S, self._first_token.weights[1]
        self.in_lockstep = False
        # Whisper reads a recording 30 s at a time.
        self.chunk_tokens = 30 * TOKENS_PER_SECOND
