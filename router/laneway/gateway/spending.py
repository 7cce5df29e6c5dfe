"""Keeps the spending against caps in the state, so that a restart does not refill them."""

import asyncio
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from laneway.cluster.budget_sync import BudgetSync, follow_calendar
from laneway.scheduling.state.meters import Cap
from laneway.state import spending
from laneway.state.database import Database
from laneway.state.health import StorageHealth

SAVE_EVERY_S = 1.0
# Others' entries are read again from this far back, which allows for their clocks and commits.
OVERLAP_S = 60.0
# With more new caps than this, all spending is read, since a query can name only so many.
MAX_NAMED_CAPS = 500

#: By cap, the amount of each entry.
Entries = dict[str, dict[str, float]]


class SpendingKeeper:
    def __init__(self, budgets: BudgetSync, database: Database) -> None:
        self.health = StorageHealth("spending")
        self.has_read_state = False
        self._budgets, self._database = budgets, database
        #: The caps whose past spending has been read.
        self._loaded: Mapping[str, Cap] = {}
        #: All that this process had spent of each cap when it was last saved, and when that was.
        self._saved: WeakKeyDictionary[Cap, float] = WeakKeyDictionary()
        self._saved_at: WeakKeyDictionary[Cap, float] = WeakKeyDictionary()
        self._read_at = 0.0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY_S)
            await self.sync()

    async def sync(self) -> None:
        """Stores what this process has spent, and takes up what others, or earlier ones, have."""
        caps = self._budgets.caps()
        follow_calendar(caps.values(), time.monotonic(), time.time())
        async with self.health.trying():
            if caps:
                await self._load(caps)
                await self._save(caps)

    def has_caps(self) -> bool:
        return bool(self._budgets.caps())

    def known(self) -> Entries:
        """Returns all the spending that this process knows of."""
        return {
            key: {each.name: each.amount for each in self._budgets.entries(cap, time.time())}
            for key, cap in self._budgets.caps().items()
        }

    def adopt(self, entries: Entries) -> None:
        caps = self._budgets.caps()
        for key in entries.keys() & caps.keys():
            self._budgets.merge(caps[key], entries[key], time.monotonic(), time.time())

    async def _load(self, caps: Mapping[str, Cap]) -> None:
        if not self._database.exists:
            self.has_read_state = True
            return
        loaded, began_at, since = self._loaded, time.time(), self._read_at - OVERLAP_S
        new = [] if caps is loaded else [k for k, cap in caps.items() if loaded.get(k) is not cap]
        if len(new) > MAX_NAMED_CAPS:
            new, since = [], 0.0
        self.adopt(stored := await self._database.read(spending.changed_since, since, new))
        self.has_read_state = True
        if not self.health.is_up:
            await self._save_missing(caps, stored, since)
        self._loaded, self._read_at = caps, began_at

    async def _save_missing(self, caps: Mapping[str, Cap], stored: Entries, since: float) -> None:
        """Stores what peers spent during an outage, since one that has died cannot."""
        now = time.time()
        rows = [
            spending.Spent(key, name, amount, expiry)
            for key, cap in caps.items()
            for name, amount, expiry, final_at in self._budgets.entries(cap, now)
            if final_at >= since and amount > stored.get(key, {}).get(name, 0.0)
        ]
        if rows:
            await self._database.write(spending.save, sorted(rows), now)

    async def _save(self, caps: Mapping[str, Cap]) -> None:
        now = time.time()
        changed = {k: cap for k, cap in caps.items() if cap.own_spent != self._saved.get(cap, 0)}
        totals = {cap: cap.own_spent for cap in changed.values()}
        rows = [
            spending.Spent(key, entry.name, entry.amount, entry.expires_at)
            for key, cap in changed.items()
            for entry in self._budgets.entries(cap, now, only_own=True)
            # Those whose slice had ended by the last save have not changed.
            if entry.final_at >= self._saved_at.get(cap, 0) - OVERLAP_S
        ]
        if rows:
            await self._database.write(spending.save, sorted(rows), now)
        self._saved.update(totals)
        self._saved_at.update(dict.fromkeys(totals, now))
