"""A model run inside the gateway's own process, on CTranslate2's threads."""

import asyncio
import importlib.util
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from laneway.adapter import (
    Adapter,
    BackendSettings,
    Capabilities,
    Delta,
    Finish,
    Receiver,
    Request,
    SetupError,
    Status,
    Tokens,
)
from laneway_backends.processes.child import child_process

if TYPE_CHECKING:
    from laneway_backends.embedded.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_EXTRA = ("ctranslate2", "huggingface_hub", "jinja2", "safetensors", "tokenizers")
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}

log = logging.getLogger(__name__)


class LocalSettings(BackendSettings):
    """`models` maps the public name to a hub name or a folder, as it does for any backend."""

    hardware: str = "cpu"
    device: Literal["cpu", "cuda"] = "cpu"
    compute_type: str = "default"
    slots: int = Field(2, ge=1, le=64)
    threads: int | None = Field(None, ge=1, le=256)

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, given: Any) -> Any:
        return {"models": {"smol": DEFAULT_MODEL}} | given

    @model_validator(mode="after")
    def _has_one_model(self) -> "LocalSettings":
        if len(set(self.models.values())) != 1:
            raise ValueError("a local backend runs one model; add a backend for each")
        return self


class LocalAdapter(Adapter):
    Settings = LocalSettings

    def __init__(self, settings: LocalSettings) -> None:
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise SetupError(
                f"backend {settings.name}: the embedded engine is not installed; "
                "install Laneway with its `local` extra, as in: pip install '.[local]'"
            )
        self._settings = settings
        self._model = next(iter(settings.models.values()))
        self._workers = ThreadPoolExecutor(settings.slots, f"laneway-{settings.name}")

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities(
            only=frozenset(
                {"prompt", "temperature", "top_p", "top_k", "repetition_penalty"}
                | {"stop", "more_than_4_stops"}
            ),
            continues=True,
        )

    async def start(self) -> None:
        log.info("loading", extra={"backend": self._settings.name, "model": self._model})
        command = [sys.executable, "-P", "-m", "laneway_backends.embedded.prepare", self._model]
        async with child_process(command, _QUIET, asyncio.subprocess.PIPE) as process:
            output = (await process.communicate())[0].decode().strip()
        try:
            if process.returncode:
                raise ValueError(output or f"preparing it ended with status {process.returncode}")
            loop = asyncio.get_running_loop()
            self._engine = await loop.run_in_executor(self._workers, self._load, Path(output))
        except Exception as error:
            raise SetupError(
                f"backend {self._settings.name}: cannot load the model: {error}"
            ) from None

    async def probe(self) -> Status:
        return Status(models={self._model: self._engine.context_tokens}, slots=self._settings.slots)

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        """Streams a reply. Cancelling stops it at the next token, but not during a prefill."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        texts: asyncio.Queue[str] = asyncio.Queue()

        def emit(text: str) -> None:
            if not cancelled.is_set():
                loop.call_soon_threadsafe(texts.put_nowait, text)

        work = loop.run_in_executor(self._workers, self._engine.generate, request, emit, cancelled)
        work.add_done_callback(lambda _: texts.put_nowait(""))
        try:
            while text := await texts.get():
                receiver.deltas([Delta(text)])
            return work.result()
        finally:
            cancelled.set()
            work.cancel()

    async def tokenize(self, request: Request) -> Tokens | None:
        ids = await asyncio.to_thread(self._engine.token_ids, request)
        return Tokens(len(ids), ids)

    async def close(self) -> None:
        await asyncio.to_thread(self._workers.shutdown, cancel_futures=True)

    def _load(self, folder: Path) -> "Engine":
        from laneway_backends.embedded.engine import Engine  # `laneway check` needs no extra.

        settings = self._settings
        threads = settings.threads or max(1, min(8, (os.cpu_count() or 1) // settings.slots))
        return Engine(folder, settings.device, settings.compute_type, settings.slots, threads)
