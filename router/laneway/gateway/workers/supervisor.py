"""Keeps the workers running, passes their updates on, and serves the admin port for them all."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from laneway.admin.ledger import Spending
from laneway.admin.recent import newest_matches, newest_of_each_worker
from laneway.admin.reports import RequestReport
from laneway.cluster.update import ReplicaUpdate, decode, encode
from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.supervise import supervise
from laneway.gateway.host import cpu_limit, memory_limit_bytes
from laneway.gateway.listening import open_admin_port, reserve_ports
from laneway.gateway.reloading import check_reloadable
from laneway.gateway.siblings import Handover
from laneway.gateway.workers.process import WorkerProcess
from laneway.gateway.workers.update import Update
from laneway.servers.admin import AdminHandler
from laneway.servers.tls import Certificates, CertificateStore
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.request_log import RequestLogFile
from laneway.telemetry.snapshot import Snapshot, merged

MAX_AUTO_WORKERS, BYTES_A_WORKER = 16, 384 << 20
# A worker that dies takes this much of its counts with it.
COLLECT_EVERY_S = 2.0
ANSWER_TIMEOUT_S, HUNG_AFTER_S, START_TIMEOUT_S = 2.0, 30.0, 120.0
FIRST_RESTART_S, MAX_RESTART_S = 0.1, 30.0

log = logging.getLogger(__name__)


def worker_count(config: Config) -> int:
    if config.workers != "auto":
        return config.workers
    if config.runs_an_engine():
        return 1
    most = min(MAX_AUTO_WORKERS, math.floor(cpu_limit()), memory_limit_bytes() // BYTES_A_WORKER)
    return max(1, most)


class Supervisor:
    def __init__(self, config: Config, count: int, log_level: str) -> None:
        self.config, self.config_is_current = config, True
        self.metrics, self._began_at = Metrics(), time.monotonic()
        self.metrics.configure(config)
        self.history = History(time.monotonic, self._began_at)
        self._count, self._log_level, self._log_secret = count, log_level, os.urandom(16)
        self._certificates = CertificateStore(config.tls) if config.tls else None
        self._log_file = RequestLogFile(config.request_log) if config.request_log else None
        self._family = secrets.token_hex(4) + "-"
        self._workers: set[WorkerProcess] = set()
        self._slots: list[asyncio.Task[None]] = []
        self._has_started = self._is_stopping = False
        self._snapshot: Snapshot | None = None
        self._spent_cpu_s = 0.0
        self._energy_joules: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """If a worker cannot start, the block is cancelled and its `SetupError` is raised."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                if self._log_file:
                    stack.enter_context(self._log_file)
                self._listen, handler = reserve_ports(stack, self.config.listen), AdminHandler(self)
                admin = await open_admin_port(stack, self.config, self._certificates, handler)
                self._listen = self._listen.model_copy(update={"admin": admin})
                group = await stack.enter_async_context(asyncio.TaskGroup())
                self._slots = [group.create_task(self._keep_one()) for _ in range(self._count)]
                stack.push_async_callback(self._stop, at_once=True)
                stack.callback(
                    group.create_task(supervise("workers", self._keep_collecting)).cancel
                )
                yield
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def drain(self) -> None:
        await self._stop(at_once=False)

    async def reload(self, config: Config) -> None:
        """Has every worker apply it, or raises. The caller then reloads the last good one."""
        check_reloadable(self.config, config)
        if config.runs_an_engine():
            raise SetupError("to have the gateway run an engine, restart it with one worker")
        tls = config.tls
        certificates = await asyncio.to_thread(Certificates.read, tls) if tls else None
        told: set[WorkerProcess] = set()
        while untold := self._workers - told:  # One may be started meanwhile.
            told |= untold
            asked = (each.ask_or_kill(HUNG_AFTER_S, "reload", config) for each in untold)
            for answer in await asyncio.gather(*asked, return_exceptions=True):
                if isinstance(answer, SetupError):
                    raise answer
        self.config = config
        self.metrics.configure(config)
        if self._certificates and certificates:
            self._certificates.current = certificates

    async def reload_keys(self) -> None:
        asked = (each.ask_or_kill(HUNG_AFTER_S, "reload_keys") for each in self._workers)
        await asyncio.gather(*asked, return_exceptions=True)

    async def why_unready(self, needs_backend: bool = True) -> str:
        if self._is_stopping:
            return "the gateway is shutting down"
        waits = (each.waiting_cause for each in self._workers if each.waiting_cause)
        cause = next(waits, "no worker is serving")
        workers = self._listening() if self._has_started else []
        asked = [self._ask(each, "why_unready", needs_backend) for each in workers]
        for answer in asyncio.as_completed(asked):
            if (own := await answer) == "":
                return ""
            cause = own or cause
        return cause

    async def snapshot(self) -> Snapshot | None:
        """Collects from every worker, and returns how they stand together."""
        if updates := [each.last_update for each in await self._collect() if each.last_update]:
            self._snapshot = merged([each.snapshot for each in updates], self._spent_cpu_s)
            for view in self._snapshot.backends:
                view.energy_joules = self._energy_joules.get(view.name)
        elif self._snapshot:
            self._snapshot.backends = []  # Nothing is known of them.
        if self._snapshot:
            self._snapshot.config_is_current = self.config_is_current
            self._snapshot.workers = len(self._listening())
        return self._snapshot

    def recent_requests(self) -> list[RequestReport]:
        return newest_of_each_worker(
            [w.last_update.requests for w in self._workers if w.last_update]
        )

    async def find_requests(self, request_id: str) -> list[RequestReport]:
        """Asks one worker, which asks its siblings and the other replicas."""
        found: list[RequestReport] | None = await self._ask_any("find_requests", request_id)
        return found or []

    async def search_requests(self, text: str) -> list[RequestReport]:
        asked = (self._ask(each, "search_requests", text) for each in self._listening())
        return newest_matches(filter(None, await asyncio.gather(*asked)))

    async def spending(self) -> Spending | None:
        spending: Spending | None = await self._ask_any("spending")
        return spending

    def _listening(self) -> list[WorkerProcess]:
        return [each for each in self._workers if each.is_listening]

    async def _keep_one(self) -> None:
        delay_s = FIRST_RESTART_S
        while not self._is_stopping:
            worker, started_at = await WorkerProcess.start(), time.monotonic()
            status = await self._run(worker)
            if self._is_stopping:
                return
            if not self._has_started or (worker.error and not self._listening()):
                raise worker.error or SetupError(f"a worker ended at once, with status {status}")
            if time.monotonic() - started_at > MAX_RESTART_S:
                delay_s = FIRST_RESTART_S
            cause = str(worker.error or f"its status was {status}")
            log.error("a worker has ended", extra={"pid": worker.pid, "cause": cause})
            self.metrics.worker_restarts.inc()
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, MAX_RESTART_S)

    async def _run(self, worker: WorkerProcess) -> int:
        shared = self._count, self._listen, self._began_at, self._log_secret, self._family
        worker.channel.tell("start", self.config, self._log_level, *shared)
        if self._is_stopping:
            worker.channel.tell("stop")
        self._workers.add(worker)
        deadline = asyncio.get_running_loop().call_later(START_TIMEOUT_S, worker.kill)
        try:
            return await worker.run(
                {
                    "replica_update": partial(self._pass_on, worker),
                    "log": self._log_file.write if self._log_file else len,
                    "handover": self._get_handover,
                    "waiting": partial(self._note_waiting, worker, deadline),
                    "listening": partial(self._note_listening, worker, deadline),
                    "last_update": partial(self._add, worker),
                }
            )
        finally:
            deadline.cancel()
            self._workers.remove(worker)
            if worker.last_replica_update:  # Its siblings need not wait to notice its silence.
                name = decode(worker.last_replica_update).sender
                self._pass_on(worker, encode(ReplicaUpdate(name, 0, leaving=True)))
            if worker.last_update:
                self._spent_cpu_s += worker.last_update.snapshot.process.get("cpu_seconds_total", 0)

    def _pass_on(self, sender: WorkerProcess, replica_update: bytes) -> None:
        sender.last_replica_update = replica_update
        for worker in self._workers:
            if worker is not sender:
                worker.channel.tell("replica_update", replica_update)

    async def _get_handover(self) -> Handover | None:
        handover: Handover | None = await self._ask_any("hand_over")
        return handover

    def _note_waiting(
        self, worker: WorkerProcess, deadline: asyncio.TimerHandle, cause: str
    ) -> None:
        deadline.cancel()
        worker.waiting_cause = cause

    def _note_listening(self, worker: WorkerProcess, deadline: asyncio.TimerHandle) -> None:
        deadline.cancel()
        worker.is_listening, worker.waiting_cause = True, ""
        if len(self._listening()) == self._count and not self._has_started:
            self._has_started, fields = True, {port_name: str(at) for port_name, at in self._listen}
            log.info("listening", extra=fields | {"workers": self._count})

    def _add(self, worker: WorkerProcess, update: Update) -> None:
        worker.last_update = update
        self.metrics.add(update.metrics)
        self.history.add(update.history)
        for view in update.snapshot.backends:  # Each counts the same energy, from its own start.
            if (own := view.energy_joules) is not None:
                total = self._energy_joules.get(view.name, own)
                missed = worker.missed_joules.setdefault(view.name, total - own)
                self._energy_joules[view.name] = max(total, own + missed)

    async def _collect(self) -> list[WorkerProcess]:
        """Has each worker hand over its counts, which are added even if they come late."""
        for worker in (workers := self._listening()):
            if not worker.collecting or worker.collecting.done():
                worker.collecting = asyncio.create_task(self._collect_one(worker))
        if pending := [each.collecting for each in workers if each.collecting]:
            await asyncio.wait(pending, timeout=ANSWER_TIMEOUT_S)
        return workers

    async def _collect_one(self, worker: WorkerProcess) -> None:
        with contextlib.suppress(ConnectionError, SetupError):
            self._add(worker, await worker.ask_or_kill(HUNG_AFTER_S, "update"))

    async def _keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(COLLECT_EVERY_S)
            await self._collect()

    async def _ask(self, worker: WorkerProcess, name: str, *arguments: object) -> Any:
        with contextlib.suppress(ConnectionError, SetupError, TimeoutError):
            async with asyncio.timeout(2 * ANSWER_TIMEOUT_S):
                return await worker.channel.ask(name, *arguments)

    async def _ask_any(self, name: str, *arguments: object) -> Any:
        """Returns the first worker's answer that is not None."""
        for worker in self._listening():
            if (answer := await self._ask(worker, name, *arguments)) is not None:
                return answer
        return None

    async def _stop(self, at_once: bool) -> None:
        self._is_stopping = True
        for worker in self._workers:
            worker.channel.tell("stop", at_once)
        await asyncio.wait(self._slots, timeout=HUNG_AFTER_S if at_once else None)
        for slot in self._slots if at_once else ():
            slot.cancel()
