"""Stored responses as chains: their size, and what may and may not remove a turn."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList
from sqlalchemy import event, func, select, update

from laneway.config.storage import ResponseSettings
from laneway.state import clock, conversations
from laneway.state.conversations import StoredResponse
from laneway.state.database import Database
from laneway.state.responses import ResponseStore
from laneway.state.tables import responses
from tests.support.agent_apis import ask
from tests.support.backend import ending, tool_piece
from tests.support.process import run
from tests.support.rig import until


def name_of(number):
    return f"resp_{number:032x}"


class Chains:
    """A store whose responses are numbered, each with its number as its one input item."""

    def __init__(self, state):
        self.database = Database(state)
        self.store = ResponseStore(ResponseSettings(), self.database)

    async def add(self, number, after=None, size=1000):
        items = json.dumps([number]).encode()
        previous_id = None if after is None else name_of(after)
        stored = StoredResponse(name_of(number), previous_id, items, b"[]", b" " * size)
        return await self.store.save("t", stored)

    async def read(self, number):
        items = await self.store.items("t", name_of(number), with_output=True)
        return items and json.loads(items)

    async def rows(self):
        ids = await self.database.read(lambda db: db.scalars(select(responses.c.id)).all())
        return sorted(int(name.removeprefix("resp_"), 16) for name in ids)

    async def expire(self, *numbers):
        named = responses.c.id.in_(map(name_of, numbers))
        older = update(responses).where(named).values(created_at=1)
        await self.database.write(lambda db: db.execute(older))
        while await self.database.write(conversations.purge_some, time.time() - 3600):
            pass


@pytest.fixture
async def chains(state):
    yield (made := Chains(state))
    await made.database.close()


async def test_a_long_conversation_takes_the_room_of_its_turns(serve, backend, state):
    rig, previous = await serve({"name": "only", "url": backend.url}, state=state), None
    for turn in range(30):
        text = f"{turn} " + "x" * 2000
        previous = (await ask(rig, "responses", text, previous_response_id=previous)).body["id"]
    said = [message["content"] for message in backend.seen[-1].body["messages"][::2]]
    assert [int(text.split()[0]) for text in said] == list(range(30))
    total = select(func.sum(responses.c.bytes))
    assert await rig.gateway.jobs.database.read(lambda db: db.scalar(total)) < 30 * 3200


async def test_a_conversation_is_read_in_one_query(chains):
    for number in range(50):
        await chains.add(number, number - 1 if number else None)
    statements = []
    event.listen(chains.database.engine, "before_execute", lambda *call: statements.append(call))
    assert (await chains.read(49), len(statements)) == (list(range(50)), 1)


async def test_expired_turns_stay_until_the_last_that_follows_them_expires(chains):
    for number, after in ((1, None), (2, 1), (3, 2), (4, 1), (5, None)):
        await chains.add(number, after)
    await chains.expire(1, 2, 4)
    assert (await chains.read(3), await chains.read(2)) == ([1, 2, 3], None)
    assert await chains.rows() == [1, 2, 3, 5]
    await chains.expire(3)
    assert await chains.rows() == [5]


async def test_the_conversation_that_has_been_idle_longest_makes_room(chains):
    chains.store.settings = ResponseSettings(storage=5100)
    for number, after in ((1, None), (2, None), (3, 2), (4, 1), (5, 4), (6, None), (7, 5)):
        assert await chains.add(number, after)
    assert (await chains.rows(), await chains.read(7)) == ([1, 4, 5, 6, 7], [1, 4, 5, 7])


async def test_a_conversation_past_the_limit_is_not_stored_and_removes_nothing(chains):
    chains.store.settings = ResponseSettings(storage=5100)
    stored = [await chains.add(1), await chains.add(2), await chains.add(3, 2, size=4500)]
    assert (stored, await chains.rows()) == ([True, True, False], [1, 2])


async def test_what_one_write_cannot_evict_is_evicted_later(chains, monkeypatch):
    monkeypatch.setattr("laneway.state.conversations.ROWS_PER_STEP", 1)
    monkeypatch.setattr("laneway.state.responses.PURGE_EVERY_S", 0.01)
    chains.store.settings = ResponseSettings(storage=5100)
    for number in range(5):
        await chains.add(number, size=1000 if number < 4 else 4000)
    purging = asyncio.create_task(chains.store.keep_purging())

    async def is_within_its_limit():
        return await chains.rows() == [3, 4]

    await until(is_within_its_limit)
    purging.cancel()


async def test_a_turn_is_never_stored_without_the_one_before(chains):
    for first in range(0, 60, 2):
        await chains.add(first)
        deletion = chains.store.delete("t", name_of(first))
        is_stored, followers = await asyncio.gather(chains.add(first + 1, first), deletion)
        assert await chains.read(first + 1) == ([first, first + 1] if is_stored else None)
        assert followers == ([name_of(first + 1)] if is_stored else [])
    await chains.add(100)
    await chains.store.delete("t", name_of(100))
    assert not await chains.add(101, after=100)


@pytest.mark.parametrize("free", [-1, 500, 5000])
async def test_a_low_disk_refuses_the_new_one_and_removes_none(tmp_path, monkeypatch, free):
    chains = Chains(str(tmp_path))
    for number in range(10):
        await chains.add(number)
    with monkeypatch.context() as low:
        low.setattr("laneway.state.responses.free_bytes", lambda _: free)
        assert not await chains.add(10, size=2)
    assert await chains.add(11)
    assert await chains.rows() == [*range(10), 11]
    await chains.database.close()


async def test_deleted_text_is_erased_or_the_reply_says_why_not(rig, tmp_path):
    async def delete(turn):
        async with rig.session.delete(f"{rig.url}/v1/responses/{turn.body['id']}") as reply:
            return await reply.json()

    def is_on_disk():
        # Another process reads them, since closing a file here would drop SQLite's locks on it.
        return run("-rq", "a secret", tmp_path / "state", program="grep").returncode == 0

    first = await ask(rig, "responses", "a secret")
    second = await ask(rig, "responses", previous_response_id=first.body["id"])
    reply = await delete(first)
    assert (reply["deleted"], reply["retained_for"]) == (True, [second.body["id"]])
    assert is_on_disk()
    assert "retained_for" not in await delete(second)
    assert not is_on_disk()


async def test_store_is_true_only_if_another_replica_finds_it(
    serve, backend, tmp_path, monkeypatch
):
    entry = {"name": "only", "url": backend.url}
    one, other = await serve(entry), await serve(entry)
    await ask(one, "responses")
    with closing(sqlite3.connect(tmp_path / "state/laneway.db", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as impatient:
            impatient.setattr("laneway.state.responses.WAIT_FOR_WRITE_S", 0.05)
            late = await ask(one, "responses")
        waiting = asyncio.create_task(ask(one, "responses"))
        await until(lambda: len(backend.seen) == 3)
        db.execute("COMMIT")
    kept = await waiting
    assert (late.body["store"], kept.body["store"]) == (False, True)
    assert (await ask(other, "responses", previous_response_id=kept.body["id"])).status == 200
    refused = await ask(other, "responses", previous_response_id=late.body["id"])
    assert (refused.status, refused.error["code"], refused.error["param"]) == (
        400,
        "previous_response_not_found",
        "previous_response_id",
    )


async def test_input_items_are_paged_as_the_sdk_expects(rig, backend):
    backend.answer([tool_piece(0, "{}", "now"), *ending("tool_calls")])
    twice = [{"id": "same", "role": "assistant", "content": text} for text in "ab"]
    first = await ask(rig, "responses", [*twice, {"role": "user", "content": "c"}])
    result = {"type": "function_call_output", "call_id": "call_now", "output": "12:00"}
    name = (await ask(rig, "responses", [result], previous_response_id=first.body["id"])).body["id"]
    listing = rig.openai.responses.input_items.list
    rising = [item async for item in listing(name, order="asc", limit=1)]
    assert [item.content[0].text for item in rising[:3]] == ["a", "b", "c"]
    assert [item.type for item in rising[3:]] == ["function_call", "function_call_output"]
    assert [item async for item in listing(name, limit=2)] == rising[::-1]
    async with rig.session.get(f"{rig.url}/v1/responses/{name}/input_items") as reply:
        assert len(ResponseItemList.model_validate(await reply.json()).data) == 5
    for options, status in (({"limit": 101}, 400), ({"order": "up"}, 400), ({"after": "x"}, 404)):
        with pytest.raises(openai.APIStatusError) as failure:
            await listing(name, **options)
        assert (failure.value.status_code, [failure.value.param]) == (status, [*options])
    with pytest.raises(openai.NotFoundError):
        await listing(name_of(0))


def test_a_jump_of_the_clock_removes_nothing_until_it_has_lasted(monkeypatch):
    now = SimpleNamespace(wall=0, running=0)
    fake = SimpleNamespace(time=lambda: now.wall, monotonic=lambda: now.running)
    monkeypatch.setattr(clock, "time", fake)
    purge_time, year = clock.PurgeClock().now, 31_000_000
    for now.running, now.wall, expected in (
        (30, 31, 31),
        (60, year, 61),
        (90, 91, 91),
        (3000, year, 3001),
        (6000, year + 3000, 6001),
        (6600, year + 3600, year + 3600),
        (6630, 5, 5),
    ):
        assert purge_time() == expected
