"""Tenants' shares of one backend."""

import asyncio

from tests.support.backend import HANG, Answer, delta
from tests.support.rig import until


async def test_a_heavy_tenant_leaves_a_slot_for_one_that_has_been_there(
    serve, backend, monkeypatch
):
    for name in ("loud", "quiet"):
        monkeypatch.setenv(name, name)
    backend.pages["/props"] = Answer([b'{"total_slots": 4}'])
    tenants = [{"name": name, "api_key_env": name} for name in ("loud", "quiet")]
    rig = await serve({"name": "a", "adapter": "llamacpp", "url": backend.url}, tenants=tenants)
    assert not (await rig.ask("http", key="quiet")).error
    backend.answer(*[[delta(content="a"), HANG]] * 3)
    calls = [asyncio.create_task(rig.ask("http", key="loud")) for _ in range(6)]
    await until(lambda: backend.open_replies == 3)
    await rig.until_metric("queued_requests", 3)
    assert (await rig.ask("http", key="quiet")).text == "one two three"
    for call in calls:
        call.cancel()
