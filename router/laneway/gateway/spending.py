"""Keeps the spending against caps in the state, so that a restart does not refill them."""

import asyncio
import time
from weakref import WeakKeyDictionary, WeakSet

from laneway.replicas.budget_sync import BudgetSync
from laneway.scheduling.meters import Cap
from laneway.state import spending
from laneway.state.database import Database
from laneway.state.health import StorageHealth

SAVE_EVERY_S = 1.0
# Others' entries are read again from this far back, which allows for their clocks and commits.
OVERLAP_S = 60.0


class SpendingKeeper:
    def __init__(self, budgets: BudgetSync, database: Database) -> None:
        self.health = StorageHealth("spending")
        self._budgets, self._database = budgets, database
        self._loaded: WeakSet[Cap] = WeakSet()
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
        async with self.health.trying():
            if caps := self._budgets.caps():
                await self._load(caps)
                await self._save(caps)

    async def _load(self, caps: dict[str, Cap]) -> None:
        if self._database.exists:
            knows_all, began_at = all(cap in self._loaded for cap in caps.values()), time.time()
            since = self._read_at - OVERLAP_S if knows_all else 0.0
            stored = await self._database.read(spending.changed_since, since)
            for key in stored.keys() & caps.keys():
                self._budgets.merge(caps[key], stored[key], time.monotonic(), time.time())
            self._loaded.update(caps.values())
            self._read_at = began_at

    async def _save(self, caps: dict[str, Cap]) -> None:
        now = time.time()
        changed = {k: cap for k, cap in caps.items() if cap.own_spent != self._saved.get(cap, 0)}
        totals = {cap: cap.own_spent for cap in changed.values()}
        rows = [
            spending.Spent(key, *entry)
            for key, cap in changed.items()
            for entry in self._budgets.own_entries(cap, now)
            # Those whose slice had ended by the last save have not changed.
            if entry[2] - cap.window_s >= self._saved_at.get(cap, 0) - OVERLAP_S
        ]
        if rows:
            await self._database.write(spending.save, rows, now)
        self._saved.update(totals)
        self._saved_at.update(dict.fromkeys(totals, now))
