from laneway.fleet.breaker import FAILURES_TO_OPEN, Breaker
from tests.support.rig import until


async def test_one_that_passes_only_canaries_is_on_probation_until_a_request_succeeds(monkeypatch):
    monkeypatch.setattr("laneway.fleet.breaker.FIRST_PAUSE_S", 0.01)

    async def canary(_):
        return ""

    breaker = Breaker(canary, lambda: None)
    for failures in (FAILURES_TO_OPEN, 1):
        for _ in range(failures):
            assert not breaker.down_reason
            breaker.failed("status 500", counts=True)
        assert "keep failing" in breaker.down_reason
        await until(lambda: not breaker.down_reason)
    breaker.succeeded()
    breaker.failed("status 500", counts=True)
    assert not breaker.down_reason
    breaker.stop()
