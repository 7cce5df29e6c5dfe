"""An SGLang server that is already running."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from laneway.adapter import (
    BackendError,
    Capabilities,
    HandOver,
    Message,
    Overloaded,
    Request,
    Status,
    TransferProtocol,
)
from laneway_backends.wire.engine import (
    NEVER_SPLIT,
    EngineAdapter,
    Layout,
    PrioritySettings,
    can_continue,
)
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.history import with_reasoning_content
from laneway_backends.wire.kv_events import session_id
from laneway_backends.wire.load import MAX_RANKS, LoadMetrics
from laneway_backends.wire.urls import EngineUrl

# A list of what is allowed, because each release adds fields by which a caller could aim the
# engine at another host (`bootstrap_host`), load other weights (`lora_path`) or run code in it.
_HONOURS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "more_than_4_stops", "n"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"}
    | {"logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"}
    | {"response_format", "json_schema", "reasoning_effort", "images", "audio", "video"}
    | {"prompt", "prompt_list", "echo", "embeddings", "token_inputs", "dimensions"}
    | {"regex", "ebnf", "min_tokens", "ignore_eos", "stop_token_ids", "stop_regex", "no_stop_trim"}
    | {"skip_special_tokens", "continue_final_message", "separate_reasoning"}
    | {"chat_template_kwargs"}
)


_MEDIA = frozenset({"images", "audio", "video"})
# The default of --disaggregation-bootstrap-port.
BOOTSTRAP_PORT = 8998

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class _Publishers(msgspec.Struct):
    """Each rank adds its number to these ports."""

    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None


class _ServerInfo(msgspec.Struct):
    #: Whole copies of the model, and groups that each have their own attention. One of them is 1.
    dp_size: _Count
    attn_dp_size: _Count | None = None
    kv_events: _Publishers | None = None
    #: With this, a session id keeps blocks in the cache.
    enable_session_radix_cache: bool = False
    #: `prefill`, `decode` or `null`.
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    disaggregation_transfer_backend: str | None = None
    page_size: int | None = None
    kv_cache_dtype: str | None = None

    @property
    def role(self) -> str | None:
        return None if self.disaggregation_mode == "null" else self.disaggregation_mode

    @property
    def cache_format(self) -> str:
        """What a decode engine compares with its own when it first connects."""
        backend = self.disaggregation_transfer_backend
        return (
            f"SGLang with {backend}, page size {self.page_size}, cache dtype {self.kv_cache_dtype}"
        )


class SglangSettings(PrioritySettings):
    transfer_protocol = TransferProtocol("SGLang's bootstrap", NEVER_SPLIT, serves_whole=False)

    hardware: str = "gpu"
    url: EngineUrl


class SglangAdapter(EngineAdapter):
    Settings = SglangSettings
    load_metrics = LoadMetrics(
        "sglang:num_running_reqs",
        "sglang:num_queue_reqs",
        ("sglang:token_usage",),
        kv_tokens="sglang:max_total_num_tokens",
        host_tokens="sglang:hicache_host_total_tokens",
        prompt_tokens="sglang:prompt_tokens_total",
        cached_tokens="sglang:cached_tokens_total",
    )
    layout_route = "/server_info"
    health_path = "/ready"  # Its `/health` generates a token, and takes a second at least.
    status_overrides = (
        *EngineAdapter.status_overrides,
        StatusOverride(503, Overloaded, "queue is full|higher priority request|waiting timeout"),
    )

    def __init__(self, settings: SglangSettings) -> None:
        super().__init__(settings, settings.url)
        self._send_priority = settings.send_priority
        self._takes_tags = False
        self._role, self._host = (
            settings.role,
            settings.address() or urlsplit(settings.url).hostname,
        )
        self._info: _ServerInfo | None = None

    async def probe(self) -> Status:
        """An engine whose mode is not its role would refuse every request."""
        status = await super().probe()
        if self._info and (mode := self._info.role) != self._role:
            self._layout_at = 0.0
            advice = f"give it `role: {mode}`" if mode else "remove its `role`"
            raise BackendError(f"its --disaggregation-mode is {mode or 'not set'}; {advice}")
        return replace(status, cache_format=self._info.cache_format) if self._info else status

    async def prefill(self, request: Request, hand_over: HandOver) -> None:
        """Both engines are called at once, and find each other by a random number."""
        transfer = {
            "bootstrap_host": self._host,
            "bootstrap_port": (self._info and self._info.disaggregation_bootstrap_port)
            or BOOTSTRAP_PORT,
            "bootstrap_room": secrets.randbits(63),
        }
        if request.rank is not None:
            transfer["disagg_prefill_dp_rank"] = request.rank
        hand_over(transfer)
        await self.post_prefill(request, self.body(replace(request, transfer=transfer)))

    def read_layout(self, page: bytearray) -> Layout:
        self._info = info = msgspec.json.decode(page, type=_ServerInfo)
        ranks = max(info.dp_size, info.attn_dp_size or 1)
        self._takes_tags = not info.enable_session_radix_cache
        if not (ports := info.kv_events):
            return Layout(ranks)
        events, replay = ports.endpoint_port_base, ports.replay_endpoint_port_base
        sources = [
            (f"tcp://*:{events + rank}", f"tcp://*:{replay + rank}" if replay else "")
            for rank in range(ranks)
        ]
        return Layout(ranks, sources)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities(only=_HONOURS, continues=can_continue(model))

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_reasoning_content(messages)

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if body.get("top_k") == 0:
            body["top_k"] = -1
        if request.reply_so_far:
            body["continue_final_message"] = True
        if request.rank is not None:
            body["routed_dp_rank"] = request.rank
        # With a session id, a conversation that gains an image would lose its cached prefix.
        if self._takes_tags and self.subscriptions.running and not request.features & _MEDIA:
            body["session_id"] = session_id(request.cache_tag)
        return body

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"cache_salt": request.cache_salt} if request.cache_salt else {}
        if self._send_priority:
            fields["priority"] = request.priority
        return fields
