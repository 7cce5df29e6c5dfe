"""Follows the members of each pool, by DNS or in Kubernetes, and makes each of them a backend."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import urlsplit

from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.pools import Member, Service, service_in
from laneway.core.settings import BackendSettings
from laneway.core.supervise import supervise
from laneway.fleet.dns import DnsName
from laneway.fleet.source import Source

#: The longest that a start or a reload waits for a new pool's members.
FIRST_TRY_S = 6.0

#: A name in DNS, or a Service. Entries that have the same one share a source.
_Origin = str | Service


class Discovery:
    def __init__(self) -> None:
        #: Set whenever a source has news. Its reader clears it.
        self.changed = asyncio.Event()
        self._sources: dict[_Origin, Source] = {}
        self._tasks: dict[_Origin, asyncio.Task[None]] = {}

    async def follow(self, entries: Iterable[BackendSettings]) -> None:
        """Starts to follow the pools that are new, and returns when each has been tried once."""
        new = []
        for entry in entries:
            if entry.pool and (origin := _origin(entry)) not in self._sources:
                try:
                    new.append(source := await _make_source(origin, self.changed.set))
                except SetupError as error:
                    raise SetupError(f"backend {entry.name}: {error}") from None
                self._sources[origin] = source
                self._tasks[origin] = asyncio.create_task(supervise("discovery", source.run))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_TRY_S):
                for source in new:
                    await source.tried.wait()

    async def keep_only(self, entries: Iterable[BackendSettings]) -> None:
        """Stops following every pool but these."""
        stopped = []
        for origin in self._sources.keys() - {_origin(entry) for entry in entries if entry.pool}:
            del self._sources[origin]
            stopped.append(task := self._tasks.pop(origin))
            task.cancel()
        await asyncio.gather(*stopped, return_exceptions=True)

    def source_of(self, entry: BackendSettings) -> Source | None:
        return self._sources.get(_origin(entry)) if entry.pool else None

    def expand(self, config: Config) -> Config:
        """Returns the configuration with each pool replaced by its members.

        An empty pool stays as one backend that is down, so that requests can wait for it.
        """
        backends = [_backend(entry, member) for entry, member in self._places(config)]
        return config.model_copy(update={"backends": backends})

    def names(self, config: Config) -> list[str]:
        """Those of the backends that `expand` would give."""
        return [at.name_in(entry.name) if at else entry.name for entry, at in self._places(config)]

    def _places(self, config: Config) -> Iterator[tuple[BackendSettings, Member | None]]:
        for entry in config.backends:
            if (source := self.source_of(entry)) and source.members:
                yield from ((entry, member) for member in source.members)
            else:
                yield entry, None


async def sample_pods(config: Config) -> tuple[list[BackendSettings], list[tuple[bool, str]]]:
    """Returns the backends for a check to probe, with one pod in place of each Kubernetes pool.

    With them comes a line about each such pool, and whether that line is good news.
    """
    backends, findings, discovery = [], [], Discovery()
    for entry in config.backends:
        if not (entry.pool and entry.pool.is_kubernetes):
            backends.append(entry)
            continue
        try:
            await discovery.follow([entry])
            source = discovery.source_of(entry)
            assert source
            if source.fault or not source.members:
                raise SetupError(f"backend {entry.name}: {source.why_empty()}")
            pods = f"{len(source.members)} ready pod{'s' * (len(source.members) > 1)}"
            findings.append((True, f"backend {entry.name}: {source.name} has {pods}"))
            backends.append(_backend(entry, source.members[0]))
        except SetupError as error:
            findings.append((False, str(error)))
        finally:
            await discovery.keep_only(())
    return backends, findings


def _origin(entry: BackendSettings) -> _Origin:
    url = getattr(entry, "url", "")
    service = service_in(url) if entry.pool and entry.pool.is_kubernetes else None
    return service or urlsplit(url).hostname or ""


async def _make_source(origin: _Origin, on_change: Callable[[], None]) -> Source:
    if isinstance(origin, str):
        return DnsName(origin, on_change)
    return await asyncio.to_thread(_make_watch, origin, on_change)  # Its import takes a while.


def _make_watch(service: Service, on_change: Callable[[], None]) -> Source:
    try:
        from laneway.fleet.kubernetes.watch import ServiceWatch
    except ImportError:
        raise SetupError("`pool: kubernetes` needs Laneway's `kubernetes` extra") from None
    return ServiceWatch(service, on_change)


def _backend(entry: BackendSettings, member: Member | None) -> BackendSettings:
    if not member:
        return entry
    changes: dict[str, object] = {"name": member.name_in(entry.name)}
    if member.port:
        url = urlsplit(getattr(entry, "url", ""))
        changes["url"] = url._replace(netloc=f"{url.hostname}:{member.port}").geturl()
    if entry.dcgm:
        url, host = urlsplit(entry.dcgm.url), member.host()
        at = url._replace(netloc=f"{host}:{url.port}" if url.port else host).geturl()
        changes["dcgm"] = entry.dcgm.model_copy(update={"url": at})
    return entry.model_copy(update=changes)
