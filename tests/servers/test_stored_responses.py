"""`previous_response_id`, `item_reference`, and the store behind them."""

import sqlite3

import openai
import pytest

from tests.support.agent_apis import ask
from tests.support.backend import delta, ending, tool_piece
from tests.support.rig import HI, until

ANSWER = {"role": "assistant", "content": "one two three"}


@pytest.fixture
def entry(backend):
    return {"name": "only", "url": backend.url}


async def is_kept(rig, turn, headers=None):
    async with rig.session.get(
        f"{rig.url}/v1/responses/{turn.body['id']}", headers=headers
    ) as reply:
        return {200: True, 404: False}[reply.status]


def age(db, turn, seconds):
    older = "UPDATE linked_responses SET created_at = created_at - ? WHERE id = ?"
    db.execute(older, [seconds, turn.body["id"]])


def stored_ids(db):
    return {name for (name,) in db.execute("SELECT id FROM linked_responses")}


async def test_a_conversation_goes_on_at_once_at_another_replica(serve, backend, entry, state):
    one, other = await serve(entry, state=state), await serve(entry, state=state)
    backend.answer([delta(reasoning="Hm."), tool_piece(0, "{}", "now"), *ending("tool_calls")])
    first = await ask(one, "responses", "hi", instructions="Only for this turn.")
    result = {"type": "function_call_output", "call_id": "call_now", "output": "12:00"}
    second = await ask(other, "responses", [result], previous_response_id=first.body["id"])
    await other.openai.responses.delete(first.body["id"])
    await ask(one, "responses", "hi", stream=False, previous_response_id=second.body["id"])
    user, called, answered, *rest = backend.seen[-1].body["messages"]
    assert (user, called["reasoning"], answered["content"]) == (HI[0], "Hm.", "12:00")
    assert rest == [ANSWER, HI[0]]
    assert (await one.openai.responses.retrieve(second.body["id"])).output_text == ANSWER["content"]
    with pytest.raises(openai.NotFoundError):
        await one.openai.responses.delete(first.body["id"])


async def test_a_reference_gives_the_prompt_that_its_item_would(serve, backend, entry, state):
    rig = await serve(entry, state=state)
    items = [(await ask(rig, "responses")).body["output"][0] for _ in range(2)]
    references = [{"type": "item_reference", "id": items[0]["id"]}, {"id": items[1]["id"]}]
    for given in (items, references):
        await ask(rig, "responses", [*HI, given[0], *HI, given[1], *HI])
        assert backend.seen[-1].body["messages"] == [*HI, ANSWER, *HI, ANSWER, *HI]
    missing = await ask(rig, "responses", [*HI, {"id": "msg_\0"}])
    assert (missing.status, missing.error["param"]) == (404, "input[1].id")


async def test_another_tenant_cannot_read_follow_or_delete_it(serve, entry, monkeypatch):
    for name in "AB":
        monkeypatch.setenv(name, name)
    rig = await serve(entry, tenants=[{"name": name, "api_key_env": name} for name in "AB"])
    own, other = {"x-api-key": "A"}, {"x-api-key": "B"}
    turn = await ask(rig, "responses", headers=own)
    name = turn.body["id"]
    followed = await ask(rig, "responses", headers=other, previous_response_id=name)
    referred = await ask(rig, "responses", [{"id": turn.body["output"][0]["id"]}], headers=other)
    async with rig.session.delete(f"{rig.url}/v1/responses/{name}", headers=other) as deleted:
        assert (followed.status, referred.status, deleted.status) == (400, 404, 404)
    assert (await is_kept(rig, turn, own), await is_kept(rig, turn, other)) == (True, False)


@pytest.mark.parametrize("by", ["caller", "operator"])
async def test_nothing_is_written_if_either_says_so(serve, entry, tmp_path, by):
    rig = await serve(entry, responses={"store": by != "operator"})
    turn = await ask(rig, "responses", store=by != "caller")
    followed = await ask(rig, "responses", previous_response_id=turn.body["id"])
    assert (turn.body["store"], followed.error["param"]) == (False, "previous_response_id")
    assert not (tmp_path / "state").exists()


async def test_the_oldest_make_room_for_the_newest(serve, entry, state):
    rig = await serve(entry, state=state, responses={"storage": "30KB"})
    turns = [await ask(rig, "responses", "x" * 10_000) for _ in range(4)]
    too_large = await ask(rig, "responses", "x" * 40_000)
    assert [await is_kept(rig, turn) for turn in turns] == [False, False, True, True]
    assert (too_large.joined("text"), too_large.body["store"]) == (ANSWER["content"], False)


async def test_an_old_one_is_gone_from_the_api_and_the_disk(serve, entry, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.state.responses.PURGE_EVERY_S", 0.05)
    rig = await serve(entry, responses={"retention": "1h"})
    old, new = await ask(rig, "responses"), await ask(rig, "responses")
    db = sqlite3.connect(tmp_path / "state/laneway.db", isolation_level=None)
    age(db, old, 3601)
    assert (await is_kept(rig, old), await is_kept(rig, new)) == (False, True)
    await until(lambda: stored_ids(db) == {new.body["id"]})
    db.close()


async def test_a_reply_says_so_if_it_could_not_be_stored(serve, entry, tmp_path):
    (tmp_path / "file").touch()
    turn = await ask(await serve(entry, state=str(tmp_path / "file/state")), "responses")
    assert (turn.body["status"], turn.body["store"]) == ("completed", False)


async def test_references_cannot_make_a_request_pass_its_limit(rig, backend):
    backend.answer([delta(content="x" * 1_000_000), *ending()])
    (item,) = (await ask(rig, "responses", stream=False)).body["output"]
    turn = await ask(rig, "responses", [{"id": item["id"]}] * 40)
    assert (turn.status, turn.error["param"]) == (400, "input")
