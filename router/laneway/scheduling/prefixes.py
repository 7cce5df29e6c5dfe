"""Which backends have probably cached which prompts. It keeps hashes, in bounded memory."""

from collections import OrderedDict

from laneway.scheduling import tuning
from laneway.scheduling.backend_state import BackendState
from laneway.scheduling.ticket import Prefixes, Ticket


def hash_prefixes(prompt: bytes, owner: tuple[str, str]) -> Prefixes:
    """`owner` is the tenant and the model, between which nothing is shared.

    Blocks grow with the prompt, so a million tokens take about 80 hashes, and at most a ninth of a
    shared prefix goes unnoticed.
    """
    prefixes, key, start = [], hash(owner), 0
    while (end := start + max(tuning.MIN_BLOCK_BYTES, start // tuning.BLOCK_GROWTH)) <= len(prompt):
        key = hash((key, prompt[start:end]))
        prefixes.append((end, key))
        start = end
    return prefixes


class PrefixIndex:
    """Each prefix maps to its holders, each with that backend's stamp when it last saw it."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, dict[BackendState, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._holders)

    def remember(self, ticket: Ticket, backend: BackendState) -> None:
        # Longest first, so that a prefix is never forgotten before those that extend it.
        keys = [key for _, key in reversed(ticket.prefixes)]
        for key in [ticket.session, *keys] if ticket.session else keys:
            holders = self._holders.pop(key, None)
            if holders is None or key == ticket.session:
                holders = {}
            elif holders.pop(backend, None) is None and len(holders) >= tuning.MAX_HOLDERS:
                del holders[next(iter(holders))]
            holders[backend] = backend.cache_stamp
            self._holders[key] = holders
        while len(self._holders) > tuning.MAX_PREFIXES:
            self._holders.popitem(last=False)

    def cached_bytes(self, ticket: Ticket) -> dict[BackendState, int]:
        """How much of the ticket's prompt each backend has."""
        longest: dict[BackendState, tuple[int, float]] = {}
        for end, key in ticket.prefixes:
            holders = self._holders.get(key)
            if holders is None:
                break
            for backend, stamp in holders.items():
                if longest.get(backend, (0, None))[1] == stamp or backend.holds(stamp):
                    longest[backend] = end, stamp
        cached = {backend: end for backend, (end, _) in longest.items()}
        for backend, stamp in self._holders.get(ticket.session, {}).items():
            if backend.holds(stamp):
                credit = cached.get(backend, 0) + tuning.SESSION_CREDIT_BYTES
                cached[backend] = min(credit, max(ticket.prompt_bytes // 2, cached.get(backend, 0)))
        return cached
