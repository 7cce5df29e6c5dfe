"""Short-lived credentials: when they are fetched, and who waits for them.

A vendor's library fetches them, and may block for as long as it likes. So it runs in a thread.
"""

import asyncio
import contextlib
import logging
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import time
from typing import ClassVar, NamedTuple

from laneway.adapter import SetupError, Unreachable

# They are renewed this long before they expire, or halfway through a shorter life.
RENEW_AHEAD_S = 300.0
# A call waits no longer than this, which is within the 5 s of a health check. The fetch goes on.
WAIT_S = 4.0
# After a fetch that failed or was of no use, there is no other for this long.
PAUSE_S = 5.0
FETCH_TIMEOUT_S = 15.0

# A library's message may quote a secret, so only its kind and a standard code are repeated.
_CODE = re.compile(
    r"AADSTS\d+|\binvalid_(grant|client|scope|request|target)\b|\bunauthorized_client\b"
    r"|\b(AccessDenied|ExpiredToken|InvalidIdentityToken|InvalidClientTokenId)\b"
)

log = logging.getLogger(__name__)


class Grant(NamedTuple):
    """What one fetch obtained."""

    #: Returns the headers that authenticate a call, given its method, URL, headers and body.
    sign: Callable[[str, str, Mapping[str, str], bytes], Mapping[str, str]]
    expires_at: float
    #: What no error may repeat.
    secrets: Sequence[str]


class Credentials(ABC):
    """Keeps one `Grant` fresh for all of a backend's calls. Its probes do so while it is idle."""

    #: Whose they are, and what an operator should check if they cannot be had.
    vendor: ClassVar[str]
    advice: ClassVar[str]
    #: The library's loggers. They are silenced, since some of their lines hold secrets.
    loggers: ClassVar[Sequence[str]]

    def __init__(self) -> None:
        self.latest: Grant | None = None
        self._expires_at = self._renew_at = self._paused_until = 0.0
        self._fetching: asyncio.Future[None] | None = None
        self._failure = ""
        for name in self.loggers:
            logging.getLogger(name).setLevel(logging.CRITICAL)

    @abstractmethod
    def fetch(self, was_refused: bool) -> Grant:
        """Asks the vendor's library, in a thread. After a refusal, no cached answer will do."""

    async def grant(self) -> Grant:
        """Returns at once while the latest is valid, and otherwise waits for a fetch or raises."""
        now = time()
        if now >= max(self._renew_at, self._paused_until) and not self._fetching:
            self._fetching = (loop := asyncio.get_running_loop()).create_future()
            was_refused = not self._expires_at
            threading.Thread(target=self._run, args=(loop, was_refused), daemon=True).start()
        if now >= self._expires_at and self._fetching:
            done, _ = await asyncio.wait([self._fetching], timeout=WAIT_S)
            if not done:
                raise Unreachable(f"no {self.vendor} credentials in {WAIT_S:g} s; {self.advice}")
        if self.latest and not (self._failure and now >= self._expires_at):
            return self.latest
        raise Unreachable(self._failure)

    def replace(self, refused: Grant) -> bool:
        """Gives up a grant that a server refused. Returns whether there may be a better one."""
        if refused is self.latest:
            if time() < self._paused_until:
                return False
            self._expires_at = self._renew_at = 0.0
        return True

    def pause(self) -> None:
        """Notes that a new grant was refused too, so that not every call fetches another."""
        self._paused_until = time() + PAUSE_S

    def _run(self, loop: asyncio.AbstractEventLoop, was_refused: bool) -> None:
        outcome: Grant | str
        try:
            outcome = self.fetch(was_refused)
            if not all(each.isascii() and each.isprintable() for each in outcome.secrets):
                raise SetupError("they have characters that a header cannot hold")
        except SetupError as error:
            outcome = f"no {self.vendor} credentials: {error}"
        except Exception as error:
            kind = code[0] if (code := _CODE.search(str(error))) else type(error).__name__
            outcome = f"no {self.vendor} credentials ({kind}); {self.advice}"
        with contextlib.suppress(RuntimeError):  # The gateway has stopped meanwhile.
            loop.call_soon_threadsafe(self._fetched, outcome)

    def _fetched(self, outcome: Grant | str) -> None:
        now = time()
        if isinstance(outcome, Grant):
            self.latest, self._failure, self._expires_at = outcome, "", outcome.expires_at
            self._renew_at = self._expires_at - min(RENEW_AHEAD_S, (self._expires_at - now) / 2)
        else:
            if now < self._expires_at and not self._failure:  # No call will report it yet.
                log.warning("a renewal failed: %s", outcome)
            self._failure = outcome
            self.pause()
        if fetching := self._fetching:
            self._fetching = None
            fetching.set_result(None)


@contextlib.contextmanager
def needing_extra(extra: str, backend: str) -> Iterator[None]:
    """Turns the failed import of a vendor's library into advice."""
    try:
        yield
    except ImportError:
        cause = f"its credentials need the extra `{extra}`: pip install 'laneway[{extra}]'"
        raise SetupError(f"backend {backend}: {cause}") from None
