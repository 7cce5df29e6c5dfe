"""Takes backends out of use while fine-tuning has their GPUs, but leaves no model unserved."""

from collections.abc import Collection, Iterable, Iterator

from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet


class Lender:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._entries: Collection[str] = ()
        fleet.listeners.append(self._on_backend_change)

    def lend(self, entries: Collection[str]) -> None:
        """Lends out these backends and takes back all others, but keeps one per model."""
        self._entries, fleet = entries, self._fleet
        wanted = [backend for backend in fleet if backend.settings.entry.lower() in entries]
        lent = set(wanted)
        for backend in wanted:
            for servers in self._servers_of_each_model(backend):
                others = (each for each in servers if "hosted" not in each.settings.tags)
                if not any(other.is_sound and other not in lent for other in others):
                    lent.discard(backend)
                    break
        for backend in fleet.backends.values():  # One that was removed may be configured again.
            backend.lend(backend in lent)

    def _servers_of_each_model(self, backend: Backend) -> Iterator[Iterable[Backend]]:
        fleet = self._fleet
        yield from map(fleet.serving, backend.models)
        for tuned in fleet.tuned.values():
            if backend.lists(name := tuned.engine_name):
                yield (other for other in fleet.able_to_serve(tuned) if other.lists(name))

    def _on_backend_change(self, backend: Backend) -> None:
        """Decides again what to lend when a backend fails, without waiting for the store."""
        if self._entries and not backend.is_sound:
            self.lend(self._entries)
