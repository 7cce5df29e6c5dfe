"""What a backend charges."""

from functools import cached_property

from laneway.core.audio import AudioSize
from laneway.core.section import Amount, Section

PRICE_ADVICE = "add `price: {input_per_mtok: X, output_per_mtok: Y}`, with 0 for what is free"
# What Anthropic charges to write a token to its cache, as a multiple of its price for input.
CACHE_WRITE_FACTOR, CACHE_WRITE_1H_FACTOR = 1.25, 2.0
# The most that it charges to read one.
CLAUDE_CACHE_READ_FACTOR = 0.1


class TokenPrice(Section):
    """In dollars for a million tokens, unless the name gives another unit."""

    input_per_mtok: Amount = 0
    #: For the prompt tokens that the backend had cached. Left out, they cost as much as the rest,
    #: or on Claude, a tenth of that.
    cached_input_per_mtok: Amount | None = None
    #: For the prompt tokens that it wrote to its cache. Left out, 1.25 times `input_per_mtok`.
    cache_write_per_mtok: Amount | None = None
    #: For those that it keeps for an hour. Left out, twice `input_per_mtok`.
    cache_write_1h_per_mtok: Amount | None = None
    output_per_mtok: Amount = 0
    #: For recordings that are transcribed, each of which counts as at least `min_audio_seconds`.
    per_audio_hour: Amount | None = None
    min_audio_seconds: Amount = 0
    #: For text that is spoken.
    per_million_characters: Amount | None = None

    @cached_property
    def metered(self) -> bool:
        return any(getattr(self, name) for name in TokenPrice.model_fields)

    def dollars(
        self,
        prompt_tokens: float,
        completion_tokens: float,
        cached_tokens: float = 0,
        written_tokens: float = 0,
        written_1h_tokens: float = 0,
    ) -> float:
        """Returns the price of an attempt.

        `prompt_tokens` includes both `cached_tokens` and `written_tokens`, and `written_tokens`
        includes `written_1h_tokens`.
        """
        total = prompt_tokens * self.input_per_mtok + completion_tokens * self.output_per_mtok
        if cached_tokens > 0 and self.cached_input_per_mtok is not None:
            discount = self.input_per_mtok - self.cached_input_per_mtok
            total -= min(cached_tokens, prompt_tokens) * discount
        if written_tokens > 0:
            brief, long = self.cache_write_per_mtok, self.cache_write_1h_per_mtok
            if brief is None:
                brief = CACHE_WRITE_FACTOR * self.input_per_mtok
            if long is None:
                long = max(brief, CACHE_WRITE_1H_FACTOR * self.input_per_mtok)
            total += written_tokens * (brief - self.input_per_mtok)
            total += written_1h_tokens * (long - brief)
        return total / 1e6

    def audio_dollars(self, size: AudioSize, seconds: float) -> float | None:
        """Prices speech, or a recording of this length. Returns None if that goes by the token."""
        if size.characters:
            price, amount = self.per_million_characters, size.characters / 1e6
        else:
            price, amount = self.per_audio_hour, max(seconds, self.min_audio_seconds) / 3600
        return None if price is None else price * amount


class Price(TokenPrice):
    """In dollars. A backend is paid for by the hour, by the million tokens, or not at all."""

    per_hour: Amount = 0
