"""Short clips beside an archive, on one real Whisper engine: directly, and through Laneway.

Usage: python -m benchmarks.audio URL [TARGET_S [HARDWARE]]. It needs espeak-ng and ffmpeg.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import openai

from laneway.core.recordings import read_length
from tests.engines.recordings import SENTENCE, record
from tests.support.process import LANEWAY, serving

RECORDINGS, SENTENCES_EACH = 40, 10
CLIP_EVERY_S = 3.0
DIRECT_CONCURRENCIES = 8, 1


async def transcribe(sdk, model, path):
    began_at = time.monotonic()
    await sdk.audio.transcriptions.create(model=model, file=path, language="en")
    return time.monotonic() - began_at


async def clips_beside(work, sdk, model, clip):
    """Sends clips at random until the work ends. Returns their times, and the work's."""
    began_at, chance, clips = time.monotonic(), random.Random(1), []
    task = asyncio.create_task(work)
    while not task.done():
        clips.append(asyncio.create_task(transcribe(sdk, model, clip)))
        await asyncio.wait([task], timeout=CLIP_EVERY_S * chance.uniform(0.5, 1.5))
    task.result()
    work_s = time.monotonic() - began_at
    return await asyncio.gather(*clips), work_s


async def archive_directly(sdk, model, folder, concurrency):
    paths = iter(sorted(folder.iterdir()))

    async def work():
        for path in paths:
            await transcribe(sdk, model, path)

    await asyncio.gather(*(work() for _ in range(concurrency)))


async def archive_as_job(address, folder):
    command = "batch", folder, "-o", folder.with_name("out.jsonl"), "--language=en"
    process = await asyncio.create_subprocess_exec(LANEWAY, *command, f"--address={address}")
    assert await process.wait() == 0


async def main(url, target_s=2.0, hardware="cpu"):
    def show(name, times, work_s):
        share = sum(each <= float(target_s) for each in times) / len(times)
        print(
            f"| {name} | {100 * share:.0f} of {len(times)} clips | {statistics.median(times):.2f} "
            f"| {max(times):.2f} | {audio_s / work_s:.1f} |"
        )

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "archive")).mkdir()
        clip = record(Path(name, "clip.wav"))
        texts = (
            f"Call {number}. " + f"{SENTENCE} " * SENTENCES_EACH for number in range(RECORDINGS)
        )
        paths = [record(folder / f"{number}.mp3", text) for number, text in enumerate(texts)]
        audio_s = sum(read_length(path.read_bytes()).seconds for path in paths)
        sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
        model = (await sdk.models.list()).data[0].id
        alone = [await transcribe(sdk, model, clip) for _ in range(5)]
        print(
            f"A clip alone takes {statistics.median(alone):.2f} s. The archive has {audio_s:.0f} s."
        )
        print("| | clips on target, % | median, s | slowest, s | archive, times real time |")
        for concurrency in DIRECT_CONCURRENCIES:
            work = archive_directly(sdk, model, folder, concurrency)
            show(f"Direct, {concurrency} at a time", *await clips_beside(work, sdk, model, clip))
        backend = {"name": "whisper", "adapter": "vllm", "url": url, "hardware": hardware}
        keys = {"classes": {"interactive": {"ttft": f"{target_s}s"}}, "state": f"{name}/state"}
        with serving(Path(name), backend, **keys) as (_, listen):
            sdk = sdk.with_options(base_url=f"http://{listen['http']}/v1")
            work = archive_as_job(listen["grpc"], folder)
            show("Laneway", *await clips_beside(work, sdk, model, clip))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
