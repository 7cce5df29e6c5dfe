import asyncio
import json
import re
import signal
from subprocess import PIPE

import pytest

from laneway.adapter import Overloaded, Receiver, Request
from laneway.tools.fleet_demo.emulator import EmulatedAdapter
from laneway.tools.fleet_demo.prompts import Conversation, write_prompt
from laneway.tools.simulation.catalog import BUILT_IN
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.traffic import SYSTEM_TOKENS, Arrival
from tests.support.process import LANEWAY, get, run, started, wait_for
from tests.support.rig import until


def test_it_routes_each_class_until_interrupted_and_then_sums_up():
    with started(LANEWAY, "demo", "--fleet", stdout=PIPE, stderr=PIPE, text=True) as demo:
        url = next(found[0] for line in demo.stdout if (found := re.search(r"http://\S+", line)))

        def status():
            return json.loads(get(f"{url}page/status.json"))

        def flows():
            return status()["recent"]["flows"]

        wait_for(lambda: {"interactive", "batch"} <= {flow["latency_class"] for flow in flows()})
        wait_for(lambda: any(each["resident_sessions"] for each in status()["now"]["backends"]))
        assert {flow["hardware"] for flow in flows() if flow["latency_class"] == "batch"} == {"gpu"}
        assert all(flow["backend"].startswith("emulated-") for flow in flows())
        demo.send_signal(signal.SIGINT)
        summary, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    assert re.search(r"batch.*gpu 100%", summary)


def test_it_ends_by_itself():
    result = run("demo", "--fleet", "--seconds", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert "On emulated devices" in result.stdout


class Counting(Receiver):
    tokens = 0

    def text(self, text, tokens, is_reasoning):
        self.tokens += tokens


class Broken(Receiver):
    def text(self, text, tokens, is_reasoning):
        raise LookupError


def asking(prompt_tokens, reply_tokens):
    prompt = write_prompt(Arrival(0, prompt_tokens, reply_tokens))
    return Request(model="m", messages=[{"role": "user", "content": prompt}])


@pytest.fixture
async def device():
    adapter = EmulatedAdapter(DeviceModel.model_validate(BUILT_IN["lpu"]), hosted=False)
    await adapter.start()
    yield adapter
    await adapter.close()


async def test_a_device_outlives_a_receiver_that_raises(device):
    with pytest.raises(LookupError):
        await device.generate(asking(100, 5), Broken())
    finish = await device.generate(asking(100, 30), receiver := Counting())
    assert receiver.tokens == finish.usage.completion_tokens == 30


async def test_cancelling_stops_the_devices_work(device):
    async def is_idle():
        return not (await device.probe()).load.running

    task = asyncio.create_task(device.generate(asking(100, 9000), receiver := Counting()))
    await until(lambda: receiver.tokens)
    task.cancel()
    await until(is_idle)


async def test_a_device_keeps_to_its_allowance(device):
    with pytest.raises(Overloaded):
        await device.generate(asking(300_000, 1), Counting())


async def test_an_agents_history_is_cached_until_it_is_compacted():
    fast = BUILT_IN["gpu"] | {"prefill_tokens_per_s": 1e7, "step": "1ms"}
    device, conversation = EmulatedAdapter(DeviceModel.model_validate(fast), False), Conversation()
    await device.start()
    cached = []
    for tokens in (30_000, 31_000, 16_000):
        request = Request(model="m", messages=conversation.messages_for(Arrival(0, tokens, 2)))
        usage = (await device.generate(request, Counting())).usage
        assert usage.prompt_tokens == pytest.approx(tokens, abs=1)
        cached.append(usage.cached_tokens)
    await device.close()
    assert cached == pytest.approx([0, 30_000, SYSTEM_TOKENS], rel=0.1)


async def test_a_continuation_gets_only_the_rest_of_its_reply(device):
    request = Request(model="m", messages=asking(100, 5).messages, reply_so_far="tok tok ")
    await device.generate(request, receiver := Counting())
    assert receiver.tokens == 3
