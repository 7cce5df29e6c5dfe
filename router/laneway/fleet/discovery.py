"""Finds the members of each pool by DNS, and makes each of them a backend."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from laneway.config.schema import Config
from laneway.core.settings import BackendSettings

TIMEOUT_S = 5.0
#: An address stays a member until this many answers in a row have left it out.
ABSENCES = 3
MAX_MEMBERS = 4096

_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}

log = logging.getLogger(__name__)


class Discovery:
    def __init__(self) -> None:
        # By host: each member's address, and how many answers in a row have left it out.
        self._members: dict[str, dict[str, int]] = {}
        self._failing: set[str] = set()

    def expand(self, config: Config) -> Config:
        """A pool with no member stays as it is: a backend that is down, for which work can wait."""
        backends = [_member(entry, at) if at else entry for entry, at in self._places(config)]
        return config.model_copy(update={"backends": backends})

    def names(self, config: Config) -> list[str]:
        """Those of the backends that `expand` would give."""
        return [f"{entry.name}@{at}" if at else entry.name for entry, at in self._places(config)]

    async def look(self, *configs: Config) -> None:
        hosts = {_host(entry) for config in configs for entry in config.backends if entry.pool}
        self._members = {host: self._members.get(host, {}) for host in hosts}
        await asyncio.gather(*map(self._look_up, hosts))

    def _places(self, config: Config) -> Iterator[tuple[BackendSettings, str]]:
        for entry in config.backends:
            addresses = sorted(self._members.get(_host(entry), ())) if entry.pool else ()
            yield from ((entry, address) for address in addresses or [""])

    async def _look_up(self, host: str) -> None:
        """A failure removes nobody, since the name server's trouble is not the pool's."""
        try:
            found = await resolve(host)
        except (OSError, UnicodeError) as error:  # The latter is for a malformed name.
            if host not in self._failing:
                cause = f"{host}: {str(error) or 'no answer'}"
                log.warning("a pool's name does not resolve", extra={"cause": cause})
            self._failing.add(host)
            return
        self._failing.discard(host)
        absent = {old: times + 1 for old, times in self._members[host].items() if old not in found}
        kept = {address: times for address, times in absent.items() if times < ABSENCES}
        self._members[host] = kept | dict.fromkeys(sorted(found)[:MAX_MEMBERS], 0)


async def resolve(host: str) -> set[str]:
    """A server may have both kinds of address, so IPv6 is used only if there is no IPv4."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(TIMEOUT_S):
            answers = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:  # A headless Service with no ready pod.
            return set()
        raise
    addresses = {str(answer[4][0]) for answer in answers}
    return {address for address in addresses if ":" not in address} or addresses


def _host(entry: BackendSettings) -> str:
    return urlsplit(getattr(entry, "url", "")).hostname or ""


def _member(entry: BackendSettings, address: str) -> BackendSettings:
    changes: dict[str, object] = {"name": f"{entry.name}@{address}"}
    if entry.dcgm:
        url, host = urlsplit(entry.dcgm.url), f"[{address}]" if ":" in address else address
        at = url._replace(netloc=f"{host}:{url.port}" if url.port else host).geturl()
        changes["dcgm"] = entry.dcgm.model_copy(update={"url": at})
    return entry.model_copy(update=changes)
