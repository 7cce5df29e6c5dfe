"""Estimates of token counts, learned from the usage that backends report."""

from laneway.core.events import Usage
from laneway.scheduling import tuning
from laneway.scheduling.regression import LinearModel


class TokenCounts:
    """How one deployment's tokenizer and stream turn bytes and deltas into tokens."""

    def __init__(self) -> None:
        self._prompt = LinearModel((tuning.TEMPLATE_TOKENS, tuning.TOKENS_A_BYTE))
        self.per_delta = 1.0

    def in_prompt(self, prompt_bytes: int) -> int:
        template, per_byte = self._prompt.weights
        return max(1, round(template + per_byte * prompt_bytes))

    def in_deltas(self, deltas: int) -> int:
        """Counts the tokens of a reply that has no usage. Exact if each delta held one."""
        return round(deltas * self.per_delta) if self.per_delta > tuning.MERGED_DELTAS else deltas

    def learn(self, prompt_bytes: int, deltas: int, usage: Usage) -> None:
        most = tuning.MAX_TOKENS_A_BYTE * prompt_bytes + tuning.MAX_TEMPLATE_TOKENS
        if 0 < (tokens := usage.prompt_tokens) <= most:
            self._prompt.learn((1.0, prompt_bytes), tokens, tuning.PROMPT_SIZE_NOISE * tokens)
        if deltas >= tuning.MIN_DELTAS_SAMPLED and usage.completion_tokens:
            ratio = min(usage.completion_tokens / deltas, tuning.MAX_TOKENS_A_DELTA)
            self.per_delta += tuning.DELTA_SMOOTHING * (ratio - self.per_delta)


class ReplyLength:
    """A model's usual reply. Its deployments share one, so that their prices compare fairly."""

    def __init__(self) -> None:
        self.tokens = tuning.USUAL_REPLY_TOKENS

    def learn(self, tokens: float, max_tokens: int | None) -> None:
        if tokens == max_tokens and tokens < self.tokens:  # It was cut short.
            return
        self.tokens += tuning.SMOOTHING * (min(tokens, max_tokens or tokens) - self.tokens)
