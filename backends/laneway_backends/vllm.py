"""vLLM on GPUs or TPUs: a server that is already running, or one that Laneway launches."""

import asyncio
import contextlib
import re
import shutil
import socket
import sys
import time
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace
from pydantic import model_validator

from laneway.adapter import (
    BackendError,
    Capabilities,
    HandOver,
    Operation,
    Overloaded,
    Request,
    Section,
    SetupError,
    Status,
    TransferProtocol,
)
from laneway_backends.processes.supervisor import Supervisor
from laneway_backends.wire import nixl
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.engine import (
    ASK_AGAIN_S,
    METRICS_TIMEOUT_S,
    NEVER_SPLIT,
    PAGE_TIMEOUT_S,
    SCRAPE_AGAIN_S,
    UNSAFE_PARAMETERS,
    EngineAdapter,
    Layout,
    PrioritySettings,
    can_continue,
)
from laneway_backends.wire.failures import StatusOverride, http_failure
from laneway_backends.wire.kv_events import session_id
from laneway_backends.wire.load import MAX_RANKS, LoadMetrics
from laneway_backends.wire.urls import EngineUrl

# vLLM accepts these and ignores them.
_LACKS = UNSAFE_PARAMETERS | {"store", "best_of", "modalities", "files"}
# These would replace the prompt that was priced, or the request's id.
_LACKS |= {"prompt_embeds", "mm_payload", "features", "request_id"}
_LACKS |= {"more_than_4_stops"}
# The TPU sampler refuses a seed, and applies only temperature, top-k and top-p.
_TPU_LACKS = _LACKS | {"seed", "min_p", "logit_bias", "allowed_token_ids", "bad_words"}
_TPU_LACKS |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
_OPERATIONS = frozenset({"rerank", "generate", "transcription", "translation"})
# It has these routes only in its development mode, so one that lacks them is seldom asked again.
_STANDSTILLS = ("is_paused", "is_sleeping")


class _Publisher(msgspec.Struct):
    endpoint: str = ""
    replay_endpoint: str | None = None


class Launch(Section):
    model: str
    args: list[str] = []
    env: dict[str, str] = {}
    command: str = "vllm"

    @model_validator(mode="after")
    def _leave_the_address_to_laneway(self) -> Self:
        if any(arg.partition("=")[0] in ("--host", "--port", "--uds") for arg in self.args):
            raise ValueError("Laneway chooses the host and the port; remove them from args")
        return self


class VllmSettings(PrioritySettings):
    transfer_protocol = TransferProtocol("NIXL", NEVER_SPLIT, expires_in_s=nixl.EXPIRES_IN_S)

    hardware: str = "gpu"
    url: EngineUrl | None = None
    launch: Launch | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.url) == bool(self.launch):
            raise ValueError("a vllm backend needs either `url` or `launch`")
        return self


class VllmAdapter(EngineAdapter):
    Settings = VllmSettings
    serves_loras = knows_developer = True
    load_metrics = LoadMetrics(
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        cache_config="vllm:cache_config_info",
        prompt_tokens="vllm:prompt_tokens_total",
        cached_tokens="vllm:prompt_tokens_cached_by_source_total",
    )
    layout_route = "/kv_event_sources"
    # Only its words tell an admission cap from a faulted engine.
    status_overrides = (
        *EngineAdapter.status_overrides,
        StatusOverride(503, Overloaded, "currently busy|backlog limit"),
    )

    def __init__(self, settings: VllmSettings) -> None:
        self._lacks = _TPU_LACKS if settings.hardware == "tpu" else _LACKS
        self._send_priority = settings.send_priority
        self._supervisor: Supervisor | None = None
        self._ask_at = dict.fromkeys(_STANDSTILLS, 0.0)
        self._is_paused, self._has_role = False, bool(settings.role)
        self._cache_format, self._lacks_connector, self._format_at = "", False, 0.0
        self._pages: dict[str, bytearray] = {}
        url = settings.url or ""
        if settings.launch:
            port = _free_port()
            url = f"http://127.0.0.1:{port}/v1"
            self._supervisor = _supervisor(settings, settings.launch, port)
        super().__init__(settings, url)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities(
            lacks=self._lacks, continues=can_continue(model), operations=_OPERATIONS
        )

    async def probe(self) -> Status:
        try:
            status = await super().probe()
        except BackendError:
            self._ask_at = dict.fromkeys(_STANDSTILLS, 0.0)  # It may come back in another mode.
            self._format_at = 0.0
            raise
        self._is_paused, _ = await asyncio.gather(self._stands_still(), self._ask_cache_format())
        if self._lacks_connector and not status.warning:
            status = replace(status, warning="it has a role, and its metrics show no NixlConnector")
        return replace(status, paused=self._is_paused, cache_format=self._cache_format)

    def probed_page(self, route: str, content: bytearray) -> None:
        if self._has_role and time.monotonic() >= self._format_at:
            self._pages[route] = content

    async def _ask_cache_format(self) -> None:
        pages, self._pages = self._pages, {}
        if not ((models := pages.get("/models")) and (metrics := pages.get("/metrics"))):
            return
        self._format_at = time.monotonic() + SCRAPE_AGAIN_S
        page = await self.optional_page("/version", METRICS_TIMEOUT_S)
        with contextlib.suppress(ValueError, RecursionError):
            version = page.content if page else bytearray()
            self._cache_format = nixl.cache_format(version, models, metrics)
            self._lacks_connector = not nixl.has_connector(metrics)
            self._format_at = time.monotonic() + ASK_AGAIN_S

    async def _stands_still(self) -> bool:
        """Asks whether it is paused or asleep. It cannot answer while its weights are updated."""
        for name in (name for name, at in self._ask_at.items() if at <= time.monotonic()):
            if not (reply := await self.optional_page(f"/{name}", PAGE_TIMEOUT_S)):
                return self._is_paused
            if reply.status == 200 and re.search(rb'"%b": *true' % name.encode(), reply.content):
                return True
            if reply.status < 500 and name.encode() not in reply.content:
                self._ask_at[name] = time.monotonic() + ASK_AGAIN_S
        return False

    def read_layout(self, page: bytearray) -> Layout:
        """One node of several numbers its ranks globally here, and from 0 in a request."""
        by_rank = msgspec.json.decode(page, type=dict[int, _Publisher])
        ordered = (by_rank[rank] for rank in sorted(by_rank)[:MAX_RANKS])
        return Layout(0, [(each.endpoint, each.replay_endpoint or "") for each in ordered])

    def headers(self, request: Request) -> dict[str, str]:
        headers = super().headers(request)
        if request.rank is not None:
            headers["x-data-parallel-rank"] = str(request.rank)
        if self.subscriptions.running:
            headers["x-session-id"] = session_id(request.cache_tag)
        return headers

    def route_of(self, request: Request) -> str:
        if request.operation is Operation.GENERATE:
            return f"{self.root_path}/inference/v1/generate"
        return super().route_of(request)

    async def start(self) -> None:
        if self._supervisor:
            await self._supervisor.start(self.probe)

    async def close(self) -> None:
        await super().close()
        if self._supervisor:
            await self._supervisor.stop()

    async def prefill(self, request: Request, hand_over: HandOver) -> None:
        reply = await self.post_prefill(request, nixl.prefill_body(self.body(request)))
        hand_over(nixl.read_transfer(reply))

    async def load_lora(self, name: str, path: str) -> None:
        await self._change_loras("load", {"lora_name": name, "lora_path": path}, "already been")

    async def unload_lora(self, name: str) -> None:
        await self._change_loras("unload", {"lora_name": name}, "cannot be found")

    async def _change_loras(self, verb: str, body: dict[str, str], if_needless: str) -> None:
        reply, route = BufferedReply(), f"{self.base_path}/{verb}_lora_adapter"
        await self.endpoint.post(route, msgspec.json.encode(body), reply)
        if reply.status == 200:
            return
        self.hide_secrets(error := http_failure(reply.status, {}, bytes(reply.content)))
        detail = error.detail
        if (reply.status, detail) == (404, "Not Found"):
            raise BackendError(
                "it cannot load LoRA adapters at run time; start it with --enable-lora, and either "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 or "
                f"--lora-modules {body['lora_name']}={body.get('lora_path')}"
            )
        if if_needless not in detail:
            raise BackendError(f"it could not {verb} the adapter: {detail or error}")

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if request.reply_so_far:  # With `echo` it would send the reply so far again.
            body |= {"continue_final_message": True, "add_generation_prompt": False, "echo": False}
        # Its tool parsers expect tokens one at a time.
        if request.stream_interval > 1 and body.get("stream") and "tools" not in body:
            body.setdefault("stream_interval", request.stream_interval)
        return body

    def for_another_try(self, body: dict[str, Any]) -> dict[str, Any]:
        return nixl.without_transfer(body)

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"cache_salt": request.cache_salt} if request.cache_salt else {}
        if self._send_priority:
            fields["priority"] = -request.priority  # It runs lower numbers first.
        return fields


def _supervisor(settings: VllmSettings, launch: Launch, port: int) -> Supervisor:
    beside_python = shutil.which(launch.command, path=Path(sys.executable).parent)
    program = beside_python or shutil.which(launch.command)
    if not program:
        raise SetupError(
            f"backend {settings.name}: cannot find the program {launch.command!r}; "
            "install Laneway's `vllm` extra, or set launch.command"
        )
    command = [program, "serve", launch.model, "--host", "127.0.0.1", "--port", str(port)]
    command.append("--enable-prompt-tokens-details")  # Or it reports no cached tokens.
    env = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    env["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"  # A public URL could lead it to a private one.
    if key := settings.api_key():
        env["VLLM_API_KEY"] = key
    return Supervisor(settings.name, [*command, *launch.args], env | launch.env)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port: int = placeholder.getsockname()[1]
    return port
