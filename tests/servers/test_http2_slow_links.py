"""A gRPC caller on a slow link, whose windows are wide enough that the socket is what fills."""

import asyncio

import ngh2
import pytest

from laneway.client import GenerateRequest
from tests.support.backend import HANG, delta, ending
from tests.support.http2 import GENERATE, framed, http2_caller
from tests.support.rig import HI, until

REQUEST = framed(GenerateRequest(model="m", messages=HI).SerializeToString())
LONG_REPLY = [*[delta(content="x" * 10_000)] * 200, *ending()]
MIB = 1 << 20


@pytest.fixture
async def caller(rig):
    async with http2_caller(rig) as made:
        made.http2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: 16 * MIB})
        made.http2.set_local_window_size(24 * MIB)
        made.flush()
        await until(lambda: connections(rig))
        yield made


def connections(rig):
    return list(rig.gateway._servers.grpc.port.connections)


async def block(rig, backend, caller):
    """Asks for a long reply, reads none of it until the socket is full, and then reads slowly."""
    backend.answer(LONG_REPLY)
    caller.transport.pause_reading()
    stream = caller.call(REQUEST, path=GENERATE + "Unary")
    await until(lambda: connections(rig)[0].unsent_bytes() > MIB)
    caller.is_slow = True
    return stream


async def test_other_calls_go_on_beside_a_long_reply(rig, backend, caller):
    long = await block(rig, backend, caller)
    chat = caller.call(REQUEST)
    await until(lambda: len(backend.seen) == 2)
    caller.resume()
    await until(lambda: chat in caller.closed)
    assert (caller.fields[chat]["grpc-status"], long in caller.closed) == ("0", False)


async def test_unread_tokens_wait_with_their_stream_where_they_are_counted(rig, backend, caller):
    backend.answer([*[delta(content="x" * 200), 0.0] * 20_000, HANG])
    caller.transport.pause_reading()
    caller.call(REQUEST)
    (connection,) = connections(rig)
    await until(lambda: connection.unsent_bytes() > MIB // 8)
    assert connection.transport.get_write_buffer_size() < MIB // 32


async def test_the_count_does_not_grow_for_a_reader_that_stays_a_little_behind(rig, backend):
    backend.answer([delta(content="x"), HANG])
    async with http2_caller(rig, auto_window_update=False) as caller:
        number = caller.call(REQUEST)
        await until(lambda: caller.data[number])
        (connection,) = connections(rig)
        stream = connection._streams[number]
        stream.send(bytes(100_000))
        for turn in range(1, 21):
            await until(lambda turn=turn: len(caller.data[number]) >= 40_000 * turn)
            counted_bytes = max(stream.send(bytes(15)) for _ in range(2000))
            caller.http2.acknowledge_received_data(40_000, number)
            caller.flush()
    assert counted_bytes < MIB


async def test_a_status_waits_out_a_full_socket(rig, backend, caller):
    await block(rig, backend, caller)
    unfinished = caller.call(REQUEST[:5], ends=False, path="/a/b")
    await until(lambda: connections(rig)[0]._to_reset)
    caller.resume()
    await until(lambda: unfinished in caller.closed)
    assert caller.fields[unfinished]["grpc-status"] == "12"


async def test_a_drain_waits_for_a_reply_to_be_read_to_its_end(rig, backend, caller):
    long = await block(rig, backend, caller)
    receive = caller.data_received

    def receive_and_ping(data):  # As grpcio does. A closed socket would answer with a reset.
        receive(data)
        if not caller.transport.is_closing():
            caller.http2.ping()
            caller.flush()

    caller.data_received = receive_and_ping
    caller.transport.set_protocol(caller)
    caller.resume()
    await rig.gateway.drain()
    await rig.stop()
    await until(lambda: caller.is_lost)
    assert caller.fields[long]["grpc-status"] == "0"


async def test_every_call_that_a_stop_ends_gets_its_status(rig, backend, caller):
    backend.default = [HANG]
    await asyncio.sleep(0)
    streams = [caller.call(REQUEST) for _ in range(150)]
    await until(lambda: len(rig.gateway._dispatcher.open_requests.open) == 150)
    await rig.stop()
    await until(lambda: caller.is_lost)
    assert {caller.fields[each].get("grpc-status") for each in streams} == {"14"}


@pytest.mark.parametrize("path", ["/grpc.health.v1.Health/Watch", "/a/b"])
async def test_input_that_no_method_will_read_is_not_kept(rig, caller, path):
    streams = [caller.call(framed(b"") + bytes(60_000), ends=False, path=path) for _ in range(20)]
    await until(lambda: all(caller.fields[each] for each in streams))
    assert not any(each._input for each in connections(rig)[0]._streams.values())
