"""What has been learned of one backend's speed. It does not know the backend's present load."""

from typing import NamedTuple

from laneway.core.events import Usage
from laneway.scheduling.regression import LinearModel


class Prior(NamedTuple):
    latency_s: float
    prefill_tokens_per_s: float
    step_s: float
    step_s_per_sequence: float
    step_s_per_context_token: float


# Between the published figures for small and large models. They matter for a few requests only.
PRIORS = {
    "gpu": Prior(0.01, 15_000, 0.015, 80e-6, 20e-9),
    "tpu": Prior(0.01, 15_000, 0.015, 100e-6, 20e-9),
    "lpu": Prior(0.1, 20_000, 0.003, 10e-6, 1e-9),
    "cpu": Prior(0.02, 500, 0.03, 5e-3, 1e-6),
}
OTHER_PRIOR = PRIORS["gpu"]

_SMOOTHING = 0.05


class Predictor:
    """Time to a first token is a latency, plus a cost for each prompt token that is new, that is
    cached, or that is ahead. A decoding step costs a base, plus its sequences and their context."""

    def __init__(self, hardware: str, hosted: bool) -> None:
        prior = PRIORS.get(hardware, OTHER_PRIOR)
        per_token_s = 1 / prior.prefill_tokens_per_s
        # An engine is assumed to cache prefixes, and a provider not to, until they show otherwise.
        cached_s, latency_s = (1.0, max(0.1, prior.latency_s)) if hosted else (0.1, prior.latency_s)
        self.first_token = LinearModel(
            (latency_s, per_token_s, cached_s * per_token_s, per_token_s / 4)
        )
        self.step = LinearModel(prior[2:])
        self._size = LinearModel((8.0, 0.25))
        #: The mean error of TTFT predictions, as a share of each.
        self.error = 0.15
        self.tokens_per_delta = 1.0
        self.reply_tokens = 256.0

    def is_slow_for_its_kind(self) -> bool:
        """Whether a typical request would take over twice what the prior says."""
        return (
            self.first_token.against_prior((1, 1000, 0, 0)) > 2
            or self.step.against_prior((1, 1, 1000)) > 2
        )

    def forget(self) -> None:
        self.first_token.reset()
        self.step.reset()
        self.error = 0.15

    def prompt_tokens(self, prompt_bytes: int) -> float:
        template, per_byte = self._size.weights
        return template + per_byte * prompt_bytes

    def step_s(self, sequences: float, context_tokens: float) -> float:
        base_s, per_sequence_s, per_token_s = self.step.weights
        return base_s + per_sequence_s * sequences + per_token_s * context_tokens

    def learn_first_token(
        self, features: tuple[float, ...], known_s: float, predicted_s: float, observed_s: float
    ) -> None:
        """`known_s` is the part of the time that decoding steps account for."""
        noise_s = max(0.1, 1.25 * self.error) * predicted_s + 0.01
        self.first_token.learn(features, max(0.0, observed_s - known_s), noise_s)
        miss = min(1.0, abs(observed_s - predicted_s) / (predicted_s + 0.05))
        self.error += _SMOOTHING * (miss - self.error)

    def learn_step(self, sequences: int, context_tokens: float, gap_s: float, gaps: int) -> None:
        """`gap_s` is the mean of `gaps` gaps between deltas, while nothing was being prefilled."""
        noise_s = 0.05 * self.step_s(sequences, context_tokens) + 0.004 / gaps
        self.step.learn((1.0, sequences, context_tokens), gap_s / self.tokens_per_delta, noise_s)

    def learn_usage(self, prompt_bytes: int, deltas: int, choices: int, usage: Usage) -> None:
        if usage.prompt_tokens:
            self._size.learn((1.0, prompt_bytes), usage.prompt_tokens, 0.1 * usage.prompt_tokens)
        self.reply_tokens += _SMOOTHING * (usage.completion_tokens / choices - self.reply_tokens)
        if deltas >= 8 and usage.completion_tokens:
            ratio = usage.completion_tokens / deltas
            self.tokens_per_delta += 2 * _SMOOTHING * (ratio - self.tokens_per_delta)
