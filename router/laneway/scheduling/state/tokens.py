"""Estimates of token counts, learned from the usage that backends report."""

from laneway.core.events import Usage
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling import tuning
from laneway.scheduling.state.regression import LinearModel


class TokenCounts:
    """How one deployment's tokenizer and stream turn bytes and deltas into tokens."""

    def __init__(self) -> None:
        self._prompt = LinearModel((8.0, 1 / BYTES_A_TOKEN))  # A template's, and per byte.
        self.per_delta = 1.0

    def in_prompt(self, prompt_bytes: int) -> int:
        template, per_byte = self._prompt.weights
        return max(1, round(template + per_byte * prompt_bytes))

    def in_deltas(self, deltas: int) -> int:
        """Counts the tokens of a reply that has no usage. Exact if each delta held one."""
        # A small excess is only the tokens that end replies.
        return round(deltas * self.per_delta) if self.per_delta > 1.2 else deltas

    def learn(self, prompt_bytes: int, deltas: int, usage: Usage) -> None:
        """Learns from usage, unless it is absurd, or the reply is too short to tell anything."""
        if 0 < (tokens := usage.prompt_tokens) <= 2 * prompt_bytes + 4096:
            self._prompt.learn((1.0, prompt_bytes), tokens, tuning.NOISE_SHARE * tokens)
        if deltas >= 8 and usage.completion_tokens:
            ratio = min(usage.completion_tokens / deltas, 256)
            self.per_delta += tuning.SMOOTHING * (ratio - self.per_delta)


class ReplyLength:
    """A model's usual reply. Its deployments share one, so that their prices compare fairly."""

    def __init__(self) -> None:
        self.tokens = tuning.USUAL_REPLY_TOKENS

    def learn(self, tokens: float, max_tokens: int | None) -> None:
        if tokens == max_tokens and tokens < self.tokens:  # It was cut short.
            return
        self.tokens += tuning.SMOOTHING * (min(tokens, max_tokens or tokens) - self.tokens)
