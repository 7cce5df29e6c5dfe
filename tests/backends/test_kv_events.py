"""Reading an engine's KV events: their encodings, their order, and where they come from."""

import asyncio

import pytest

from laneway.adapter import CacheEvent
from laneway_backends.wire import subscriber
from laneway_backends.wire.kv_events import EventDecoder, session_id
from laneway_backends.wire.subscriptions import Subscriptions
from tests.backends.calls import Kept, chat
from tests.support.engine import CLEARED, Publisher, as_array, batch, page, removed, stored
from tests.support.rig import until


def decoded(*events):
    return [each for piece in EventDecoder().decode(batch(*events)) for each in piece]


@pytest.mark.parametrize("encode", [dict, as_array])
@pytest.mark.parametrize("hashes", [[2**64 - 1, 2], [-5, 6], [b"a" * 32, b"b" * 32]])
def test_both_encodings_give_the_same_events_and_no_tokens(encode, hashes):
    events = stored(hashes), stored([9], parent=hashes[1]), removed(hashes), CLEARED
    assert decoded(*map(encode, events)) == [
        CacheEvent("stored", hashes, block_tokens=16, begins_prompt=True),
        CacheEvent("stored", [9], block_tokens=16),
        CacheEvent("removed", hashes),
        CacheEvent("cleared"),
    ]


def test_only_the_gateways_own_session_ids_are_tags():
    names = session_id(2**64 - 1), session_id(0), "somebody-else", "laneway-" + "f" * 99
    assert [each.tag for each in decoded(*(stored([1], name) for name in names))] == [
        2**64 - 1,
        0,
        None,
        None,
    ]


def test_a_run_of_removals_is_joined_within_its_tier():
    events = (
        removed([1]),
        removed([2]),
        removed([3], medium="CPU"),
        removed([4], medium="CPU_PINNED"),
    )
    assert decoded(*events) == [CacheEvent("removed", [1, 2]), CacheEvent("removed", [3, 4], True)]


def test_sliding_windows_disks_other_owners_and_unknown_events_are_left_out():
    events = decoded(
        stored([1], group_idx=0, kv_cache_spec_kind="sliding_window"),
        stored([1], group_idx=1, kv_cache_spec_kind="full_attention"),
        stored([1], group_idx=2, kv_cache_spec_kind="full_attention"),
        removed([1], group_idx=0),
        removed([2], group_idx=1),
        removed([3], group_idx=1, medium="STORAGE"),
        removed([4], group_idx=1, ownership="mooncake"),
        {"type": "SomethingNew", "block_hashes": [5]},
    )
    assert [(each.kind, each.hashes) for each in events] == [("stored", [1]), ("removed", [2])]


@pytest.fixture
async def follow(quick_events):
    """Returns a publisher, and a list that fills with a hash or a word for each event read."""
    publishers, subscriptions = [], Subscriptions("gpu", "127.0.0.1", is_local=True)

    async def start(has_replay=True, **options):
        publishers.append(publisher := Publisher(**options))
        heard = []
        subscriptions.listener = lambda _, events: heard.extend(
            each.hashes[0] if each.hashes else each.kind for each in events
        )
        replay = f"tcp://*:{publisher.replay_port}" * has_replay
        subscriptions.follow([(f"tcp://*:{publisher.port}", replay)])
        await publisher.subscribed()
        return publisher, heard

    yield start
    await subscriptions.close()
    for each in publishers:
        each.close()


@pytest.mark.parametrize("replays_topic", [True, False])
async def test_a_gap_is_replayed_in_order_and_once(follow, replays_topic):
    publisher, heard = await follow(replays_topic=replays_topic)
    for number in range(8):
        await publisher.send(batch(stored([number])), is_lost=number in (0, 3, 4))
    await until(lambda: 7 in heard)
    assert heard == list(range(8))


async def test_of_a_long_gap_the_newest_batches_are_replayed(follow, monkeypatch):
    monkeypatch.setattr(subscriber, "MAX_REPLAYED", 3)
    publisher, heard = await follow()
    for number in range(10):
        await publisher.send(batch(stored([number])), is_lost=number < 9)
    await until(lambda: 9 in heard)
    assert heard == [6, 7, 8, 9]


async def test_a_huge_batch_is_handled_in_pieces_with_rests_between(follow, monkeypatch):
    monkeypatch.setattr(subscriber, "SLICE_S", 0)
    publisher, heard = await follow()
    await publisher.send(batch(*(removed([number]) for number in range(1500))))
    await until(lambda: heard == [0, 500, 1000])


async def test_a_reader_that_crashes_says_so_and_starts_again(follow, monkeypatch, caplog):
    monkeypatch.setattr(subscriber, "MAX_SILENCE_S", 0.3)
    publisher, heard = await follow(has_replay=False)
    with monkeypatch.context() as patch:
        patch.setattr(EventDecoder, "decode", lambda *_: 1 / 0)
        await publisher.send(batch())
        await until(lambda: "KV events cannot be read" in caplog.messages)
    await publisher.subscribed()
    await publisher.send(batch(stored([1])))
    await until(lambda: heard == [1])


async def test_with_no_replay_a_gap_is_passed_over(follow):
    publisher, heard = await follow(has_replay=False)
    for number in range(3):
        await publisher.send(batch(stored([number])), is_lost=number == 1)
    await until(lambda: 2 in heard)
    assert heard == [0, 2]


async def test_a_lower_number_is_a_restart_whose_first_batches_are_replayed(follow):
    publisher, heard = await follow()
    for number in range(3):
        await publisher.send(batch(stored([number])))
    await until(lambda: len(heard) == 3)
    publisher.kept.clear()
    await publisher.send(batch(stored([10])), is_lost=True)
    await publisher.send(batch(stored([11])))
    await until(lambda: 11 in heard)
    assert heard[3:] == ["cleared", 10, 11]


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", batch(5), batch(stored([bytes(65)])), b"\x92\x00" + b"\x91" * 100_000],
    ids=range(5),
)
async def test_a_malformed_batch_is_skipped(follow, payload):
    publisher, heard = await follow()
    await publisher.send(payload)
    await publisher.send(batch(stored([1])))
    await until(lambda: heard == [1])


async def test_it_subscribes_again_after_a_message_that_is_too_large(follow, monkeypatch):
    monkeypatch.setattr(subscriber, "MAX_MESSAGE_BYTES", 1000)
    monkeypatch.setattr(subscriber, "MAX_SILENCE_S", 0.3)
    publisher, heard = await follow(has_replay=False)
    await publisher.send(batch(stored(range(500))))
    await publisher.subscribed()
    await publisher.send(batch(stored([1])))
    await until(lambda: heard == [1])


async def test_a_backlog_that_it_cannot_catch_up_with_is_dropped(follow, monkeypatch):
    monkeypatch.setattr(subscriber, "MAX_LAG_S", 0)
    publisher, heard = await follow()
    for number in range(50):
        await publisher.send(batch(stored([number])))
    await publisher.subscribed()
    monkeypatch.setattr(subscriber, "MAX_LAG_S", 10)
    await publisher.send(batch(stored([50])))
    await until(lambda: 50 in heard)
    assert heard[0] == 0
    assert len(heard) < 10


@pytest.mark.parametrize(
    ("url", "advertised", "dialled"),
    [
        ("http://gpu-a:8000", "tcp://*:5557", "tcp://gpu-a:5557"),
        ("http://gpu-a:8000", "tcp://elsewhere:5557", "tcp://gpu-a:5557"),
        ("http://[fd00::1]:8000", "tcp://[::]:5557", "tcp://[fd00::1]:5557"),
        ("http://127.0.0.1:8000", "ipc:///run/events", "ipc:///run/events"),
        ("http://gpu-a:8000", "ipc:///run/events", None),
        ("http://gpu-a:8000", "tcp://*:0", None),
        ("http://gpu-a:8000", "tcp://*:99999", None),
        ("http://gpu-a:8000", "inproc://events", None),
        ("https://gpu-a:8000", "tcp://*:5557", None),
    ],
)
async def test_it_dials_only_the_backends_own_host_and_never_around_tls(
    adapter, monkeypatch, url, advertised, dialled
):
    addresses = []

    async def note(self):
        addresses.append(self._address)

    monkeypatch.setattr(subscriber.Subscriber, "run", note)
    monkeypatch.setenv("no_proxy", "*")
    vllm = adapter("vllm", url=url, labels=["owned"])
    vllm.follow_cache(print)
    vllm.subscriptions.follow([(advertised, "")])
    await asyncio.sleep(0)
    assert addresses == ([dialled] if dialled else [])


@pytest.mark.parametrize("keeps_sessions", [False, True])
async def test_sglang_names_its_ranks_and_ports_in_its_server_info(
    adapter, new_engine, quick_events, keeps_sessions
):
    engine, heard = await new_engine(ranks=1, publishes=True), []
    (publisher,) = engine.publishers
    info = {"dp_size": 1, "enable_session_radix_cache": keeps_sessions}
    engine.pages["/server_info"] = page(
        info | {"kv_events": {"endpoint_port_base": publisher.port}}
    )
    sglang = adapter("sglang", url=engine.url)
    sglang.follow_cache(lambda rank, events: heard.extend((rank, each.kind) for each in events))
    await sglang.probe()
    await publisher.subscribed()
    await publisher.send(batch(CLEARED))
    await until(lambda: heard == [(0, "cleared")])
    await sglang.generate(chat(cache_tag=255), Kept())
    assert engine.seen[0].body.get("session_id") == (None if keeps_sessions else "laneway-ff")
    assert "session_id" not in sglang.body(chat(cache_tag=255, features=frozenset({"images"})))

    ports = {"endpoint_port_base": 5557, "replay_endpoint_port_base": 6000}
    (text,) = page({"dp_size": 1, "attn_dp_size": 2, "kv_events": ports}).steps
    assert sglang.read_layout(text) == (
        2,
        [("tcp://*:5557", "tcp://*:6000"), ("tcp://*:5558", "tcp://*:6001")],
    )
