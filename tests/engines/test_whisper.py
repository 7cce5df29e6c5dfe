"""Real Whisper on vLLM gives the same transcripts through the gateway as it does directly."""

import json

import openai
import pytest

from laneway.client import TranscribeRequest
from laneway.core.recordings import read_length
from tests.engines.recordings import FORMATS, SENTENCE, record
from tests.engines.vllm import running_vllm
from tests.support.admin import Commands

pytestmark = [pytest.mark.engines, pytest.mark.timeout(700)]

MODEL = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("whisper"), MODEL, "--max-model-len=448") as url:
        yield url


@pytest.fixture
async def direct(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as sdk:
        yield sdk.audio


@pytest.fixture
async def rig(serve, url):
    return await serve({"name": "whisper", "url": url})


@pytest.mark.parametrize("extension", FORMATS)
async def test_each_format_gives_the_same_text(rig, direct, tmp_path, extension):
    asked = {"model": MODEL, "file": (path := record(tmp_path / f"a.{extension}"))}
    expected, create = (
        await direct.transcriptions.create(**asked),
        rig.openai.audio.transcriptions.create,
    )
    assert "tomorrow" in expected.text
    assert await create(**asked) == expected
    *deltas, done = [event async for event in await create(stream=True, **asked)]
    assert (len(deltas) > 1, done.text) == (True, expected.text)
    request = TranscribeRequest(model=MODEL, audio=path.read_bytes())
    assert (await rig.grpc.transcribe_unary(request)).text == expected.text
    assert "".join([each.text async for each in rig.grpc.transcribe(request)]) == expected.text
    seconds, is_stated, _ = read_length(request.audio)
    assert is_stated == (extension != "webm")
    assert not is_stated or abs(seconds - expected.usage.seconds) <= 1


async def test_a_long_recording_is_whole_in_every_form(rig, direct, tmp_path):
    asked = {"model": MODEL, "file": record(tmp_path / "a.mp3", SENTENCE * 8), "language": "en"}
    create, verbose = rig.openai.audio.transcriptions.create, {"response_format": "verbose_json"}
    expected = await direct.transcriptions.create(**asked, **verbose)
    assert (float(expected.duration) > 30, (await create(**asked, **verbose)).segments) == (
        True,
        expected.segments,
    )
    assert (await create(response_format="srt", **asked)).count("-->") == len(expected.segments)
    *_, done = [event async for event in await create(stream=True, **asked)]
    assert done.text == (await direct.transcriptions.create(**asked)).text


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_translation_is_the_same(rig, direct, tmp_path):
    asked = {"model": MODEL, "file": record(tmp_path / "a.wav", "Bonjour tout le monde.", "fr")}
    expected = await direct.translations.create(**asked)
    assert (await rig.openai.audio.translations.create(**asked)).text == expected.text


async def test_what_is_not_audio_is_the_callers_error(rig):
    with pytest.raises(openai.BadRequestError, match="corrupted audio"):
        await rig.openai.audio.transcriptions.create(model=MODEL, file=("a.wav", b"RIFF" * 99))
    assert await rig.metric("backend_up") == 1


async def test_a_folder_is_transcribed(rig, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    for extension in FORMATS:
        record(folder / f"a.{extension}")
    await Commands(rig.address)("batch", str(folder), "-o", str(out := tmp_path / "out"), key="")
    results = map(json.loads, out.read_text().splitlines())
    assert ["tomorrow" in each["response"]["body"]["text"] for each in results] == [True] * 6
