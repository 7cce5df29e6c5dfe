"""llama.cpp's `llama-server`, already running, with one model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from laneway.adapter import (
    BackendSettings,
    Capabilities,
    InvalidRequest,
    Message,
    Operation,
    Ranking,
    Receiver,
    Request,
    Status,
    Tokens,
)
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.engine import PAGE_TIMEOUT_S, EngineAdapter
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.history import with_reasoning_content
from laneway_backends.wire.load import LoadMetrics
from laneway_backends.wire.urls import EngineUrl

# A list of what is allowed, because it has names of its own for the gateway's fields (`n_predict`,
# `n_cmpl`) and lets a caller take another's slot (`id_slot`). `n` and lists of prompts are left
# out: it refuses more choices than it has slots, and reports usage for each choice alone.
_HONOURS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "more_than_4_stops"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"}
    | {"logprobs", "top_logprobs", "response_format", "json_schema", "reasoning_effort"}
    | {"prompt", "embeddings", "token_inputs"}
    | {"grammar", "ignore_eos", "chat_template_kwargs", "typical_p", "top_n_sigma"}
    | {"repeat_penalty", "repeat_last_n", "mirostat", "mirostat_tau", "mirostat_eta"}
    | {"dry_multiplier", "dry_base", "dry_allowed_length", "xtc_probability", "xtc_threshold"}
)
# It answers 500 to these.
_CALLERS_FAULTS = (
    "too large to process|Jinja Exception|requires --jinja|is not supported|not support"
    "|Failed to (load|download|parse) (image|audio|video|messages|tools|tool call arguments)"
)
_BERT_ENDS = ("</s>", "[SEP]")


class _Prompt(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Properties(msgspec.Struct):
    total_slots: int | None = None
    eos_token: str | None = None
    modalities: dict[str, Any] = {}
    chat_template_caps: dict[str, Any] = {}

    def capabilities(self) -> Capabilities:
        features = set(_HONOURS)
        if self.chat_template_caps.get("supports_tools", True):  # If not, it ignores tools.
            features |= {"tools", "tool_choice", "parallel_tool_calls"}
        if self.modalities.get("vision"):
            features.add("images")
        if self.modalities.get("audio"):
            features.add("audio")
        if self.modalities.get("video"):
            features.add("video")
        return Capabilities(
            only=frozenset(features), continues=True, operations=frozenset({"rerank"})
        )


class LlamaCppSettings(BackendSettings):
    hardware: str = "cpu"
    url: EngineUrl
    #: Whether tenants may read each other's cached prompts, since it cannot keep them apart.
    share_prompt_cache: bool = False


class LlamaCppAdapter(EngineAdapter):
    Settings = LlamaCppSettings
    load_metrics = LoadMetrics(
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
        ("llamacpp:kv_cache_usage_ratio",),
    )
    status_overrides = (
        *EngineAdapter.status_overrides,
        StatusOverride(500, InvalidRequest, _CALLERS_FAULTS),
    )
    prefills = True

    def __init__(self, settings: LlamaCppSettings) -> None:
        super().__init__(settings, settings.url)
        self._shares_prompt_cache = settings.share_prompt_cache
        self._properties = _Properties()
        self._capabilities = self._properties.capabilities()
        self._scores_are_logits = False
        self._models: Mapping[str, int | None] | None = None

    def capabilities(self, model: str) -> Capabilities:
        return self._capabilities

    async def probe(self) -> Status:
        status = await super().probe()
        if status.models != self._models:  # Capabilities may change only with these.
            self._read_properties(await self.endpoint.get(f"{self.root_path}/props"))
            self._models, self._capabilities = status.models, self._properties.capabilities()
            self._scores_are_logits = self._properties.eos_token in _BERT_ENDS
        elif reply := await self.optional_page("/props", PAGE_TIMEOUT_S):
            self._read_properties(reply)
        return replace(status, slots=self._properties.total_slots or None)

    def _read_properties(self, reply: BufferedReply) -> None:
        try:
            self._properties = msgspec.json.decode(reply.content, type=_Properties)
        except ValueError:  # A proxy may pass only the OpenAI routes.
            self._properties = _Properties()

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        """Gives scores from 0 to 1, as vLLM does. Its own are logits, but for Qwen3's."""
        ranking = await super().rerank(request, receiver)
        self._scores_are_logits |= not all(0 <= score <= 1 for score in ranking.scores)
        if not self._scores_are_logits:
            return ranking
        return replace(ranking, scores=[_sigmoid(score) for score in ranking.scores])

    async def tokenize(self, request: Request) -> Tokens | None:
        text = request.prompt
        if request.messages:
            rendered = await self.ask("/apply-template", self.prompt_fields(request), _Prompt)
            text = rendered.prompt if rendered else None
        body = {"content": text, "add_special": True}
        found = await self.ask("/tokenize", body, _Tokens) if text else None
        return Tokens(len(found.tokens), found.tokens) if found else None

    def streams(self, request: Request) -> bool:
        return super().streams(request) and not request.features >= {"logprobs", "tools"}

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_reasoning_content(messages)

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if "repetition_penalty" in body:
            body.setdefault("repeat_penalty", body.pop("repetition_penalty"))
        if body.get("top_k") == -1:
            body["top_k"] = 0
        if "logprobs" in body:  # It takes 0 to mean none at all, and nothing to mean 20.
            count = "top_logprobs" if request.operation is Operation.CHAT else "logprobs"
            body[count] = body.get(count) or 1
        if isinstance(choice := body.get("tool_choice"), dict):
            body |= {"tools": _named_tool(body["tools"], choice), "tool_choice": "required"}
        if request.reply_so_far:  # These overrule `--no-prefill-assistant`.
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        is_shared = request.among_tenants and not self._shares_prompt_cache
        return {"cache_prompt": False} if is_shared else {}


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))  # A larger power overflows.


def _named_tool(tools: list[dict[str, Any]], choice: dict[str, Any]) -> list[dict[str, Any]]:
    """Forces a tool by offering it alone, since the server ignores a choice by name."""
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    named = [tool for tool in tools if name and (tool.get("function") or {}).get("name") == name]
    if not named:
        raise InvalidRequest("tool_choice must name one of the tools", field="tool_choice")
    return named
