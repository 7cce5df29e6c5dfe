import asyncio

from laneway.fleet.breaker import FAILURES_TO_AVOID, Breaker
from tests.support.rig import until


async def passes(_):
    return ""


async def test_no_number_of_tenants_failures_opens_it_while_canaries_pass():
    breaker = Breaker(passes, lambda: None)
    for tenant in "abc":
        persists = [breaker.failed(tenant, counts=True) for _ in range(2 * FAILURES_TO_AVOID)]
        assert persists.index(True) == FAILURES_TO_AVOID - 1
    await breaker.verdict()
    assert not breaker.down_reason
    breaker.succeeded("a")
    assert [breaker.failed(tenant, counts=True) for tenant in "ab"] == [False, True]
    breaker.stop()


async def test_a_canary_that_a_hang_has_lost_does_not_keep_a_recovered_backend_down(monkeypatch):
    monkeypatch.setattr("laneway.fleet.breaker.FIRST_PAUSE_S", 0.001)
    answers = [asyncio.get_running_loop().create_future() for _ in range(3)]
    first, lost, third = answers
    first.set_result("it hangs")
    third.set_result("")

    async def canary(_):
        return await answers.pop(0)

    breaker = Breaker(canary, lambda: None)
    breaker.check(1.0)
    await breaker.verdict()
    assert breaker.down_reason == "it hangs"
    await until(lambda: not breaker.down_reason and lost.cancelled())
