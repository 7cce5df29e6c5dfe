"""A backend that sends too much, and a caller that reads too little."""

import logging

import pytest

from laneway.client import GenerateRequest, LanewayError
from tests.support.backend import DROP, delta, ending, words
from tests.support.jobs import ended, numbered, state_of, submit
from tests.support.rig import HI, until
from tests.support.spying import watchdog_sweeps

PIECE = "x" * 1000
LONG = [delta(content=PIECE) * 100] * 300


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("step", [delta(content="a") * 1000, delta(content=PIECE * 100)])
async def test_a_reply_that_ignores_max_tokens_is_ended(rig, backend, protocol, stream, step):
    backend.default = [step] * 1000
    result = await rig.ask(protocol, stream, max_tokens=16)
    assert (result.error, len(backend.seen)) == ("backend_failed", 1)
    assert "far past max_tokens" in result.message
    assert await rig.metric("backend_up") == 1


@pytest.mark.parametrize("tokens", [2**63, 10**400])
async def test_usage_that_cannot_be_true_is_estimated_and_a_job_ends(
    rig, backend, tmp_path, tokens
):
    backend.default = [delta(content="a"), *ending(prompt=tokens)]
    job = await ended(rig.grpc, await submit(rig.grpc, tmp_path, numbered(3)))
    assert (state_of(job), len(backend.seen)) == ("completed", 3)
    assert 0 < await rig.metric("tokens_total") < 100


async def stream_of(rig, protocol):
    """Yields what comes, and reads no more until it is asked to."""
    if protocol == "grpc":
        async for response in rig.grpc.generate(GenerateRequest(model="m", messages=HI)):
            yield response.delta.text
    else:
        async with rig.post(stream=True) as reply:
            async for data in reply.content.iter_any():
                yield data.decode().replace("index", "")


def is_held_back(rig):
    leases = rig.gateway.scheduler.leases.on["only"]
    return any(lease.held_back_until == float("inf") for lease in leases)


async def test_a_slow_reader_holds_its_backend_back_and_gets_all(serve, backend, protocol):
    rig = await serve({"name": "only", "url": backend.url}, failover={"stall_timeout": "1s"})
    backend.answer([*LONG, *ending()])
    stream = stream_of(rig, protocol)
    first = await anext(stream)
    await until(lambda: is_held_back(rig))
    await watchdog_sweeps(after_s=10)
    (lease,) = rig.gateway.scheduler.leases.on["only"]
    assert lease.reply_bytes < 20_000_000
    assert (first + "".join([text async for text in stream])).count("x") == 30_000_000
    assert not (await rig.ask(protocol)).error


@pytest.mark.parametrize("pieces", [300, 8], ids=["in the reply", "after its end"])
async def test_a_reader_that_has_stopped_is_cut_off(rig, backend, protocol, monkeypatch, pieces):
    monkeypatch.setattr("laneway.serving.caller.STALL_TIMEOUT_S", 0.3)
    backend.answer([*LONG[:pieces], *ending()])
    stream = stream_of(rig, protocol)
    await anext(stream)
    await until(lambda: not (backend.open_replies or rig.gateway.permits.memory.used))
    await stream.aclose()


async def test_a_callers_words_stay_out_of_the_log(serve, backend, fake, caplog):
    caplog.set_level(logging.INFO)
    (down := await fake()).healthy = False
    rig = await serve({"name": "up", "url": backend.url}, {"name": "down", "url": down.url})
    backend.answer([*words("a")[:2], DROP])
    for fields in ({"my_secret": 1}, {"model": "my_secret"}):
        assert (await rig.ask("http", **fields)).error
    causes = [getattr(record, "cause", "") for record in caplog.records if record.msg == "request"]
    assert len(causes) == 2
    assert all(cause and "my_secret" not in cause for cause in causes)


async def test_a_caller_is_not_told_where_the_state_is(serve, backend, caplog):
    rig = await serve({"name": "only", "url": backend.url}, state="postgresql://u@127.0.0.1:1/db")
    with pytest.raises(LanewayError) as failure:
        await rig.grpc.get_job("batch_1")
    assert failure.value.message == "storage failed; the gateway's log has the cause"
    assert any("127.0.0.1" in getattr(record, "cause", "") for record in caplog.records)
