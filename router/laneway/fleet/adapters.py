"""Creates, starts, replaces, drains and closes each backend's adapter."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from laneway.adapter import Adapter, BackendSettings
from laneway.config.plugins import find_adapter
from laneway.config.schema import Config
from laneway.config.sections import files_of
from laneway.core.errors import SetupError
from laneway.core.files import MAX_SECRET_BYTES, read_bounded
from laneway.core.supervise import supervise
from laneway.fleet.backend import STARTING, Backend, is_placeholder
from laneway.fleet.registry import Fleet
from laneway.telemetry.logs import describe_crash

# An adapter that starts within this takes over from the old one with no gap.
QUICK_START_S = 0.5
DRAIN_POLL_S = 0.2
# A pool's former member is kept for longer than any request that has left it can refer to it.
FORGET_AFTER_S = 900.0

# The gateway alone reads these, so a change in them needs no new adapter.
_GATEWAYS_OWN = {"enabled", "price", "limits", "labels", "supports", "lacks", "dcgm", "timeout_s"}

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Instance:
    """One adapter, with the tasks that start it and check its health."""

    adapter: Adapter
    #: The settings and secrets that the adapter was made from. A change needs a new adapter.
    inputs: object
    is_placeholder: bool
    started: asyncio.Task[None] | None = None
    watching: asyncio.Task[None] | None = None

    def start(self) -> asyncio.Task[None]:
        self.started = self.started or asyncio.create_task(self.adapter.start())
        return self.started

    async def close(self) -> None:
        tasks = [task for task in (self.watching, self.started) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        try:
            await self.adapter.close()
        except Exception as error:
            log.error("an adapter failed to close", extra=describe_crash(error))


MakeAdapter = Callable[[BackendSettings], Adapter]


def installed_adapter(settings: BackendSettings) -> Adapter:
    return find_adapter(settings.adapter)(settings)


class Adapters:
    def __init__(self, fleet: Fleet, make_adapter: MakeAdapter) -> None:
        self._forgetting: dict[str, asyncio.TimerHandle] = {}
        self._fleet = fleet
        self._make_adapter = make_adapter
        self._current: dict[str, Instance] = {}
        self._leaving: dict[Instance, asyncio.Task[None]] = {}

    def make(self, config: Config) -> dict[str, Instance]:
        """Makes an adapter for each backend that is new or has changed. Nothing is started."""
        new = {}
        for settings in config.backends:
            inputs, current = _inputs(settings), self._current.get(settings.name)
            if not current or current.inputs != inputs:
                adapter = self._make_adapter(settings)
                new[settings.name] = Instance(adapter, inputs, is_placeholder(settings))
        return new

    async def try_starting(self, new: Mapping[str, Instance]) -> None:
        """Starts them. If one fails at once, it closes them all and raises that failure."""
        try:
            if starts := [each.start() for each in new.values() if not each.is_placeholder]:
                for start in (await asyncio.wait(starts, timeout=QUICK_START_S))[0]:
                    start.result()
        except BaseException:
            for instance in new.values():
                await instance.close()
            raise

    def install(self, config: Config, new: Mapping[str, Instance]) -> None:
        self._fleet.configure(config, {name: each.adapter for name, each in new.items()})
        for name, old in list(self._current.items()):
            backend = self._fleet.backends[name]
            if backend.removed or name in new:
                del self._current[name]
                self._leaving[old] = asyncio.create_task(self._retire(backend, old))
                if old.watching:
                    old.watching.cancel()
        self._current |= new
        for name in new.keys() & self._forgetting.keys():
            self._forgetting.pop(name).cancel()

    def watch(self, new: Mapping[str, Instance]) -> None:
        for name, instance in new.items():
            if instance.is_placeholder:
                continue
            backend = self._fleet.backends[name]
            if backend.status is None or backend.down_reason or not instance.start().done():
                backend.hold_back(STARTING)
            instance.adapter.follow_cache(
                partial(self._fleet.cache_changed, backend, instance.adapter)
            )
            instance.watching = asyncio.create_task(self._watch(backend, instance))

    async def close(self) -> None:
        for task in self._leaving.values():
            task.cancel()
        for timer in self._forgetting.values():
            timer.cancel()
        await asyncio.gather(
            *(instance.close() for instance in (*self._current.values(), *self._leaving))
        )

    async def _watch(self, backend: Backend, instance: Instance) -> None:
        try:
            await instance.start()
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else f"its adapter raised {error!r}"
            backend.hold_back(f"it could not start: {cause}")
            instance.inputs = None  # So that the next reload tries again.
            backend.probed.set()
        else:
            await supervise("health checks", backend.watch)

    async def _retire(self, backend: Backend, instance: Instance) -> None:
        await asyncio.sleep(DRAIN_POLL_S)  # A request may hold a lease that it has not yet used.
        while backend.is_using(instance.adapter):
            await asyncio.sleep(DRAIN_POLL_S)
        if backend.removed:
            backend.stop_canaries()
            log.info("backend has drained", extra={"backend": backend.name})
            if backend.settings.address() and backend.name not in self._forgetting:
                self._forget_later(backend)
        await instance.close()
        del self._leaving[instance]

    def _forget_later(self, backend: Backend) -> None:
        def forget() -> None:
            del self._forgetting[backend.name]
            if backend.is_idle:  # If not, the adapter that it is still using will be retired too.
                self._fleet.forget(backend.name)

        loop = asyncio.get_running_loop()
        self._forgetting[backend.name] = loop.call_later(FORGET_AFTER_S, forget)


def _inputs(settings: BackendSettings) -> object:
    secrets = [read_bounded(path, MAX_SECRET_BYTES) for path in files_of(settings)]
    contexts = {model: n for model, own in settings.per_model.items() if (n := own.context_tokens)}
    return settings.model_dump(exclude=_GATEWAYS_OWN), contexts, secrets
