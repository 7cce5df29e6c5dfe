"""Stores the admin's changes to keys and drains, and applies those made on any replica."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from laneway.admin.roster import Roster
from laneway.cluster.queries import Queries
from laneway.core.errors import Conflict, InvalidRequest, NotFound, quote
from laneway.core.limits import Limits
from laneway.core.section import did_you_mean
from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet
from laneway.policy.tenants import ISSUED_PREFIX, IssuedKey, IssuedKeys, stored_hash
from laneway.serving.permits import Permits
from laneway.serving.tenant_budgets import TenantBudgets, key_account
from laneway.state import controls
from laneway.state.controls import KeyRow
from laneway.state.database import Database
from laneway.state.health import StorageHealth
from laneway.state.tenants import Change, TenantRow
from laneway.telemetry.logs import AUDIT

READ_EVERY_S = 1.0
# After this time, every replica has read a drain and reported the requests that it still has.
SETTLED_AFTER_S = 2.5
MAX_NAME_CHARS = 200

_TOPIC = "read controls"
_NOTHING = controls.Stored(-1, [], {}, {})

audit = logging.getLogger(AUDIT)


class BackendStanding(NamedTuple):
    name: str
    hardware: str
    state: str
    reason: str
    open_sequences: int


class Controls:
    def __init__(
        self,
        database: Database,
        issued: IssuedKeys,
        permits: Permits,
        budgets: TenantBudgets,
        fleet: Fleet,
        queries: Queries,
    ) -> None:
        self.health = StorageHealth("keys and drains")
        self._database, self._issued, self._permits, self._fleet = database, issued, permits, fleet
        self._queries, queries.handlers[_TOPIC] = queries, lambda _: self.refresh()
        self._stored, self._roster, self._budgets = _NOTHING, Roster(), budgets
        #: The inputs from which the current keys and drains were computed.
        self._in_effect: object = None
        self._reading = asyncio.Lock()
        self._empty: set[str] = set()

    @property
    def known(self) -> controls.Stored | None:
        """The stored controls, or None until they come from the state or a sibling worker."""
        return None if self._issued.by_hash is None else self._stored

    def adopt(self, stored: controls.Stored) -> None:
        """Adopts a sibling worker's controls, unless this worker has read the state itself."""
        if self.known is None:
            self._stored = stored
            self._roster.follow(self._permits.tenants)
            self._put_in_effect()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(READ_EVERY_S)
            await self.refresh()
            self._log_emptied()

    async def refresh(self) -> None:
        """Applies any stored change. While the state is unreachable, the last values stay."""
        self._follow_tenants()
        tenants = self._permits.tenants
        if self.known and self._roster.is_settled and not (tenants.has_admin or tenants.names):
            return
        async with self.health.trying():
            await self._settle()

    async def create_key(
        self,
        tenant: str,
        name: str,
        lifetime_s: float | None,
        limits: Mapping[str, float],
        peer: str,
    ) -> tuple[KeyRow, str]:
        """Returns a new key and its secret."""
        self._check_tenant(tenant)
        if len(name) > MAX_NAME_CHARS or not name.isprintable():
            cause = f"a key's name must be one line, of at most {MAX_NAME_CHARS} characters"
            raise InvalidRequest(cause, field="name")
        if lifetime_s is not None and lifetime_s <= 0:
            raise InvalidRequest("a key's lifetime must be above 0", field="lifetime")
        own_limits = _checked(limits).model_dump_json(exclude_none=True) if limits else None
        if (await self._read()).tenants.get(tenant, TenantRow(tenant)).removed:
            self._roster.add_anew(tenant)
        await self._settle()  # Adding a tenant anew revokes all of its keys.
        secret, now = ISSUED_PREFIX + secrets.token_hex(24), time.time()
        ends_at = None if lifetime_s is None else now + lifetime_s
        key_id = f"key-{secrets.token_hex(6)}"
        key = KeyRow(key_id, tenant, name, stored_hash(secret), now, False, ends_at, own_limits)
        await self._database.write(controls.add_key, key)
        await self._changed("key created", peer, key=key.id, tenant=tenant, lifetime_s=lifetime_s)
        return key, secret

    async def keys(self, tenant: str) -> list[KeyRow]:
        keys = [key for key in (await self._read()).keys if tenant in ("", key.tenant)]
        if tenant and not keys:
            self._check_tenant(tenant)
        return keys

    async def revoke_key(self, key_id: str, delay_s: float, peer: str) -> KeyRow:
        if any(each.key_id == key_id for each in self._permits.tenants.configured_keys()):
            raise Conflict(
                "that key is set in the configuration, a file or a variable; remove it there",
                field="id",
            )
        if key_id.startswith(ISSUED_PREFIX) or not key_id.isprintable():
            raise InvalidRequest("give the key's id, as listed, and not the key", field="id")
        key = await self._database.write(controls.end_key, key_id, time.time(), max(0, delay_s))
        await self._changed("key revoked", peer, key=key.id, tenant=key.tenant, delay_s=delay_s)
        return key

    def backends(self, name: str = "") -> list[BackendStanding]:
        if name:
            return list(map(self._standing, self._named(name)))
        known = {each.lower() for b in self._fleet for each in (b.name, b.settings.entry)}
        gone = sorted(self._stored.drains.keys() - known)
        return [
            *map(self._standing, self._fleet),
            *(BackendStanding(each, "", "drained", "it has left the fleet", 0) for each in gone),
        ]

    async def drain(self, name: str, peer: str) -> list[BackendStanding]:
        self._named(name)
        await self._database.write(controls.drain, name.lower(), time.time())
        await self._changed("backend drained", peer, backend=name)
        return self.backends(name)

    async def resume(self, name: str, peer: str) -> list[BackendStanding]:
        drains = (await self._read()).drains
        named = self._named(name, must_exist=name.lower() not in drains)
        for pool in {each.settings.entry.lower() for each in named} - {name.lower()}:
            if pool in drains:
                raise Conflict(f"the backend's whole pool is drained; resume {pool}", field="name")
        for each in {name.lower(), *(each.name.lower() for each in named)} & drains.keys():
            await self._database.write(controls.resume, each, time.time())
        await self._changed("backend resumed", peer, backend=name)
        return list(map(self._standing, named))

    async def _changed(self, message: str, peer: str, **fields: object) -> None:
        audit.info(message, extra=fields | {"peer": peer})
        await asyncio.gather(self.refresh(), self._queries.ask(_TOPIC))

    async def _settle(self) -> None:
        """Reads the state until it is known whether each new tenant takes a removed one's name."""
        await self._read()
        while not self._roster.is_settled:
            await asyncio.sleep(READ_EVERY_S / 10)
            await self._read()

    async def _read(self) -> controls.Stored:
        async with self._reading:
            self._follow_tenants()
            if exists := self._database.exists:
                await self._load()
            self._roster.spare_holders_of(self._stored.keys)
            view = self._roster.view()
            if exists and self._roster.differs_from(self._stored.tenants):
                _log_changes(await self._database.write(controls.record_tenants, view))
                await self._load()
            self._roster.recorded(view)
            self._put_in_effect()
            return self._stored

    async def _load(self) -> None:
        read, revision = controls.read_if_changed, self._stored.revision
        changed = await self._database.read_apart("controls", read, revision)
        self._stored = changed or self._stored
        self._put_in_effect()

    def _follow_tenants(self) -> None:
        self._roster.follow(self._permits.tenants)
        if self.known:
            self._put_in_effect()

    def _put_in_effect(self) -> None:
        stored, has_admin = self._stored, self._permits.tenants.has_admin
        self._issued.former_tenants = former = self._roster.compare(stored.tenants)
        if self._in_effect == (inputs := (stored, has_admin, former)):
            return
        self._in_effect = inputs
        if not has_admin:  # Stored keys and drains are ignored, since no admin could undo them.
            stored = _NOTHING
        # A key that has ended keeps its budget, since its jobs go on.
        limited = {key_account(k.tenant, k.id): k.limits for k in stored.keys if k.limits}
        self._budgets.limit_keys({name: _limits(text) for name, text in limited.items()})
        self._issued.by_hash = {
            key.hash: IssuedKey(
                key.id,
                key.tenant,
                key.ends_at or math.inf,
                key_account(key.tenant, key.id) if key.limits else "",
            )
            for key in stored.keys
            if not (key.revoked or key.tenant in former)
        }
        self._fleet.set_drained(stored.drains)

    def _check_tenant(self, tenant: str) -> None:
        if tenant not in (names := self._permits.tenants.names):
            raise NotFound(
                f"no tenant {quote(tenant)}; {did_you_mean(tenant[:80], names)}", field="tenant"
            )

    def _named(self, name: str, must_exist: bool = True) -> list[Backend]:
        named = [
            b for b in self._fleet if name.lower() in (b.name.lower(), b.settings.entry.lower())
        ]
        if must_exist and not named:
            hint = did_you_mean(name[:80], {each.settings.entry for each in self._fleet})
            raise NotFound(f"no backend {quote(name)}; {hint}", field="name")
        return named

    def _standing(self, backend: Backend) -> BackendStanding:
        state = backend.state
        count = self._fleet.scheduler.backends[backend.name].sequences
        reason = backend.down_reason if state == "down" else ""
        if state in ("up", "draining") and self._queries.unheard:
            reason = "another replica cannot be heard, and may still be using the backend"
        elif state == "draining" and not count and (since := backend.drained_since):
            has_peers = self._queries.peers or "://" in self._database.state
            is_settled = not has_peers or time.time() - since > SETTLED_AFTER_S
            state = "drained" if is_settled else state
        return BackendStanding(backend.name, backend.settings.hardware, state, reason, count)

    def _log_emptied(self) -> None:
        draining = (self._standing(each) for each in self._fleet if each.drained_since)
        empty = {each.name for each in draining if each.state == "drained"}
        for name in empty - self._empty:
            audit.info("a drained backend is empty", extra={"backend": name})
        self._empty = empty


_limits = lru_cache(1024)(Limits.model_validate_json)


def _checked(limits: Mapping[str, float]) -> Limits:
    try:
        return Limits.model_validate(dict(limits))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"the limit {quote(str(fault['loc'][0]))}: {fault['msg']}"
        raise InvalidRequest(cause, field="limits") from None


def _log_changes(changes: list[Change]) -> None:
    for row, event, moved_to in changes:
        if event:
            moved = {"old_data_moved_to": moved_to} if moved_to else {}
            audit.info(f"tenant {event}", extra={"tenant": row.name} | moved)
