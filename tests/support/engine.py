"""A scripted engine with data-parallel ranks, and KV events over real ZeroMQ sockets."""

import asyncio
import itertools
import json

import msgspec
import zmq
import zmq.asyncio

from tests.support.backend import Answer, FakeBackend, whole

TRANSFER = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[4, 5]],
    "remote_engine_id": "e",
    "remote_request_id": "r",
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "tp_size": 1,
}


def page(content):
    text = content if isinstance(content, str) else json.dumps(content)
    return Answer([text.encode()], headers={})


def prefilled(**changes):
    """What vLLM answers once it has prefilled a prompt for another engine."""
    choice = {"message": {"content": "discarded"}, "finish_reason": "length"}
    return whole(choices=[choice], kv_transfer_params=TRANSFER | changes)


def vllm_pages(version):
    metrics = (
        'vllm:cache_config_info{cache_dtype="auto"} 1\nvllm:nixl_num_failed_transfers_total 0\n'
    )
    return {"/version": page({"version": version}), "/metrics": page(metrics)}


def stored(hashes, session_id=None, parent=None, **fields):
    hashes = list(hashes)
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": [7] * 16 * len(hashes),
        "block_size": 16,
        "lora_id": None,
        "medium": "GPU",
        "session_id": session_id,
    } | fields


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"} | fields


CLEARED = {"type": "AllBlocksCleared"}


def as_array(event):
    """An event as older versions encode it, which has no session id."""
    return [value for key, value in event.items() if key != "session_id"]


def batch(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


class Publisher:
    """It keeps every batch for replay, even one that it is told to lose."""

    def __init__(self, replays_topic=True):
        context = zmq.asyncio.Context.instance()
        self._events, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self._events.xpub_verbose = True
        self.port = self._events.bind_to_random_port("tcp://127.0.0.1")
        self.replay_port = self._replay.bind_to_random_port("tcp://127.0.0.1")
        self._topic = [b"kv"] if replays_topic else []
        self.kept = []
        self._replaying = asyncio.create_task(self._serve_replays())

    async def subscribed(self):
        async with asyncio.timeout(10):
            while await self._events.recv() != b"\x01":
                pass

    async def send(self, payload, is_lost=False):
        self.kept.append(payload)
        if not is_lost:
            await self.send_frames(b"kv", (len(self.kept) - 1).to_bytes(8), payload)

    async def send_frames(self, *frames):
        await self._events.send_multipart(frames)

    def close(self):
        self._replaying.cancel()
        self._events.close(linger=0)
        self._replay.close(linger=0)

    async def _serve_replays(self):
        while True:
            caller, _, first = await self._replay.recv_multipart()
            wanted = itertools.islice(enumerate(self.kept), int.from_bytes(first), None)
            for number, payload in [*wanted, (-1, b"")]:
                numbered = [number.to_bytes(8, signed=True), payload]
                await self._replay.send_multipart([caller, b"", *self._topic, *numbered])


class Engine(FakeBackend):
    """It speaks as vLLM and as SGLang do. `faults` has what a rank answers to everything."""

    def __init__(self, ranks=2, publishes=False):
        super().__init__()
        self.ranks, self.faults = ranks, {}
        self.publishers = [Publisher() for _ in range(ranks * publishes)]
        self.more_metrics = ""

    def stop(self):
        super().stop()
        for each in self.publishers:
            each.close()

    def _page(self, path):
        if path == "/metrics":
            lines = (
                f'vllm:num_requests_running{{engine="{rank + 4}"}} 0\n'
                f'vllm:cache_config_info{{engine="{rank + 4}",kv_cache_size_tokens="500000"}} 1\n'
                for rank in range(self.ranks)
            )
            return page("".join(lines) + self.more_metrics)
        if path == "/kv_event_sources":
            return page(
                {
                    rank + 4: {
                        "endpoint": f"tcp://*:{each.port}",
                        "replay_endpoint": f"tcp://*:{each.replay_port}",
                    }
                    for rank, each in enumerate(self.publishers)
                }
            )
        if path == "/server_info" and path not in self.pages:
            return page({"dp_size": self.ranks, "kv_events": None})
        return super()._page(path)

    def _choose(self, seen):
        answer, rank = super()._choose(seen), rank_of(seen)
        if (rank or 0) >= self.ranks:
            cause = f"data_parallel_rank {rank} is out of range [0, {self.ranks})."
            return Answer([json.dumps({"error": {"message": cause}}).encode()], 400, {})
        return self.faults.get(rank, answer)


def rank_of(seen):
    named = seen.headers.get("x-data-parallel-rank", seen.body.get("routed_dp_rank"))
    return None if named is None else int(named)
