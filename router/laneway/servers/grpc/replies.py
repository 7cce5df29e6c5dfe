"""Writes the gateway's events as `laneway.v1` messages."""

import contextlib
from itertools import product
from typing import Annotated, Any, TypeVar

import msgspec
from google.protobuf.duration_pb2 import Duration

from laneway.core.choices import best_first, refusal_in
from laneway.core.events import Delta, Explanation, Reply, Route, TokenLogprob, vector_floats
from laneway.core.extras import Extras
from laneway.v1 import inference_pb2 as pb

R = TypeVar(
    "R", pb.GenerateUnaryResponse, pb.EmbedResponse, pb.RerankResponse, pb.TranscribeUnaryResponse
)

_Int32 = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Ranked(msgspec.Struct):
    logprob: float
    rank: _Int32 | None = None
    decoded_token: str | None = None


_TYPED: dict[str, Any] = {
    "token_ids": list[_Int32],
    "prompt_token_ids": list[_Int32],
    "prompt_logprobs": list[dict[_Int32, _Ranked] | None],
}


def fill_route(message: pb.Route, route: Route, request_id: str) -> None:
    message.backend, message.hardware, message.model = route.backend, route.hardware, route.model
    message.latency_class, message.reason = route.latency_class, route.reason
    message.request_id = request_id


def fill_output(message: pb.Delta | pb.Choice, delta: Delta) -> None:
    message.text = delta.text
    if delta.extras:
        _fill_extras(message, delta, delta.extras)
    if delta.reasoning:
        message.reasoning = delta.reasoning
    if delta.index:
        message.index = delta.index
    for call in delta.tool_calls:
        message.tool_calls.add(
            index=call.index,
            id=call.id,
            name=call.name,
            arguments_json=call.arguments,
            extras_json=_json(call.extras),
        )
    if delta.logprobs:
        message.logprobs.extend(map(_logprob, delta.logprobs))


def fill_finish(message: pb.Finish, reply: Reply) -> None:
    message.reason = reply.finish.reasons[0]
    for index, reason in enumerate(reply.finish.reasons):
        message.choices.add(index=index, reason=reason)
    if reply.finish.usage or reply.cost_dollars:
        message.cost_dollars = reply.cost_dollars
    if reply.dollars_left is not None:
        message.budget_left_dollars = reply.dollars_left
    if usage := reply.finish.usage:
        counts = message.usage
        counts.prompt_tokens, counts.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        counts.completion_tokens = usage.completion_tokens
        counts.reasoning_tokens = usage.reasoning_tokens
        counts.cache_write_tokens = usage.cache_write_tokens
        counts.cache_write_1h_tokens = usage.cache_write_1h_tokens
        counts.audio_seconds = usage.audio_seconds
    if reply.ttft_s is not None:
        _fill_duration(message.ttft, reply.ttft_s)
    _fill_duration(message.queue_time, reply.queue_s)
    _fill_duration(message.total_time, reply.total_s)


def unary_response(reply: Reply, request_id: str) -> pb.GenerateUnaryResponse:
    response = whole_response(pb.GenerateUnaryResponse(), reply, request_id)
    for choice in reply.choices:
        fill_output(response.choices.add(), choice)
    return response


def embed_response(reply: Reply, request_id: str) -> pb.EmbedResponse:
    response = whole_response(pb.EmbedResponse(), reply, request_id)
    for vector in reply.vectors:
        response.embeddings.add(values=vector_floats(vector))
    return response


def rerank_response(reply: Reply, request_id: str, top_n: int) -> pb.RerankResponse:
    response = whole_response(pb.RerankResponse(), reply, request_id)
    for index in best_first(reply.scores, top_n):
        response.results.add(index=index, relevance_score=reply.scores[index])
    return response


def explain_response(explanation: Explanation) -> pb.ExplainResponse:
    response = pb.ExplainResponse(
        latency_class=explanation.latency_class,
        class_reason=explanation.class_reason,
        backend=explanation.backend,
        reason=explanation.reason,
        model=explanation.model,
        requested_model=explanation.requested_model,
        fallbacks=explanation.fallbacks,
    )
    for candidate in explanation.candidates:
        message = response.candidates.add(
            backend=candidate.backend,
            hardware=candidate.hardware,
            reason=candidate.reason,
            cost_dollars=candidate.cost_dollars,
            cached_tokens=candidate.cached_tokens,
        )
        if candidate.predicted_ttft_s is not None:
            _fill_duration(message.predicted_ttft, candidate.predicted_ttft_s)
        if candidate.move_cost_s is not None:
            _fill_duration(message.move_cost, candidate.move_cost_s)
    return response


def whole_response(response: R, reply: Reply, request_id: str) -> R:
    fill_route(response.route, reply.route, request_id)
    fill_finish(response.finish, reply)
    return response


def _fill_duration(message: Duration, seconds: float) -> None:
    message.seconds = whole = int(seconds)
    message.nanos = int((seconds - whole) * 1e9)


def _fill_extras(message: pb.Delta | pb.Choice, delta: Delta, extras: Extras) -> None:
    """Gives what has a typed field to that, if it is of the usual shape, and the rest as JSON."""
    message.text += refusal_in(delta)
    parts = {"reply": dict(extras.reply), "choice": dict(extras.choice)}
    for part, (name, kind) in product(parts.values(), _TYPED.items()):
        with contextlib.suppress(KeyError, ValueError):
            given = msgspec.convert(part[name], kind, str_keys=True)
            getattr(message, name).extend(
                map(_prompt_logprob, given) if name == "prompt_logprobs" else given
            )
            del part[name]
    parts |= {"message": extras.message, "usage": extras.usage}
    message.extras_json = _json({name: part for name, part in parts.items() if part})


def _prompt_logprob(by_id: dict[int, _Ranked] | None) -> pb.TokenLogprob:
    """vLLM gives the prompt's own token first, and then the likeliest."""
    entries = [
        pb.TokenLogprob(
            token=each.decoded_token or "", logprob=each.logprob, token_id=token_id, rank=each.rank
        )
        for token_id, each in (by_id or {}).items()
    ]
    own, *others = entries or [pb.TokenLogprob()]
    own.top_logprobs.extend(others)
    return own


def _json(fields: dict[str, Any] | None) -> str:
    return msgspec.json.encode(fields).decode() if fields else ""


def _logprob(entry: TokenLogprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token=entry.token,
        logprob=entry.logprob,
        token_bytes=bytes(entry.bytes or ()),
        top_logprobs=map(_logprob, entry.top_logprobs),
    )
