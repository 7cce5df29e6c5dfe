"""Orders backends by a quick estimate, so that a decision seldom has to judge more than one."""

import math
from collections.abc import Mapping

from laneway.scheduling.ledger import Ledger
from laneway.scheduling.ticket import Ticket

_LAST = (math.inf, 0.0, 0.0)


def most_promising(
    ticket: Ticket, ledgers: list[Ledger], cached_bytes: Mapping[str, int], now: float
) -> list[Ledger]:
    """The order is that of `best_offer`, as nearly as can be told without a forecast."""
    if len(ledgers) < 2:
        return ledgers
    size, cheapest = ticket.prompt_bytes, ticket.latency_class.pick == "cheapest"
    yields_to_bulk, own_weight = cheapest and ticket.has_deadline, 2 if cheapest else 1

    def estimate(ledger: Ledger) -> tuple[float, float, float]:
        if ledger.down_reason or ledger.sequences >= ledger.capacity.slots:
            return _LAST
        predictor, price = ledger.predictor, ledger.budget.price
        latency_s, per_token_s, per_cached_s, per_ahead_s = predictor.first_token.weights
        tokens = predictor.prompt_tokens(size)
        prefill_s = tokens * per_token_s
        if cached := cached_bytes.get(ledger.name):
            prefill_s -= tokens * cached / size * max(0.0, per_token_s - per_cached_s)
        if ledger.hosted:
            wait_s = ledger.prefill_tokens * per_ahead_s
        else:
            wait_s = ledger.backlog.ends_at - now
        seconds = latency_s + own_weight * prefill_s + (2 + own_weight) * ledger.step_s()
        dollars = (
            price.dollars(tokens, predictor.reply_tokens) if cheapest and price.metered else 0.0
        )
        displacement = ledger.displacement() if yields_to_bulk else 0.0
        return dollars, displacement, seconds + wait_s if wait_s > 0 else seconds

    return sorted(ledgers, key=estimate)
