"""What a backend charges."""

from functools import cached_property

from laneway.core.section import Amount, Section

PRICE_ADVICE = "add `price: {input_per_mtok: X, output_per_mtok: Y}`, with 0 for what is free"


class TokenPrice(Section):
    """In dollars a million tokens."""

    input_per_mtok: Amount = 0
    #: For the prompt tokens that the backend had cached. Left out, they cost as much as the rest.
    cached_input_per_mtok: Amount | None = None
    output_per_mtok: Amount = 0

    @cached_property
    def metered(self) -> bool:
        return bool(self.input_per_mtok or self.cached_input_per_mtok or self.output_per_mtok)

    def dollars(
        self, prompt_tokens: float, completion_tokens: float, cached_tokens: float = 0
    ) -> float:
        """Prices an attempt. `cached_tokens` are among `prompt_tokens`."""
        total = prompt_tokens * self.input_per_mtok + completion_tokens * self.output_per_mtok
        if cached_tokens > 0 and self.cached_input_per_mtok is not None:
            discount = self.input_per_mtok - self.cached_input_per_mtok
            total -= min(cached_tokens, prompt_tokens) * discount
        return total / 1e6


class Price(TokenPrice):
    """In dollars. A backend is paid for by the hour, by the million tokens, or not at all."""

    per_hour: Amount = 0
