"""One emulated device behind the OpenAI chat API, as vLLM or a provider would serve it."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from benchmarks.routers.scenarios import MODEL, PRICE
from laneway.adapter import Finish, Overloaded, RateLimit, Receiver, Request
from laneway.cli.fleet_demo.emulator import EmulatedAdapter
from laneway.cli.fleet_demo.prompts import TOKEN, read_prompt

BLOCK_TOKENS = 16
_HEAD = {"id": "chatcmpl-0", "created": 0, "model": MODEL}


class _Reply(Receiver):
    def __init__(self) -> None:
        self.headers: dict[str, str] = {}
        self.tokens = 0
        #: How many tokens came each time. Zero marks the end.
        self.bunches: asyncio.Queue[int] = asyncio.Queue()

    def text(self, text: str, tokens: int, is_reasoning: bool) -> None:
        self.tokens += tokens
        self.bunches.put_nowait(tokens)

    def rate_limits(self, limits: Sequence[RateLimit]) -> None:
        for each in limits:
            self.headers[f"x-ratelimit-limit-{each.unit}"] = f"{each.limit:.0f}"
            self.headers[f"x-ratelimit-remaining-{each.unit}"] = f"{each.remaining:.0f}"


class Server:
    def __init__(self, device: EmulatedAdapter, hosted: bool) -> None:
        #: What a provider has charged, for abandoned calls too.
        self.dollars = 0.0
        self._device, self._hosted = device, hosted
        self.app = web.Application(client_max_size=2**24)
        self.app.router.add_post("/v1/chat/completions", self._chat)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/health", self._models)
        self.app.router.add_get("/metrics", self._metrics)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        body, reply = msgspec.json.decode(await http.read()), _Reply()
        request = _request(body["messages"])
        work = asyncio.create_task(self._device.generate(request, reply))
        work.add_done_callback(lambda _: reply.bunches.put_nowait(0))
        await asyncio.sleep(0)  # The device admits or refuses a call before it first waits.
        if work.done() and isinstance(error := work.exception(), Overloaded):
            headers = reply.headers | {"retry-after": str(math.ceil(error.retry_after_s or 1))}
            refusal = {"error": {"message": str(error), "code": "rate_limit_exceeded"}}
            return web.json_response(refusal, status=429, headers=headers)
        try:
            return await (_stream(http, work, reply) if body.get("stream") else _whole(work, reply))
        finally:
            work.cancel()
            if self._hosted:
                self.dollars += read_prompt(request).prompt_tokens * PRICE["input_per_mtok"] / 1e6
                self.dollars += reply.tokens * PRICE["output_per_mtok"] / 1e6

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 131_072}
        return web.json_response({"object": "list", "data": [model]})

    async def _metrics(self, _: web.Request) -> web.Response:
        if not (load := (await self._device.probe()).load):
            raise web.HTTPNotFound
        blocks = (load.kv_tokens or 0) // BLOCK_TOKENS
        labels = f'engine="0",model_name="{MODEL}"'
        gauges = (
            ("num_requests_running", labels, load.running),
            ("num_requests_waiting", labels, load.waiting),
            ("kv_cache_usage_perc", labels, load.kv_usage),
            ("cache_config_info", f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{blocks}"', 1),
        )
        lines = (f"# TYPE vllm:{name} gauge\nvllm:{name}{{{of}}} {n}\n" for name, of, n in gauges)
        return web.Response(text="".join(lines))


def _request(messages: list[dict[str, Any]]) -> Request:
    if messages[-1]["role"] == "assistant":
        return Request(model=MODEL, messages=messages[:-1], reply_so_far=messages[-1]["content"])
    return Request(model=MODEL, messages=messages)


async def _whole(work: asyncio.Task[Finish], reply: _Reply) -> web.Response:
    usage = _usage(await work)
    message = {"role": "assistant", "content": TOKEN * reply.tokens}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    body = _HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return web.json_response(body, headers=reply.headers)


async def _stream(
    http: web.Request, work: asyncio.Task[Finish], reply: _Reply
) -> web.StreamResponse:
    response = web.StreamResponse(headers=reply.headers | {"content-type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):  # The gateway has dropped the call.
        await response.prepare(http)
        token = _event(choices=[{"index": 0, "delta": {"content": TOKEN}}])
        while count := await reply.bunches.get():
            await response.write(token * count)
        stop = _event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
        usage = _event(choices=[], usage=_usage(await work))
        await response.write_eof(stop + usage + b"data: [DONE]\n\n")
    return response


def _event(**fields: object) -> bytes:
    chunk = _HEAD | {"object": "chat.completion.chunk"} | fields
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def _usage(finish: Finish) -> dict[str, object]:
    usage = finish.usage
    assert usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
