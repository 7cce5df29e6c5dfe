from laneway.fleet.breaker import FAILURES_TO_AVOID, Breaker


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
