"""One backend as the gateway sees it: its adapter, its models and whether it is up."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from laneway.adapter import Adapter, HandOver, Receiver, Status
from laneway.core.errors import BackendError, GatewayError, NoRoute, shorten
from laneway.core.events import Output, Tokens
from laneway.core.request import (
    Operation,
    Request,
)
from laneway.core.settings import BackendSettings
from laneway.core.tuned import is_tuned_on_engine
from laneway.fleet.breaker import Breaker
from laneway.fleet.canary import canary_requests, first_fault
from laneway.telemetry.logs import describe_crash

PROBE_TIMEOUT_S = 5.0
PROBE_INTERVAL_S = 1.0
MAX_PROBES_AN_INTERVAL = 50  # Or a thousand backends would take most of the core.
HOSTED_PROBE_INTERVAL_S = 10.0  # A provider may count probes against its request limit.
# One missed probe of a busy backend, or one lucky probe of a flapping one, changes nothing.
FAILURES_TO_GO_DOWN = 3
SUCCESSES_TO_COME_UP = 2
MAX_CAUSE_BYTES = 250
STARTING = "it is starting"
PAUSED = "it is paused or asleep"
LENT = "its GPUs are lent to fine-tuning"
DRAINED = "it is drained"
DISABLED = "it is disabled in the configuration"
_STATES = {"": "up", PAUSED: "paused", LENT: "lent", DRAINED: "draining", DISABLED: "disabled"}

_METHODS = {Operation.EMBEDDING: "embed", Operation.RERANK: "rerank", Operation.SPEECH: "speak"}
_METHODS |= dict.fromkeys((Operation.TRANSCRIPTION, Operation.TRANSLATION), "transcribe")

log = logging.getLogger(__name__)


async def probe_adapter(adapter: Adapter) -> Status | str:
    """Returns what a backend says of itself, or why it is down."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            return await adapter.probe()
    except TimeoutError:
        return f"no answer to a health check in {PROBE_TIMEOUT_S:g} s"
    except GatewayError as error:
        return error.cause
    except Exception as error:
        return f"its adapter raised {error!r}"


def is_placeholder(settings: BackendSettings) -> bool:
    """Whether a backend stands for a Kubernetes pool that has no member.

    It is never started or called, since the Service's name could lead to a terminating pod, or
    outside the cluster, to a stranger's domain.
    """
    return bool(settings.pool and settings.pool.is_kubernetes and not settings.address())


def _with_detail(error: BackendError) -> str:
    """Says why a canary failed, in the backend's words too, since no caller's can be in them."""
    return shorten(str(error), MAX_CAUSE_BYTES) if error.detail else error.cause


class Backend:
    """One backend's adapter and health.

    The backend is up while its health checks pass and at least one rank's circuit breaker is
    closed.
    """

    def __init__(
        self, settings: BackendSettings, adapter: Adapter, on_change: Callable[["Backend"], None]
    ) -> None:
        self.settings = settings
        self.name = settings.name
        self.adapter = adapter
        self.status: Status | None = None
        self.probed = asyncio.Event()
        #: How many data-parallel ranks it had when it last said so.
        self.ranks = 1
        #: By rank. One that is gone keeps its breaker, since requests may still be on it.
        self.breakers = [self._new_breaker(0)]
        self.removed = self.lent = False
        #: On the Unix clock.
        self.drained_since: float | None = None
        self._fleet_size = 1
        self._on_change = on_change
        self._holds: dict[object, Adapter] = {}
        self._unhealthy = STARTING
        self._streak = 0
        #: The configured models that it has listed at some time, by their own names.
        self._once_listed: set[str] = set()
        self._logged_reason: str | None = None

    @property
    def down_reason(self) -> str:
        """Why it is down. Empty while it is up."""
        if self.drained_since:
            return DRAINED
        if not self.settings.enabled:
            return DISABLED
        if not self._unhealthy and self.status and self.status.paused:
            return PAUSED
        return self.fault or (LENT if self.lent else "")

    @property
    def fault(self) -> str:
        """Why it cannot serve. Empty if it is healthy, even while it is given no new requests."""
        faults = self.rank_faults
        return self._unhealthy or (faults[0] if all(faults) else "")

    @property
    def rank_faults(self) -> list[str]:
        return [each.down_reason for each in self.breakers[: self.ranks]]

    @property
    def up(self) -> bool:
        return not self.down_reason

    @property
    def state(self) -> str:
        return "draining" if self.removed else _STATES.get(self.down_reason, "down")

    @property
    def dollars_per_hour(self) -> float:
        is_vacancy = self.settings.pool and not self.settings.address()
        return 0.0 if is_vacancy else self.settings.price.per_hour

    @property
    def is_sound(self) -> bool:
        """Up, or down only because it is lent or paused."""
        return self.down_reason in ("", LENT, PAUSED)

    @property
    def models(self) -> dict[str, str]:
        """The backend's own name for each public name. Empty until it is known."""
        listed = self.status.models if self.status else ()
        return self.settings.models or {n: n for n in listed if not is_tuned_on_engine(n)}

    def configure(
        self, settings: BackendSettings, adapter: Adapter | None, fleet_size: int
    ) -> None:
        """Takes up new settings. A new adapter takes all further requests."""
        if self.removed:
            self.status = None
        self.settings, self.removed, self._fleet_size = settings, False, fleet_size
        if adapter:
            self.adapter = adapter
            self.probed.clear()

    def remove(self) -> None:
        """Starts its drain. It keeps its last status, so that canaries still know its models."""
        self.removed = True
        self.probed.set()  # No check will come, so nothing may wait for one.

    def lend(self, lent: bool) -> None:
        if lent != self.lent:
            self.lent = lent
            self.note_change()

    def drain(self, since: float | None) -> None:
        """Gives it no new work, or with None, lets it have some again."""
        if since != self.drained_since:
            self.drained_since = since
            self.note_change()

    def lists(self, own_name: str) -> bool:
        return bool(self.status and own_name in self.status.models)

    @property
    def is_idle(self) -> bool:
        return not self._holds

    def is_using(self, adapter: Adapter) -> bool:
        return adapter in self._holds.values()

    def stop_canaries(self) -> None:
        for breaker in self.breakers:
            breaker.stop()

    def answer(self, request: Request, receiver: Receiver) -> Awaitable[Output]:
        return self._call(_METHODS.get(request.operation, "generate"), request, receiver)

    def prefill(self, request: Request, hand_over: HandOver) -> Awaitable[None]:
        return self._call("prefill", request, hand_over)

    def tokenize(self, request: Request) -> Awaitable[Tokens | None]:
        return self._call("tokenize", request)

    def hold_adapter(self) -> Callable[[], None]:
        """Keeps the current adapter from being closed, until the returned function is called."""
        self._holds[token := object()] = self.adapter
        return partial(self._holds.__delitem__, token)

    async def _call(self, method: str, request: Request, *arguments: object) -> Any:
        """Calls a method of the adapter, and turns an unexpected exception into `BackendError`."""
        release = self.hold_adapter()
        try:
            result = await getattr(self.adapter, method)(request, *arguments)
            if method != "tokenize":  # An API server can tokenize while its engine hangs.
                self.breakers[request.rank or 0].alive_at = time.monotonic()
            return result
        except Exception as error:
            # A failure while cleaning up must not turn a cancellation into a retry.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            if isinstance(error, NoRoute) and self._has_dropped(request.model, error):
                error.cause = f"it no longer lists the model {request.model}"
            if isinstance(error, GatewayError):
                raise
            log.error("an adapter crashed", extra={"backend": self.name, **describe_crash(error)})
            raise BackendError(f"its adapter raised {type(error).__name__}") from error
        finally:
            release()

    def _has_dropped(self, own_name: str, error: NoRoute) -> bool:
        """Whether an engine has restarted with another model, which a probe may not yet show."""
        if self.lists(own_name):
            return error.field == "model" and "owned" in self.settings.tags
        return own_name in self._once_listed

    async def watch(self) -> None:
        """Probes its adapter, which has been started, until cancelled."""
        try:
            while True:
                await self.probe()
                self.probed.set()
                await asyncio.sleep(self._probe_interval_s())
        finally:
            self.stop_canaries()

    def _probe_interval_s(self) -> float:
        """Spreads out a large fleet's probes, but for a backend whose last one failed."""
        if self.up and not self._streak and "hosted" in self.settings.tags:
            return HOSTED_PROBE_INTERVAL_S
        spacing = self._fleet_size / MAX_PROBES_AN_INTERVAL
        if self._streak or spacing <= 1:
            return PROBE_INTERVAL_S
        return PROBE_INTERVAL_S * spacing * random.uniform(0.5, 1.5)

    def hold_back(self, cause: str) -> None:
        """Marks it down because its adapter may not be called, until a probe passes."""
        self._unhealthy, self._streak, self.status = cause, 0, None
        for breaker in self.breakers:
            breaker.reset()
        self.note_change()

    async def probe(self) -> None:
        if isinstance(status := await probe_adapter(self.adapter), str):
            self._failed(status)
        else:
            await self._passed(status)

    async def _passed(self, status: Status) -> None:
        previous, self.status = self.status, status
        self._once_listed.update(filter(self.lists, self.settings.models.values()))
        if (ranks := len(status.ranks) or int(bool(status.load)) or self.ranks) != self.ranks:
            log.info("backend's ranks have changed", extra={"backend": self.name, "ranks": ranks})
            self.ranks = ranks
            self.breakers += map(self._new_breaker, range(len(self.breakers), ranks))
            for breaker in self.breakers:
                breaker.reset()
        self._streak = self._streak + 1 if self._unhealthy else 0
        if self._unhealthy and (previous is None or self._streak >= SUCCESSES_TO_COME_UP):
            absent = sorted(set(self.settings.models.values()) - set(status.models))
            if absent and status.models:
                fields = {"backend": self.name, "absent": absent, "listed": [*status.models][:20]}
                log.warning("backend does not list a configured model", extra=fields)
            self._unhealthy, self._streak = "", 0
            if "owned" in self.settings.tags:  # An engine's first request can take many seconds.
                await self._warm_up()
        self.note_change()

    async def _warm_up(self) -> None:
        """Returns once one rank has answered a canary, or all have failed to."""
        verdicts = [each.warm_up() for each in self.breakers[: self.ranks]]
        for verdict in asyncio.as_completed(verdicts):
            await verdict
            if not self.fault:
                return

    def _failed(self, cause: str) -> None:
        self._streak = 0 if self._unhealthy else self._streak + 1
        if self._unhealthy or self._streak >= FAILURES_TO_GO_DOWN:
            self._unhealthy, self._streak = cause, 0
            self.note_change()

    def note_change(self) -> None:
        if self._logged_reason != self.down_reason and self._unhealthy != STARTING:
            self._logged_reason = self.down_reason
            if self.up:
                log.info("backend is up", extra={"backend": self.name, "models": [*self.models]})
            elif self.down_reason in (PAUSED, DRAINED):
                log.info(f"backend is {self.state}", extra={"backend": self.name})
            else:
                log.warning(
                    "backend is down", extra={"backend": self.name, "cause": self.down_reason}
                )
        self._on_change(self)

    def _new_breaker(self, rank: int) -> Breaker:
        return Breaker(partial(self._canary, rank), partial(self._rank_changed, rank))

    def _rank_changed(self, rank: int) -> None:
        if self.ranks > 1 and self.up:
            cause, fields = self.breakers[rank].down_reason, {"backend": self.name, "rank": rank}
            if cause:
                log.warning("rank is down", extra=fields | {"cause": cause})
            elif self._logged_reason == "":
                log.info("rank is up", extra=fields)
        self.note_change()

    async def _canary(self, rank: int, timeout_s: float) -> str:
        """Sends a canary, and returns what went wrong, if anything.

        Another request's token is an answer too, if the canary must queue.
        """
        if (self.status and self.status.paused) or rank >= self.ranks:
            return ""
        sent_at, breaker = time.monotonic(), self.breakers[rank]
        named_rank = rank if self.ranks > 1 else None
        requests = canary_requests(self.adapter, self.settings, self.models, named_rank)
        try:
            async with asyncio.timeout(timeout_s):
                fault = await first_fault(requests, self.answer)
        except TimeoutError:
            status = await probe_adapter(self.adapter)  # It may have been paused a moment ago.
            is_excused = breaker.alive_at > sent_at or (
                isinstance(status, Status) and status.paused
            )
            return "" if is_excused else f"it hangs: no token in {timeout_s:.1f} s"
        if requests and not fault:
            breaker.alive_at = time.monotonic()
        return _with_detail(fault) if fault else ""
