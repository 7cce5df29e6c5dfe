"""An SGLang server that is already running."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from laneway.adapter import Capabilities, Message, Overloaded, Request
from laneway_backends.wire.engine import EngineAdapter, Layout, PrioritySettings, can_continue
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


class SglangSettings(PrioritySettings):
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

    def read_layout(self, page: bytearray) -> Layout:
        info = msgspec.json.decode(page, type=_ServerInfo)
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
