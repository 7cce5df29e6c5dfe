"""The conformance suite's checks. None asks the model to be clever, only to be consistent."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Sequence

from laneway.adapter.conformance.subject import QUESTION, Subject, Witness, require
from laneway.adapter.interface import Status
from laneway.core.events import Delta, vector_floats

_Check = Callable[[Subject], Awaitable[None]]

#: In the order in which they run, each with the features that it needs.
CHECKS: list[tuple[tuple[str, ...], _Check]] = []

_SCHEMA = {
    "type": "object",
    "properties": {"last": {"type": "string", "enum": ["ten"]}},
    "required": ["last"],
    "additionalProperties": False,
}


def _needs(*features: str) -> Callable[[_Check], None]:
    return lambda check: CHECKS.append((features, check))


@_needs()
async def probe(subject: Subject) -> None:
    status = await subject.adapter.probe()
    require(isinstance(status, Status), "probe must return a Status")
    require(not status.models or subject.model in status.models, "it does not list the model")
    sizes = [status.slots, *status.models.values()]
    require(all(n is None or n > 0 for n in sizes), "an unknown size must be None, not 0")
    for load in filter(None, (status.load, *status.ranks)):
        require(min(load.running, load.waiting) >= 0, "its load is negative")
        require(0 <= (load.kv_usage or 0) <= 1, "kv_usage must be from 0 to 1")


@_needs("chat")
async def chat(subject: Subject) -> None:
    (choice,), finish = await subject.generate()
    require(choice.text or choice.reasoning, "the reply is empty")
    if usage := finish.usage:
        require(usage.prompt_tokens > 0 < usage.completion_tokens, "unknown usage must be None")


@_needs("chat")
async def max_tokens(subject: Subject) -> None:
    _, finish = await subject.generate(max_tokens=1)
    require(finish.reasons[0] == "length", "a reply that was cut short must end with `length`")
    require(not finish.usage or finish.usage.completion_tokens <= 1, "it overran max_tokens")


@_needs("chat")
async def concurrency(subject: Subject) -> None:
    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(subject.generate(max_tokens=8))


@_needs("chat")
async def cancellation(subject: Subject) -> None:
    await _cancel(subject, mid_reply=False)
    await _cancel(subject, mid_reply=True)
    await subject.generate(max_tokens=1)


async def _cancel(subject: Subject, mid_reply: bool) -> None:
    witness = Witness()
    call = asyncio.create_task(subject.adapter.generate(subject.request(), witness))
    call.add_done_callback(lambda _: witness.began.set())
    try:
        await (witness.began.wait() if mid_reply else asyncio.sleep(0))
    finally:
        was_running = call.cancel()
    await asyncio.wait([call])
    if not was_running:
        call.result()
    require(call.cancelled() or not was_running, "it must let CancelledError propagate")
    await witness.close()


class _Refusal(Exception):
    pass


class _Refusing(Witness):
    def deltas(self, deltas: Sequence[Delta], /) -> None:
        raise _Refusal


@_needs("chat")
async def receiver_errors(subject: Subject) -> None:
    try:
        await subject.adapter.generate(subject.request(), _Refusing())
    except _Refusal:
        return
    raise AssertionError("it must let what the receiver raises propagate")


@_needs("chat", "prompt")
async def prompt(subject: Subject) -> None:
    require((await subject.choice(prompt=QUESTION, max_tokens=8)).text, "the reply is empty")


@_needs("chat", "stop")
async def stop(subject: Subject) -> None:
    text = (await subject.choice()).text.strip()
    letter = text[len(text) // 2 :].lstrip()[:1] or "e"
    require(letter not in (await subject.choice(stop=[letter])).text, "it sent a stop string")


@_needs("chat", "n")
async def choices(subject: Subject) -> None:
    both, _ = await subject.generate(n=2, max_tokens=8, temperature=1)
    require(all(choice.text or choice.reasoning for choice in both), "a choice is empty")


@_needs("chat", "logprobs", "top_logprobs")
async def logprobs(subject: Subject) -> None:
    tokens = (await subject.choice(logprobs=True, top_logprobs=2)).logprobs
    require(tokens and len(tokens[0].top_logprobs) == 2, "it did not give two top_logprobs")


@_needs("chat", "response_format", "json_schema")
async def json_schema(subject: Subject) -> None:
    schema = {"name": "count", "schema": _SCHEMA, "strict": True}
    choice = await subject.choice(response_format={"type": "json_schema", "json_schema": schema})
    require(json.loads(choice.text) == {"last": "ten"}, "the reply does not fit the schema")


@_needs("chat", "tools", "tool_choice")
async def tools(subject: Subject) -> None:
    tool = {"type": "function", "function": {"name": "count", "parameters": _SCHEMA}}
    forced = {"type": "function", "function": {"name": "count"}}
    calls = (await subject.choice(tools=[tool], tool_choice=forced)).tool_calls
    require(calls and calls[0].name == "count", "it did not call the tool that was forced")
    require(isinstance(json.loads(calls[0].arguments), dict), "the arguments are not an object")


@_needs("chat", "continue")
async def continuation(subject: Subject) -> None:
    whole = (await subject.choice()).text
    start = whole[: len(whole) // 2].rstrip()
    require(start, "the reply is too short to be continued")
    rest = (await subject.choice(reply_so_far=start)).text
    require(rest, "it added nothing to half a reply")
    require(not rest.lstrip().startswith(start.lstrip()), "it sent the reply so far again")


@_needs("embeddings")
async def embeddings(subject: Subject) -> None:
    inputs = ["A cat sat on the mat.", "Interest rates rose by 2%."]
    first, second = map(vector_floats, await subject.embed(inputs))
    (alone,) = map(vector_floats, await subject.embed(inputs[1:]))
    require(all(map(math.isfinite, first + second)), "a vector is not finite")
    require(math.dist(alone, second) < math.dist(alone, first), "the vectors are out of order")


@_needs("embeddings", "token_inputs")
async def token_inputs(subject: Subject) -> None:
    await subject.embed([[10, 11, 12], [13]])


@_needs("embeddings", "dimensions")
async def dimensions(subject: Subject) -> None:
    (vector,) = await subject.embed([QUESTION], dimensions=32)
    require(len(vector_floats(vector)) == 32, "it ignored `dimensions`")
