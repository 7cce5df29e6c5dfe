"""Writes the gateway's events as `laneway.v1` messages."""

from datetime import timedelta
from typing import Any

from laneway.core.events import Delta, Explanation, Reply, Route, TokenLogprob, vector_floats
from laneway.v1 import inference_pb2 as pb


def route_message(route: Route, request_id: str) -> pb.Route:
    return pb.Route(
        backend=route.backend,
        hardware=route.hardware,
        latency_class=route.latency_class,
        reason=route.reason,
        request_id=request_id,
        model=route.model,
    )


def fill_output(message: pb.Delta | pb.Choice, delta: Delta) -> None:
    message.text = delta.text
    if delta.reasoning:
        message.reasoning = delta.reasoning
    if delta.index:
        message.index = delta.index
    for call in delta.tool_calls:
        message.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments_json=call.arguments
        )
    if delta.logprobs:
        message.logprobs.extend(map(_logprob, delta.logprobs))


def finish_message(reply: Reply) -> pb.Finish:
    optional: dict[str, Any] = {}
    if reply.finish.usage or reply.cost_dollars:
        optional["cost_dollars"] = reply.cost_dollars
    if usage := reply.finish.usage:
        optional["usage"] = pb.Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        )
    if reply.ttft_s is not None:
        optional["ttft"] = timedelta(seconds=reply.ttft_s)
    optional["queue_time"] = timedelta(seconds=reply.queue_s)
    optional["total_time"] = timedelta(seconds=reply.total_s)
    return pb.Finish(
        reason=reply.finish.reasons[0],
        choices=[
            pb.ChoiceFinish(index=n, reason=why) for n, why in enumerate(reply.finish.reasons)
        ],
        **optional,
    )


def unary_response(reply: Reply, request_id: str) -> pb.GenerateUnaryResponse:
    response = pb.GenerateUnaryResponse(
        route=route_message(reply.route, request_id), finish=finish_message(reply)
    )
    for choice in reply.choices:
        fill_output(response.choices.add(), choice)
    return response


def embed_response(reply: Reply, request_id: str) -> pb.EmbedResponse:
    response = pb.EmbedResponse(
        route=route_message(reply.route, request_id), finish=finish_message(reply)
    )
    for vector in reply.vectors:
        response.embeddings.add(values=vector_floats(vector))
    return response


def explain_response(explanation: Explanation) -> pb.ExplainResponse:
    response = pb.ExplainResponse(
        latency_class=explanation.latency_class,
        class_reason=explanation.class_reason,
        backend=explanation.backend,
        reason=explanation.reason,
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
            message.predicted_ttft.FromTimedelta(timedelta(seconds=candidate.predicted_ttft_s))
        if candidate.move_cost_s is not None:
            message.move_cost.FromTimedelta(timedelta(seconds=candidate.move_cost_s))
    return response


def _logprob(entry: TokenLogprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token=entry.token,
        logprob=entry.logprob,
        token_bytes=bytes(entry.bytes or ()),
        top_logprobs=map(_logprob, entry.top_logprobs),
    )
