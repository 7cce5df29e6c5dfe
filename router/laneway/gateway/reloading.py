"""Notices that the configuration, or a key or certificate that it names, has changed."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from laneway.config.loading import MAX_FILE_BYTES, load_config
from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.files import read_bounded
from laneway.policy.overview import describe_routing
from laneway.policy.warnings import find_warnings
from laneway.telemetry.logs import describe_crash
from laneway.telemetry.metrics import Metrics

POLL_S = 1.0

log = logging.getLogger(__name__)


class Reloadable(Protocol):
    config: Config
    config_is_current: bool
    metrics: Metrics

    async def reload(self, config: Config) -> None: ...

    async def reload_keys(self) -> None: ...


def check_reloadable(old: Config, new: Config) -> None:
    def fixed(config: Config) -> dict[str, object]:
        tls = config.tls
        keys = ("listen", "workers", "state", "coordination", "request_log", "tracing")
        return {key: getattr(config, key) for key in keys} | {
            "connection_age": config.connection_age_s,
            "tls": tls and (tls.doors, bool(tls.client_ca)),
        }

    for key, value in fixed(old).items():
        if value != fixed(new)[key]:
            raise SetupError(f"a change of `{key}` needs a restart")


def announce(config: Config) -> None:
    for line in describe_routing(config):
        log.info("routing", extra={"route": line})
    for warning in find_warnings(config):
        log.warning("configuration warning", extra={"cause": warning})


class Reloader:
    """Reloads the configuration when its files change.

    It compares contents and not times, so it also notices when Kubernetes swaps a symbolic link.
    """

    def __init__(self, path: Path) -> None:
        """Make it before the file is first loaded, so that no change can slip between."""
        self._path = path
        self._asked = asyncio.Event()
        self._tried = _fingerprint([path])
        # The files that it names. A rejected one's count too: it may lack only one of them.
        self._named: Iterable[Path] = ()

    def ask(self) -> None:
        self._asked.set()

    async def run(self, gateway: Reloadable) -> None:
        self._named = gateway.config.files()
        seen = self._tried = await self._look() | self._tried
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._asked.wait()
            before, seen = seen, await self._look()
            # A file that is being written is not the same on two looks.
            if self._asked.is_set() or before == seen != self._tried:
                self._asked.clear()
                await self._reload(gateway, seen)

    async def _reload(self, gateway: Reloadable, seen: dict[Path, bytes]) -> None:
        self._tried = seen
        try:
            config = await asyncio.to_thread(load_config, self._path)
            self._named = [*config.files(), *gateway.config.files()]
            self._tried = {path: seen.get(path, now) for path, now in (await self._look()).items()}
            await gateway.reload(config)
        except Exception as error:
            fields = (
                {"cause": str(error)} if isinstance(error, SetupError) else describe_crash(error)
            )
            log.error("configuration rejected", extra=fields)
            await gateway.reload_keys()  # A key that was revoked must not wait for a good file.
            with contextlib.suppress(Exception):  # Nor need a new certificate or a backend's key.
                await gateway.reload(gateway.config)
            gateway.config_is_current = False
            gateway.metrics.reloads.labels("rejected").inc()
        else:
            gateway.config_is_current = True
            gateway.metrics.reloads.labels("applied").inc()
            log.info("configuration reloaded")
            await asyncio.to_thread(announce, config)

    async def _look(self) -> dict[Path, bytes]:
        return await asyncio.to_thread(_fingerprint, [self._path, *self._named])


def _fingerprint(paths: Iterable[Path]) -> dict[Path, bytes]:
    digests = dict.fromkeys(paths, b"")
    for path in digests:
        with contextlib.suppress(SetupError, OSError):
            if path.is_file():  # Reading a pipe would use it up.
                digests[path] = hashlib.sha256(read_bounded(path, MAX_FILE_BYTES)).digest()
    return digests
