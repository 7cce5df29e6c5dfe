"""Tracks which tenants this process serves, for `state.tenants` to compare with the record."""

import logging
import time
from collections.abc import Iterable, Mapping

from laneway.policy.tenants import Tenants
from laneway.state.controls import KeyRow
from laneway.state.tenants import ReplicaView, TenantRow, find_changes

# An unchanged record is compared again this often, because some changes are timeouts.
RECHECK_S = 30.0

log = logging.getLogger(__name__)


class Roster:
    def __init__(self) -> None:
        self._tenants: Tenants | None = None
        self._configured: dict[str, list[str]] = {}
        self._served: dict[str, TenantRow] = {}
        self._dropped: dict[str, TenantRow] = {}
        self._spared: set[str] = set()
        self._started_at = time.time()
        self._agreed: object = None

    def follow(self, tenants: Tenants) -> None:
        """Notes each tenant that a reload has dropped, and logs any fault in a key file."""
        if tenants is self._tenants:
            return
        for problem in set(tenants.problems) - set(self._tenants.problems if self._tenants else ()):
            log.error("keys have stopped working", extra={"cause": problem})
        for name in self._served.keys() - set(tenants.names):
            key_ids = " ".join(self._configured[name])
            self._dropped[name] = self._served.pop(name)._replace(key_ids=key_ids)
        self._tenants, self._configured = tenants, {name: [] for name in tenants.names}
        for key in tenants.configured_keys():
            self._configured[key.name].append(key.key_id)

    def spare_holders_of(self, keys: Iterable[KeyRow]) -> None:
        """Protects `keys` from revocation when the gateway runs with no tenants and no admin."""
        is_trial = self._tenants and not (self._configured or self._tenants.has_admin)
        self._spared = {key.tenant for key in keys} if is_trial else set()

    def compare(self, rows: Mapping[str, TenantRow]) -> dict[str, list[str]]:
        """Starts serving each configured tenant that is not recorded as missing or removed.

        Returns the unserved names that are missing or removed, with their known key ids.
        """
        for name in self._configured.keys() - self._served.keys() - self._dropped.keys():
            if (row := rows.get(name, TenantRow(name))).is_present:
                self._served[name] = row
        doubted = (r for r in rows.values() if not (r.is_present or r.name in self._served))
        return {row.name: row.key_ids.split() for row in (*doubted, *self._dropped.values())}

    def view(self) -> ReplicaView:
        return ReplicaView(
            self._configured,
            dict(self._served),
            dict(self._dropped),
            self._started_at,
            self._spared,
        )

    def differs_from(self, rows: Mapping[str, TenantRow]) -> bool:
        """Whether the record needs a change."""
        inputs = rows, self._tenants, (now := time.time()) // RECHECK_S
        if self.is_settled and inputs == self._agreed:
            return False
        differs = any(find_changes(rows, self.view(), now))
        self._agreed = None if differs else inputs
        return differs

    def recorded(self, view: ReplicaView) -> None:
        """Forgets a view's dropped tenants, once their removal has been stored."""
        for name in view.dropped:
            self._dropped.pop(name, None)

    def add_anew(self, name: str) -> None:
        """Treats a tenant that another replica has removed as newly configured here."""
        self._served.pop(name, None)

    @property
    def is_settled(self) -> bool:
        """Whether exactly the configured tenants are served, and every removal is stored."""
        return len(self._served) == len(self._configured) and not self._dropped
