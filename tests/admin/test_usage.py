import csv
import io

import pytest

from laneway.core.errors import StorageError
from laneway.state import usage
from laneway.state.database import Database
from tests.support.backend import failure
from tests.support.rig import until

PRICE = {"input_per_mtok": 1e6, "output_per_mtok": 2e6}
DAY_S = 86_400


async def test_it_agrees_with_the_metrics_over_replicas_and_restarts(company, backend, state):
    entry = {"name": "gpu", "url": backend.url, "price": PRICE}
    first, second = await company(entry, state=state), await company(entry, state=state)
    backend.answer(failure(400))
    for rig, key in [(first, "a"), (first, "a"), (first, "b"), (second, "a"), (second, "wrong")]:
        await rig.ask("grpc", key=key)
    names = {"requests": "tenant_requests_total", "dollars": "tenant_spend_dollars_total"}
    counted = {
        k: sum([await r.metric(v, tenant="a") for r in (first, second)]) for k, v in names.items()
    }
    await first.stop()
    await second.stop()
    a, b = await (await company(entry, state=state)).run.json("usage", "--by", "tenant")
    assert a.items() >= (counted | {"tenant": "a", "errors": 1, "prompt_tokens": 14}).items()
    assert (b["requests"], b["completion_tokens"], b["dollars"]) == (1, 3, 13)


async def test_a_tenant_sees_only_itself(company):
    rig = await company()
    for key in "ab":
        await rig.ask("http", key=key)
    (row,) = await rig.run.json("usage", "--by", "tenant,class", "--by", "backend", key="b")
    assert (row["tenant"], row["class"], row["backend"]) == ("b", "interactive", "gpu")
    assert "total" in await rig.run("usage", "--by", "tenant,key,model,day,hour")
    assert await rig.run.json("usage", "--until", "2020-01") == []


async def test_no_cell_is_a_formula(company, fake):
    rig = await company({"name": "gpu", "url": (await fake("=1+1")).url})
    await rig.ask("http", key="a", model="=1+1")
    (row,) = csv.DictReader(io.StringIO(await rig.run("usage", "--by", "model", "--csv")))
    assert (row["model"], row["requests"]) == ("'=1+1", "1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--by", "tenants"], "did you mean 'tenant'"),
        (["--since", "last week"], "is not a time"),
        (["--since", "1h", "--until", "2d"], "the period is empty"),
    ],
)
async def test_a_bad_question_gets_its_cause(company, words, cause):
    assert cause in await (await company()).run("usage", *words, status=1)


async def test_usage_waits_out_a_failing_store_and_is_added_once(company, monkeypatch):
    rig, write = await company(), Database.write

    async def commit_and_fail(*arguments):
        await write(*arguments)
        raise StorageError("the answer was lost")

    with monkeypatch.context() as broken:
        broken.setattr(Database, "write", commit_and_fail)
        broken.setattr("laneway.admin.ledger.MAX_WAITING_ROWS", 1)
        await rig.ask("http", key="a")
        await rig.until_metric("admin_storage_up", 0)
        assert [(await rig.ask("http", key=key)).error for key in "ab"] == ["", ""]
        assert await rig.metric("usage_dropped_rows_total") > 0
    await rig.until_metric("admin_storage_up", 1)
    assert [(row["tenant"], row["requests"]) for row in await rig.run.json("usage")] == [("a", 2)]


async def test_hourly_prices_are_counted_once_and_shared_by_use(state):
    database, prices = Database(state), {"used": 1.0, "idle": 0.5}
    rows = {
        (24 + hour, "used", tenant, "", "m", "batch", ""): [1, 0, 0, 0, 0, 0.0, seconds]
        for hour, tenant, seconds in [(1, "a", 30.0), (20, "b", 10.0)]
    }
    for writer, own, since in [("x", rows, DAY_S), ("y", {}, 1.5 * DAY_S)]:
        await database.write(usage.add, usage.Batch(writer, 1, own, prices, since, 2.5 * DAY_S))

    async def costs(since, until, *by):
        return {
            k: v[-1] for k, v in (await database.read(usage.report, since, until, by, None)).items()
        }

    assert await costs(DAY_S, 2 * DAY_S, "tenant") == {("",): 12, ("a",): 18, ("b",): 6}
    assert await costs(DAY_S / 2, 3 * DAY_S, "backend") == {("idle",): 18, ("used",): 36}
    assert await costs(DAY_S, 1.25 * DAY_S, "backend") == {("idle",): 3, ("used",): 18}
    assert (await costs(DAY_S, 1.5 * DAY_S, "tenant", "hour"))["a", "1970-01-02T01:00Z"] == 18
    await database.write(usage.purge, 2 * DAY_S)
    assert await costs(0, 2 * DAY_S, "tenant") == {}
    await database.close()


async def test_with_no_admin_nothing_is_stored_or_shown(company, tmp_path):
    rig = await company(admin=None)
    await rig.ask("http", key="a")
    await until(lambda: not rig.gateway.permits.slots.used)
    for words in (["usage"], ["keys", "list"], ["backends", "drain", "gpu"], ["why", "x"]):
        assert "no `admin`" in await rig.run(*words, key="a", status=1)
    await rig.stop()
    assert not (tmp_path / "state").exists()
