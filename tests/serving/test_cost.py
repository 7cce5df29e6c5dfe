"""Ceilings on the Python calls that a request and a token cost. Lower them when you can.

Each figure is the least of several tries, since a background task may run during any one.
"""

import asyncio
import logging

import pytest

from laneway.client import GenerateRequest
from tests.support.backend import delta, ending
from tests.support.calls import counted_calls, files_entered, listing
from tests.support.rig import HI

TRIES = 20
#: For each API, its path and its fields.
HTTP_APIS = {
    "chat": ("/v1/chat/completions", {"messages": HI}),
    "responses": ("/v1/responses", {"input": HI, "store": False}),
    "messages": ("/v1/messages", {"messages": HI, "max_tokens": 100}),
}
#: For each API, the calls and the files of a streamed request, and the calls of one more token.
CEILINGS = {
    "chat": (435, 84, 9),
    "responses": (570, 93, 9),
    "messages": (525, 91, 9),
    "grpc": (440, 80, 11),
}


@pytest.fixture
async def rig(serve, backend):
    """No target is ever in doubt, so a busy machine leads to the same decisions."""
    classes = {"interactive": {"ttft": "10m", "tpot": "5m"}}
    return await serve({"name": "only", "url": backend.url}, classes=classes)


async def pieces(rig, api):
    """Yields what a streamed reply brings, as it comes."""
    if api == "grpc":
        async for response in rig.grpc.generate(GenerateRequest(model="m", messages=HI)):
            yield response.delta.text
        return
    path, fields = HTTP_APIS[api]
    body = {"model": "m", "stream": True} | fields
    async with rig.session.post(rig.url + path, json=body) as reply:
        async for piece in reply.content.iter_any():
            yield piece.decode()


@pytest.mark.parametrize("api", CEILINGS)
async def test_a_streamed_request_stays_under_its_ceiling(rig, backend, api, caplog):
    caplog.set_level(logging.INFO, "laneway")
    backend.default = [b"".join([delta(content="~"), *ending(completion=1)])]
    tries = []
    for _ in range(TRIES):
        with counted_calls() as calls:
            assert "~" in "".join([piece async for piece in pieces(rig, api)])
            while rig.gateway.permits.slots.used:
                await asyncio.sleep(0)
            rig.gateway.observers.flush()
        tries.append(calls)
    calls, (most_calls, most_files, _) = min(tries, key=lambda each: each.total()), CEILINGS[api]
    print(f"{api}: {calls.total()} calls in {len(files_entered(calls))} files")
    assert calls.total() <= most_calls, listing(calls)
    assert len(files_entered(calls)) <= most_files, listing(calls)


@pytest.mark.parametrize("api", CEILINGS)
async def test_a_relayed_token_stays_under_its_ceiling(rig, backend, api):
    turns = [asyncio.Event() for _ in range(TRIES)]
    later = [step for turn in turns for step in (turn, delta(content="~"))]
    backend.answer([delta(content="~"), *later, last := asyncio.Event(), *ending()])
    reply, tries = pieces(rig, api), []
    for turn in (None, *turns):
        with counted_calls() as calls:
            turn and turn.set()
            while "~" not in await anext(reply):
                pass
        tries.append(calls)
    last.set()
    assert [piece async for piece in reply]
    calls = min(tries, key=lambda each: each.total())
    assert 0 < calls.total() <= CEILINGS[api][2], listing(calls)
