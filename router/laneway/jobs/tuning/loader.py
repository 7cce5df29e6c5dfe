"""Keeps each fine-tuned model loaded on the backends of its base model."""

import asyncio
import logging
import time

from laneway.core.errors import GatewayError, shorten
from laneway.core.tuned import TunedModel
from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet, down_reasons

POLL_S = 0.5
TIMEOUT_S = 120.0
# The wait for a health check to confirm a load, and the wait after a failed load.
SETTLE_S, RETRY_S = 5.0, 30.0

_UNTRIED = 0.0, ""

log = logging.getLogger(__name__)


class Loader:
    """Loads the LoRA adapters that a backend does not list, so a restarted one gets them again."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # By backend and engine name: when to try again, and why the last try failed.
        self._tries: dict[tuple[str, str], tuple[float, str]] = {}
        # Only these are ever unloaded: another gateway's models may be on the same engine.
        self._known: set[str] = set()

    async def run(self) -> None:
        """Applies one change at a time to each backend. After a failure it may be called again."""
        busy: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                now, changes = time.monotonic(), self._pending_changes()
                self._tries = {key: tried for key, tried in self._tries.items() if key in changes}
                busy = {name: task for name, task in busy.items() if not task.done()}
                for (name, engine_name), path in changes.items():
                    due_at, _ = self._tries.get((name, engine_name), _UNTRIED)
                    if now >= due_at and name not in busy:
                        backend = self._fleet.backends[name]
                        busy[name] = group.create_task(self._apply(backend, engine_name, path))
                await asyncio.sleep(POLL_S)

    def serving_status(self, model: TunedModel) -> tuple[list[str], str]:
        """Returns the backends that serve a model, and why the others do not."""
        served, problems = [], []
        for backend in (able := self._fleet.able_to_serve(model)):
            if backend.down_reason:
                problems.append(down_reasons([backend]))
            elif backend.lists(model.engine_name):
                served.append(backend.name)
            elif problem := self._tries.get((backend.name, model.engine_name), _UNTRIED)[1]:
                problems.append(f"backend {backend.name}: {problem}")
        if not able:
            problems.append(
                f"no backend of {model.base} takes LoRA adapters; add a vLLM that is started with "
                f"--enable-lora --lora-modules {model.engine_name}={model.path}"
            )
        return served, shorten("; ".join(problems), 2000)

    def unload(self, engine_name: str) -> bool:
        """Schedules a model's unloading, and returns whether no backend can still have it."""
        self._known.add(engine_name)
        return not any(
            backend.lists(engine_name) if backend.status else backend.settings.enabled
            for backend in self._fleet
            if backend.adapter.serves_loras
        )

    def _pending_changes(self) -> dict[tuple[str, str], str]:
        """Returns the path to load by backend and engine name. An empty path means unload."""
        models, changes = self._fleet.tuned.values(), {}
        wanted = {model.engine_name for model in models}
        for model in models:
            for backend in self._fleet.able_to_serve(model):
                # A lent backend is included, since it may be the only one that can serve it.
                if backend.is_sound and not backend.lists(model.engine_name):
                    changes[backend.name, model.engine_name] = model.path
        for gone in self._known - wanted:
            for backend in self._fleet:
                if backend.lists(gone) and backend.adapter.serves_loras:
                    changes[backend.name, gone] = ""
        self._known = wanted | {engine_name for _, engine_name in changes}
        return changes

    async def _apply(self, backend: Backend, engine_name: str, path: str) -> None:
        adapter, key, problem = backend.adapter, (backend.name, engine_name), ""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                if path:
                    await adapter.load_lora(engine_name, path)
                else:
                    await adapter.unload_lora(engine_name)
        except GatewayError as error:
            problem = error.cause
        except TimeoutError:
            problem = f"no answer in {TIMEOUT_S:g} s"
        except Exception as error:
            problem = f"its adapter raised {type(error).__name__}"
        if problem and problem != self._tries.get(key, _UNTRIED)[1]:
            fields = {"backend": backend.name, "adapter": engine_name, "cause": problem}
            log.warning("a fine-tuned model was not loaded or unloaded", extra=fields)
        self._tries[key] = time.monotonic() + (RETRY_S if problem else SETTLE_S), problem
