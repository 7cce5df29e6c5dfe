"""Estimates of token counts, learned from the usage that backends report."""

from laneway.core.events import Usage
from laneway.core.prompt_media import NO_MEDIA, PromptMedia
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling import tuning
from laneway.scheduling.state.media_costs import MediaCosts
from laneway.scheduling.state.regression import LinearModel

# Usage does not tell text from media. It teaches about text if the media is at most the first of
# these shares of the text, and about the media if that is at least the second.
SLIGHT_MEDIA_SHARE, TELLING_MEDIA_SHARE = 0.03, 0.5


class TokenCounts:
    """How one deployment's tokenizer and stream turn bytes and deltas into tokens."""

    def __init__(self) -> None:
        self._prompt = LinearModel((8.0, 1 / BYTES_A_TOKEN))  # A template's, and per byte.
        self.media = MediaCosts()
        self.per_delta = 1.0

    def in_prompt(self, prompt_bytes: int, media: PromptMedia = NO_MEDIA) -> int:
        template, per_byte = self._prompt.weights
        in_media = self.media.tokens(media) if media.size else 0
        return max(1, round(template + per_byte * (prompt_bytes - media.size) + in_media))

    def in_deltas(self, deltas: int) -> int:
        """Counts the tokens of a reply that has no usage. Exact if each delta held one."""
        # A small excess is only the tokens that end replies.
        return round(deltas * self.per_delta) if self.per_delta > 1.2 else deltas

    def learn(
        self, prompt_bytes: int, deltas: int, usage: Usage, media: PromptMedia = NO_MEDIA
    ) -> None:
        """Learns from usage, unless it is absurd, or the reply is too short to tell anything."""
        tokens, text_bytes = float(usage.prompt_tokens), prompt_bytes - media.size
        if media.size and tokens > 0:
            in_text, in_media = self.in_prompt(text_bytes), self.media.tokens(media)
            if max(in_media, tokens - in_text) >= TELLING_MEDIA_SHARE * in_text:
                self.media.learn(media, tokens - in_text)
            is_slight = max(in_media, media.size / BYTES_A_TOKEN) <= SLIGHT_MEDIA_SHARE * in_text
            tokens = tokens - in_media if is_slight else 0
        if 0 < tokens <= 2 * text_bytes + 4096:
            self._prompt.learn((1.0, text_bytes), tokens, tuning.NOISE_SHARE * tokens)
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
