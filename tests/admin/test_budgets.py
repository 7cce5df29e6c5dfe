"""Monthly caps, the limits of one key, usage by end user, and what replies say of their cost."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from laneway.client import AsyncClient, GenerateRequest
from laneway.cluster.budget_sync import BudgetSync, follow_calendar
from laneway.config.tenants import Tenant
from laneway.core.limits import Limits
from laneway.gateway.spending import SpendingKeeper
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.budget import Amount
from laneway.serving.tenant_budgets import TenantBudgets
from laneway.state.clock import purge_time
from laneway.state.database import Database
from tests.support.admin import ADMIN, Commands
from tests.support.backend import delta, ending
from tests.support.jobs import ended, numbered, submit
from tests.support.rig import HI, until


@pytest.fixture
def start(serve, backend, monkeypatch):
    """Each reply costs a dollar, and with a `max_tokens` of 1, so does its reservation."""
    monkeypatch.setenv("admin", "admin")
    monkeypatch.setenv("t", "t")
    backend.default = [delta(content="a"), *ending(completion=1)]
    price = {"input_per_mtok": 0, "output_per_mtok": 1e6}

    def start(limits=None, entry=None, **keys):
        tenants = [{"name": "t", "api_key_env": "t", "limits": limits or {}}]
        entry = {"name": "only", "url": backend.url} | (entry or {"price": price})
        return serve(entry, tenants=tenants, admin=ADMIN, **keys)

    return start


async def new_key(rig, *limits):
    flags = [word for limit in limits for word in ("--limit", limit)]
    return (await Commands(rig.address).json("keys", "create", "--tenant", "t", *flags))["key"]


def unix(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("spent_at", "ends_at"),
    [
        ("2026-12-31T23:59:58", "2027-01-01"),
        ("2028-02-01T00:00:00", "2028-03-01"),
        ("2027-01-01T00:00:00", "2027-02-01"),
    ],
)
@pytest.mark.parametrize("is_told_first", [True, False])
def test_a_monthly_cap_refills_when_the_month_ends(spent_at, ends_at, is_told_first):
    def replica():
        (budgets := TenantBudgets()).configure([Tenant(name="t", limits={"dollars_per_month": 5})])
        sync = BudgetSync(Scheduler(), budgets)
        return budgets.budgets["t"], sync, *sync.caps().values()

    (budget, sync, cap), (other, other_sync, other_cap) = replica(), replica()
    unix_now, left_s = unix(spent_at), unix(ends_at) - unix(spent_at)
    if is_told_first:
        follow_calendar([cap], 100, unix_now)
    budget.spend(0, 4, 100)
    follow_calendar([cap], 100, unix_now)
    entries = {each.name: each.amount for each in sync.entries(cap, unix_now)}
    other_sync.merge(other_cap, entries, 100, unix_now)
    for each in (budget, other):
        assert each.wait_s(Amount(most_dollars=2), 100) == left_s
        assert [each.dollars_left(100 + left_s + more) for more in (-1, 0)] == [1, 5]
    assert not sync.entries(cap, unix(ends_at))


async def test_a_monthly_cap_outlasts_a_restart_and_says_when_it_lifts(start, state, monkeypatch):
    offset_s, real = unix("2026-03-29") - time.time(), time.time
    monkeypatch.setattr(time, "time", lambda: real() + offset_s)
    # Otherwise later tests would see the true time as a jump forward, and would purge nothing.
    monkeypatch.setattr(purge_time.__self__, "__dict__", dict(vars(purge_time.__self__)))
    for served in (True, True, False):
        rig = await start({"dollars_per_month": 2}, state=state)
        result = await rig.ask("http", key="t", max_tokens=1)
        assert (not result.error) == served
        left = await rig.metric("tenant_cap_left_ratio", limit="dollars_per_month")
        await rig.stop()
    assert (
        result.message == "the tenant's dollars_per_month of 2 is used up; there is room in 3 days"
    )
    assert (left, result.retry_after_s) == (0, pytest.approx(3 * 86_400, abs=60))


async def test_a_refusal_tells_of_a_reservation_that_does_not_fit(start):
    rig = await start({"dollars_per_day": 10})
    assert not (await rig.ask("http", key="t", max_tokens=1)).error
    assert (await rig.ask("http", key="t", max_tokens=10)).message.startswith(
        "the tenant's dollars_per_day has 9 left, too little to reserve 10 for this request"
    )


async def test_a_refusal_names_no_max_tokens_that_the_caller_did_not_send(start):
    rig = await start({"dollars_per_day": 4096})
    assert not (await rig.ask("http", key="t", max_tokens=1)).error
    assert "for this request and a 4,096-token reply" in (await rig.ask("http", key="t")).message


async def test_replies_tell_their_cost_and_what_is_left(start):
    rig, headers = await start({"dollars_per_day": 10.5}), {"x-api-key": "t"}
    async with rig.post(headers=headers, max_tokens=1) as reply:
        assert reply.headers["x-laneway-cost"] == "1"
        assert reply.headers["x-laneway-budget-left"] == "9.5"
    async with rig.post(headers=headers, max_tokens=1, stream=True) as reply:
        assert reply.headers["x-laneway-budget-left"] == "9.5"
        assert ": x-laneway-cost: 1\n\n: x-laneway-budget-left: 8.5\n" in await reply.text()
    for path, fields in [
        ("/v1/chat/completions", {"max_tokens": 1}),
        ("/v1/messages", {"max_tokens": 1}),
        ("/v1/responses", {"max_output_tokens": 1, "input": "hi", "messages": None}),
    ]:
        async with rig.post(path, headers, **fields) as reply:
            assert (await reply.json())["usage"]["cost"] == 1
    async with AsyncClient(rig.address, api_key="t") as client:
        reply = await client.generate_unary(GenerateRequest(model="m", messages=HI, max_tokens=1))
    assert (reply.finish.cost_dollars, reply.finish.budget_left_dollars) == (1, 4.5)


async def test_a_keys_limits_hold_beside_its_tenants_and_outlast_a_restart(start, state, protocol):
    async def refusal(key):
        return (await rig.ask(protocol, key=key, max_tokens=1)).message.partition(" of ")[0]

    rig = await start({"dollars_per_day": 3}, state=state)
    small = await new_key(rig, "dollars_per_day=1")
    large = await new_key(rig, "dollars_per_day=100", "requests_per_minute=600")
    assert await refusal(small) == ""
    await rig.stop()
    rig = await start({"dollars_per_day": 3}, state=state)
    assert await refusal(small) == "the key's dollars_per_day"
    assert [await refusal(key) for key in (large, "t")] == ["", ""]
    assert await refusal(large) == "the tenant's dollars_per_day"
    assert "dollars_per_day=100 requests_per_minute=600" in await Commands(rig.address)(
        "keys", "list"
    )


async def test_a_key_follows_its_tenants_limits_through_reloads(start):
    rig = await start()
    key, config = await new_key(rig, "dollars_per_day=2"), rig.gateway.config
    assert not (await rig.ask("http", key=key, max_tokens=1)).error
    tenant = Tenant(name="t", api_key_env="t", limits={"dollars_per_day": 0})
    await rig.gateway.reload(config.model_copy(update={"tenants": [tenant]}))
    assert "the tenant's" in (await rig.ask("http", key=key, max_tokens=1)).message
    await rig.gateway.reload(config)
    assert not (await rig.ask("http", key=key, max_tokens=1)).error
    assert "the key's" in (await rig.ask("http", key=key, max_tokens=1)).message


async def test_a_new_key_has_only_its_own_past_spending_read(state, monkeypatch):
    monkeypatch.setattr("laneway.gateway.spending.OVERLAP_S", 0)
    limits = {f"t {number}": Limits(dollars_per_month=5) for number in range(3)}
    database, read = Database(state), []

    async def keeper(accounts):
        (budgets := TenantBudgets()).limit_keys({name: limits[name] for name in accounts})
        await (made := SpendingKeeper(BudgetSync(Scheduler(), budgets), database)).sync()
        return budgets, made

    budgets, first = await keeper(limits)
    for budget in budgets.budgets.values():
        budget.spend(0, 1, time.monotonic())
    await first.sync()
    budgets, second = await keeper(["t 0", "t 1"])
    adopt = second.adopt
    monkeypatch.setattr(second, "adopt", lambda entries: read.extend(entries) or adopt(entries))
    await second.sync()
    budgets.limit_keys(limits)
    await second.sync()
    await database.close()
    assert [key.split(":")[1] for key in read] == ["t 2"]
    assert list(map(budgets.dollars_left, limits)) == [4, 4, 4]


async def test_a_keys_rate_does_not_replace_its_tenants(start):
    rig = await start({"requests_per_minute": 1})
    key = await new_key(rig, "requests_per_minute=100")
    assert not (await rig.ask("http", key=key, max_tokens=1)).error
    assert "the tenant's requests_per_minute" in (await rig.ask("http", key=key)).message


async def test_a_job_spends_its_keys_budget_and_holds_up_no_other(start, backend, tmp_path):
    rig = await start()
    async with (
        AsyncClient(rig.address, api_key=await new_key(rig, "dollars_per_day=2")) as limited,
        AsyncClient(rig.address, api_key="t") as free,
    ):
        held = await submit(limited, tmp_path, numbered(5), parameters={"max_tokens": 1})

        async def is_stopped():
            return (await limited.get_job(held.id)).batch.succeeded == 2

        await until(is_stopped)
        other = await submit(free, tmp_path, numbered(3), parameters={"max_tokens": 1})
        assert (await ended(free, other)).batch.succeeded == 3
    assert len(backend.seen) == 5


async def test_a_key_with_a_cap_in_dollars_cannot_use_what_has_no_price(start):
    rig = await start(entry={"labels": "hosted", "models": "m"})
    result = await rig.ask("http", key=await new_key(rig, "dollars_per_month=5"))
    assert "m has no price" in result.message


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("dollars_per_mnth=5", "did you mean 'dollars_per_month'"),
        ("dollars_per_day=-1", "greater than or equal to 0"),
        ("dollars_per_day=nan", "finite"),
        ("50", "write it as"),
    ],
)
async def test_a_faulty_limit_issues_no_key(start, limit, cause):
    run = Commands((await start()).address)
    assert cause in await run("keys", "create", "--tenant", "t", "--limit", limit, status=1)
    assert len(await run.json("keys", "list")) == 1


async def test_usage_by_user_and_month_adds_up_to_the_whole(start, state, monkeypatch):
    monkeypatch.setattr("laneway.admin.ledger.MAX_USERS", 2)
    offset = [unix("2126-01-30T12:00") - time.time()]
    clock = SimpleNamespace(time=lambda: time.time() + offset[0], monotonic=time.monotonic)
    monkeypatch.setattr("laneway.admin.ledger.time", clock)
    rig = await start(state=state)
    run = Commands(rig.address)
    for users in (["ann", "ann", "b'\0o", "one too many", ""], ["ann"], ["ann"]):
        for user in users:
            await rig.ask("http", key="t", user=user)
        rig.gateway.observers.flush()
        offset[0] += 86_400
    rows = await run.json("usage", "--by", "month,user")
    assert [(row["month"], row["user"], row["requests"], row["dollars"]) for row in rows] == [
        ("2126-01", "", 2, 2),
        ("2126-01", "ann", 3, 3),
        ("2126-01", "b'o", 1, 1),
        ("2126-02", "ann", 1, 1),
    ]
    assert [row["requests"] for row in await run.json("usage", "--by", "month")] == [6, 1]
