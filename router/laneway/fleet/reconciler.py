"""Keeps the fleet's backends in step with the configuration and with each pool's members."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.fleet.adapters import Adapters, Instance, MakeAdapter
from laneway.fleet.backend import is_placeholder
from laneway.fleet.discovery import Discovery
from laneway.fleet.registry import Fleet
from laneway.telemetry.logs import describe_crash
from laneway.telemetry.observers import observe

RETRY_S = 2.0

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        config: Config,
        make_adapter: MakeAdapter,
        fleet: Fleet,
        on_change: Callable[[], None],
    ) -> None:
        """Puts the configured backends in the fleet. Nothing is started."""
        self._config = config
        self._fleet = fleet
        self._on_change = on_change
        self._adapters = Adapters(fleet, make_adapter)
        self._discovery = Discovery()
        # They are two, so that members still change while a reload waits for a new pool's.
        self._reloading, self._installing = asyncio.Lock(), asyncio.Lock()
        self._first = self._adapters.make(config)
        self._install(config, self._first)

    async def start(self) -> None:
        """Returns when each pool has been looked up once. The backends may still be starting."""
        self._adapters.watch(self._first)
        async with self._reloading:
            await self._discovery.follow(self._config.backends)
        await self._update_members()

    async def confirm_start(self) -> None:
        """Raises if one of the first backends cannot start. One added later is only down."""
        starting = [each for each in self._first.values() if not each.is_placeholder]
        await asyncio.gather(*map(_wait_for_start, starting))

    async def follow_pools(self) -> None:
        while True:
            await self._discovery.changed.wait()
            try:
                await self._update_members()
                continue
            except SetupError as error:  # A key file is missing, perhaps for a moment.
                log.warning("cannot add a pool's new members yet", extra={"cause": str(error)})
            except Exception as error:
                log.error("cannot add a pool's new members yet", extra=describe_crash(error))
            await asyncio.sleep(RETRY_S)
            self._discovery.changed.set()

    async def change(self, config: Config, apply_the_rest: Callable[[], None]) -> None:
        """Calls `apply_the_rest` in the same pass of the loop, or raises and changes nothing."""
        async with self._reloading:
            try:
                await self._discovery.follow(config.backends)
                async with self._installing:
                    new = self._adapters.make(expanded := self._discovery.expand(config))
                    await self._adapters.try_starting(new)
                    self._config = config
                    apply_the_rest()
                    self._install(expanded, new)
                    self._adapters.watch(new)
                    self._explain_empty_pools()
            finally:
                await self._discovery.keep_only(self._config.backends)

    async def close(self) -> None:
        await self._discovery.keep_only(())
        await self._adapters.close()

    async def _update_members(self) -> None:
        async with self._installing:
            self._discovery.changed.clear()
            if self._discovery.names(self._config) != [backend.name for backend in self._fleet]:
                new = self._adapters.make(expanded := self._discovery.expand(self._config))
                self._install(expanded, new)
                self._adapters.watch(new)
            self._explain_empty_pools()

    def _explain_empty_pools(self) -> None:
        """Gives each placeholder its reason for being down, in place of a health check."""
        for backend in self._fleet:
            settings = backend.settings
            if is_placeholder(settings) and (source := self._discovery.source_of(settings)):
                backend.hold_back(source.why_empty())
                backend.probed.set()

    def _install(self, expanded: Config, new: Mapping[str, Instance]) -> None:
        self._adapters.install(expanded, new)
        observe(self._on_change)


async def _wait_for_start(instance: Instance) -> None:
    await asyncio.wait([start := instance.start()])
    if not start.cancelled():
        start.result()
