from laneway.fleet.breaker import FAILURES_TO_OPEN, Breaker
from tests.support.rig import until


async def passes(_):
    return ""


async def test_failures_open_it_only_if_they_are_not_all_one_tenants(monkeypatch):
    monkeypatch.setattr("laneway.fleet.breaker.FIRST_PAUSE_S", 0.01)
    breaker = Breaker(passes, lambda: None)
    persists = [breaker.failed("status 500", "a", counts=True) for _ in range(3 * FAILURES_TO_OPEN)]
    assert persists.index(True) == FAILURES_TO_OPEN - 1
    for _ in range(FAILURES_TO_OPEN // 2):
        assert not breaker.down_reason
        breaker.failed("status 500", "b", counts=True)
    assert "keep failing" in breaker.down_reason
    await until(lambda: not breaker.down_reason)
    assert not breaker.failed("status 500", "a", counts=True)
    assert not breaker.down_reason
    breaker.stop()
