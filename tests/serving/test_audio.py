"""Recordings and speech take the same path as text: classes, prices, budgets and failover."""

import asyncio
import base64
import csv
import json
import os
import random
import sys
from unittest.mock import Mock

import aiohttp
import openai
import pytest

from laneway.cli.recordings import find_recordings
from laneway.client import LanewayError, SpeakRequest, TranscribeRequest
from laneway.core.recordings import read_length
from tests.support.admin import ADMIN, Commands
from tests.support.audio import SEGMENTS, WEBM, speech, transcript, wav
from tests.support.backend import DROP, HANG, event, failure, whole, words
from tests.support.process import run
from tests.support.rig import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says it of translations.

CLIP = wav(2)
BY_THE_SECOND = {"per_audio_hour": 3600}


@pytest.fixture
def backend(backend):
    backend.default, backend.context_tokens = transcript, 448
    return backend


@pytest.fixture
def entry(backend):
    return {"name": "only", "adapter": "openai", "url": backend.url, "models": "m"}


def transcribe(rig, file=CLIP, route="transcriptions", **fields):
    create = getattr(rig.openai.audio, route).with_raw_response.create
    return create(model="m", file=("a.wav", file), **fields)


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
async def test_a_recording_and_its_fields_reach_the_backend_unchanged(rig, backend, route):
    extra = {"hotwords": "é\r\n--", "url": "http://10.0.0.1", "user": "u"}
    reply = await transcribe(rig, route=route, prompt="P", temperature=0.5, extra_body=extra)
    assert (reply.parse().text, reply.headers["x-laneway-class"]) == (" Hi you", "interactive")
    assert backend.seen[0].path == f"/v1/audio/{route}"
    assert backend.seen[0].body == {
        "model": "m",
        "prompt": "P",
        "temperature": "0.5",
        "hotwords": "é\r\n--",
        "response_format": "json",
        "file": ("audio.wav", CLIP),
    }
    assert await rig.metric("audio_time_to_first_output_seconds_count", backend="only") == 1
    assert await rig.metric("time_to_first_token_seconds_count") == 0
    assert await rig.metric("transcribed_seconds_total") == 7


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("text", " Hi you\n"),
        (
            "srt",
            "1\n00:00:00,000 --> 00:00:01,500\nHi <b>\n\n2\n00:00:01,500 --> 01:01:01,000\na b\n\n",
        ),
        (
            "vtt",
            "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHi &lt;b&gt;\n\n"
            "00:00:01.500 --> 01:01:01.000\na b\n\n",
        ),
    ],
)
async def test_the_gateway_writes_the_formats_that_engines_lack(rig, form, expected):
    assert (await transcribe(rig, response_format=form)).parse() == expected


async def test_a_verbose_transcript_keeps_its_fields(rig, backend):
    kinds = ["word", "segment"]
    reply = await transcribe(rig, response_format="verbose_json", timestamp_granularities=kinds)
    assert json.loads(reply.text)["segments"] == SEGMENTS
    assert backend.seen[0].body["timestamp_granularities[]"] == kinds


OPENAIS_EVENTS = [
    *(event(type="transcript.text.delta", delta=text) for text in (" Hi", " you")),
    event(
        type="transcript.text.done", text=" Hi you", usage={"input_tokens": 5, "output_tokens": 2}
    ),
]


@pytest.mark.parametrize("answer", [transcript, OPENAIS_EVENTS, whole(text=" Hi you")])
async def test_each_kind_of_stream_becomes_openais(rig, backend, answer):
    backend.default = answer
    *deltas, done = [each async for each in (await transcribe(rig, stream=True)).parse()]
    assert "".join(each.delta for each in deltas) == done.text == " Hi you"
    responses = [r async for r in rig.grpc.transcribe(TranscribeRequest(model="m", audio=CLIP))]
    assert "".join(each.text for each in responses) == " Hi you"
    assert (responses[0].route.backend, responses[-1].finish.usage.audio_seconds) == ("only", 2)


async def test_grpc_translates_with_timestamps(rig, backend):
    request = TranscribeRequest(model="m", audio=WEBM, translate=True, timestamps=True)
    reply = await rig.grpc.transcribe_unary(request)
    assert (reply.language, reply.segments[1].end_seconds, reply.text) == ("en", 3661, " Hi you")
    assert (backend.seen[0].path, backend.seen[0].body["file"][0]) == (
        "/v1/audio/translations",
        "audio.webm",
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_silence_is_an_empty_transcript(rig, backend, stream):
    backend.default = whole(text="")
    reply = (await transcribe(rig, stream=stream)).parse()
    assert [each.text for each in ([e async for e in reply] if stream else [reply])] == [""]


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        (WEBM, {}, "interactive"),
        (wav(31), {"stream": True}, "standard"),
        (wav(900), {}, "standard"),
        (CLIP, {"extra_body": {"latency_class": "batch"}}, "batch"),
    ],
    ids=["webm", "streamed", "past the context", "declared"],
)
async def test_length_decides_the_class(rig, file, options, expected):
    assert (await transcribe(rig, file, **options)).headers["x-laneway-class"] == expected


@pytest.mark.parametrize(
    ("keys", "file", "options", "seconds"),
    [
        ({}, CLIP, {}, 7),
        ({}, CLIP, {"stream": True}, 7),
        ({"price": {}, "models": {"m": {"price": BY_THE_SECOND}}}, CLIP, {"stream": True}, 7),
        ({}, WEBM, {"stream": True}, 7),
        ({}, CLIP, {"route": "translations"}, 7),
        ({"adapter": "groq", "api_key_env": None}, CLIP, {"stream": True}, 7),
        ({"price": BY_THE_SECOND | {"min_audio_seconds": 10}}, CLIP, {}, 10),
        ({"price": BY_THE_SECOND | {"input_per_mtok": 1e6, "output_per_mtok": 1e6}}, CLIP, {}, 7),
    ],
    ids=["whole", "stream", "model's", "no header", "translation", "groq", "minimum", "tokens"],
)
async def test_a_recording_is_billed_by_the_backends_length(
    serve, entry, keys, file, options, seconds
):
    rig = await serve(entry | {"price": BY_THE_SECOND} | keys)
    await (reply := await transcribe(rig, file, **options)).http_response.aread()
    assert "segments" not in reply.text
    assert await rig.metric("spend_dollars_total") == seconds


@pytest.fixture
def capped(monkeypatch):
    monkeypatch.setenv("t", "-")
    return lambda **limits: [{"name": "t", "api_key_env": "t", "limits": limits}]


async def test_only_a_length_that_is_known_is_told(serve, entry, backend):
    backend.default, rig = whole(text="a"), await serve(entry | {"price": BY_THE_SECOND})
    assert (await transcribe(rig)).parse().usage.seconds == 2
    assert await rig.metric("spend_dollars_total") == 2
    assert (await transcribe(rig, WEBM)).parse().usage is None


async def test_a_budget_does_not_trust_a_header_that_states_too_little(serve, entry, capped):
    rig = await serve(entry | {"price": BY_THE_SECOND}, tenants=capped(dollars_per_day=8))
    with pytest.raises(openai.BadRequestError, match="dollars_per_day allows"):
        await transcribe(rig, CLIP * 5)


async def test_a_price_for_recordings_does_not_make_other_work_free(serve, entry, backend, capped):
    rig = await serve(entry | {"price": BY_THE_SECOND}, tenants=capped(dollars_per_day=8))
    assert "has no price" in (await rig.ask("http", key="-")).message
    with pytest.raises(openai.PermissionDeniedError, match="has no price"):
        await rig.openai.audio.speech.create(model="m", input="a", voice="v")
    assert not backend.seen
    two = {"price": BY_THE_SECOND, "models": ["m", "chat"], "limits": {"dollars_per_day": 1}}
    with pytest.raises(ValueError, match="the cap would not count"):
        await serve(entry | two)


async def test_a_refusal_names_the_estimate_of_media(serve, entry, capped):
    rig = await serve(entry, tenants=capped(tokens_per_day=500))
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    said = await rig.ask("http", key="-", messages=[{"role": "user", "content": [part]}])
    assert "its media is estimated at 1,024 tokens" in said.message


async def test_a_transcript_is_never_cut_for_its_number_of_words(serve, entry, backend, capped):
    backend.default = whole(text=(text := "a " * 9000))
    rig = await serve(entry, tenants=capped(tokens_per_day=500))
    assert (await transcribe(rig)).parse().text == text


async def test_speech_that_is_abandoned_is_billed_for_its_text(serve, entry, backend):
    backend.answer(speech(b"one", HANG))
    rig = await serve(entry | {"price": {"input_per_mtok": 0, "output_per_mtok": 1e6}})
    async with rig.post("/v1/audio/speech", messages=None, input="a" * 100) as reply:
        await reply.content.readany()
        assert "x-laneway-cost" not in reply.headers
    await rig.until_metric("spend_dollars_total", 141)


async def test_a_recording_has_its_own_length_more_before_it_times_out(serve, entry, backend):
    backend.default = [HANG]
    rig = await serve(entry, failover={"first_token_timeout": "10ms"})
    with pytest.raises(openai.APIError, match=r"no first token in 1\.01 s"):
        await transcribe(rig, wav(1))


async def test_a_format_that_is_a_list_does_not_crash(rig):
    fields = {"messages": None, "file": "AAAA", "response_format": ["text"]}
    async with rig.post("/v1/audio/transcriptions", **fields) as reply:
        assert (await reply.json())["text"] == " Hi you"


async def test_a_virtual_model_falls_back_and_a_rule_matches(serve, fake, entry):
    (first := await fake()).default = failure(500)
    rig = await serve(
        entry | {"models": {"good": "m"}},
        entry | {"name": "first", "url": first.url, "models": {"bad": "m"}},
        models={"m": {"fallback": ["bad", "good"]}},
        rules=[{"when": {"features": "translation"}, "class": "standard"}],
    )
    headers = (await transcribe(rig, route="translations")).headers
    assert (headers["x-laneway-model"], headers["x-laneway-class"]) == ("good", "standard")


def test_no_recording_in_a_folder_is_passed_over_in_silence(tmp_path, monkeypatch):
    for name in (b"\xe8.wav", b"\xe9.wav", "a\u200cb.wav".encode()):
        (tmp_path / os.fsdecode(name)).write_bytes(CLIP)
    os.mkfifo(tmp_path / "pipe.wav")
    assert list(find_recordings(tmp_path)) == [r"a\u200cb.wav", r"\udce8.wav", r"\udce9.wav"]
    (tmp_path / "link.wav").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"link\.wav"):
        find_recordings(tmp_path)
    monkeypatch.setattr(os, "scandir", Mock(side_effect=PermissionError))
    with pytest.raises(PermissionError):
        find_recordings(tmp_path)


async def test_audio_is_under_budgets_usage_and_why(serve, entry, backend, monkeypatch):
    monkeypatch.setenv("admin", "admin")
    monkeypatch.setenv("t", "-")
    tenants = [{"name": "t", "api_key_env": "t", "limits": {"dollars_per_day": 8}}]
    rig = await serve(entry | {"price": BY_THE_SECOND}, tenants=tenants, admin=ADMIN)
    with pytest.raises(openai.BadRequestError, match="dollars_per_day allows"):
        await transcribe(rig, WEBM)  # It could be 21 s long.
    served = await transcribe(rig)
    with pytest.raises(openai.RateLimitError, match="has 1 left, too little to reserve 2"):
        await transcribe(rig)
    commands = Commands(rig.address)
    (row,) = await commands.json("usage")
    assert (row["dollars"], row["prompt_tokens"], len(backend.seen)) == (7, 350, 1)
    assert "the audio is short" in await commands("why", served.headers["x-request-id"])


@pytest.mark.parametrize(
    "fault", [failure(500), [DROP], whole(nothing=1), [event(error={"message": "no"})]]
)
async def test_a_failed_attempt_is_retried_elsewhere_and_not_billed(serve, fake, entry, fault):
    (first := await fake()).default = fault
    faulty = entry | {"name": "first", "url": first.url, "hardware": "lpu", "price": BY_THE_SECOND}
    rig = await serve(faulty, entry, classes={"interactive": {"ttft": "1m"}})
    reply = await transcribe(rig)
    assert (bool(first.seen), reply.headers["x-laneway-backend"]) == (True, "only")
    assert reply.headers["x-laneway-cost"] == "0"


async def test_a_stream_that_breaks_ends_in_an_error_and_is_not_repeated(serve, entry, backend):
    backend.answer([OPENAIS_EVENTS[0]])
    rig = await serve(entry, entry | {"name": "other"})
    with pytest.raises(openai.APIError, match="cut short"):
        _ = [each async for each in (await transcribe(rig, stream=True)).parse()]
    assert len(backend.seen) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"file": b""}, "may not be empty"),
        ({"model": ""}, "model is required"),
        ({"response_format": "doc"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "only json and text"),
        ({"stream": "perhaps"}, "stream"),
        ({"vllm_xargs": "{}"}, "vllm_xargs"),
        ({"prompt": "a" * 70_000}, "64 KiB"),
        ({"a b": "c"}, "cannot be sent"),
    ],
)
async def test_a_faulty_form_is_refused_with_its_cause(rig, backend, fields, cause):
    form = aiohttp.FormData(quote_fields=False)
    for name, value in ({"model": "m", "file": CLIP} | fields).items():
        form.add_field(name, value, filename="a" if name == "file" else None)
    async with rig.session.post(f"{rig.url}/audio/transcriptions", data=form) as reply:
        assert (reply.status, cause in await reply.text(), backend.seen) == (400, True, [])


async def test_a_large_upload_is_refused_on_its_headers_and_any_counts_as_memory(rig, backend):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(
        b"POST /v1/audio/transcriptions HTTP/1.1\r\nhost: a\r\ncontent-length: 33554433\r\n\r\n"
    )
    assert b" 413 " in await reader.readline()
    writer.close()
    backend.answer([HANG])
    call = asyncio.create_task(transcribe(rig, large := wav(600)))
    await until(lambda: backend.seen)
    assert rig.gateway.permits.memory.used > 2 * len(large)
    call.cancel()
    await until(lambda: not (backend.open_replies or rig.gateway.permits.memory.used))


def test_a_header_that_claims_an_absurd_length_is_not_believed():
    piped = CLIP[:40] + b"\xff" * 4 + CLIP[44:]
    assert read_length(piped).seconds == pytest.approx(2, abs=0.01)
    chance = random.Random(1)
    for _ in range(500):
        data = bytearray(CLIP)
        data[chance.randrange(44)] = chance.randrange(256)
        assert 0 < read_length(bytes(data)).seconds <= len(CLIP) / 50
    assert not read_length(b"\xff\xe0" * 100_000).is_stated


async def test_speech_is_relayed_as_it_arrives_and_billed_by_the_character(serve, entry, backend):
    backend.answer(speech(b"one", rest := asyncio.Event(), b"two", media_type="audio/wav"))
    rig = await serve(entry | {"price": {"per_million_characters": 1e6}})
    create = rig.openai.audio.speech.with_streaming_response.create
    async with create(model="m", input="héllo", voice="v", response_format="wav") as reply:
        assert reply.headers["content-type"] == "audio/wav"
        assert reply.headers["x-laneway-class"] == "interactive"
        assert reply.headers["x-laneway-cost"] == "5"
        assert await anext(pieces := reply.iter_bytes()) == b"one"
        rest.set()
        assert [piece async for piece in pieces] == [b"two"]
    sent = {"model": "m", "input": "héllo", "voice": "v", "response_format": "wav"}
    assert (backend.seen[0].body, await rig.metric("spend_dollars_total")) == (sent, 5)
    assert await rig.metric("audio_time_to_first_output_seconds_count") == 1


@pytest.mark.parametrize(
    "sample", [{"ref_audio": ["http://10.0.0.5/a.wav"]}, {"references": [{"audio_path": "/a.wav"}]}]
)
async def test_a_voice_sample_may_not_name_a_private_host_or_a_file(serve, entry, backend, sample):
    rig = await serve(entry)
    async with rig.post("/v1/audio/speech", messages=None, input="a", **sample) as reply:
        assert "`data:` URL" in await reply.text()
        assert (reply.status, backend.seen) == (400, [])


async def test_speech_as_events_and_over_grpc(serve, entry, backend):
    backend.default = speech(b"\0\xff")
    rig = await serve(entry)
    async with rig.post("/v1/audio/speech", messages=None, input="a", stream_format="sse") as reply:
        piece, done = (json.loads(each[6:]) for each in (await reply.text()).split("\n\n")[:-1])
    assert (base64.b64decode(piece["audio"]), done["type"]) == (b"\0\xff", "speech.audio.done")
    first, last = [r async for r in rig.grpc.speak(SpeakRequest(model="m", input="a", speed=2))]
    assert (first.audio, first.media_type, first.route.backend) == (b"\0\xff", "audio/mpeg", "only")
    assert (last.finish.reason, backend.seen[1].body["speed"]) == ("stop", 2)


async def test_speech_that_fails_is_never_taken_for_whole(serve, entry, backend):
    backend.answer(speech(b"<p>", media_type="text/html"), speech(b"one", DROP))
    rig = await serve(entry, entry | {"name": "other"})
    async with rig.post("/v1/audio/speech", messages=None, input="a") as reply:
        assert await reply.content.readany() == b"one"
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    assert len(backend.seen) == 2


async def test_vllm_is_not_asked_to_speak(rig, backend):
    with pytest.raises(LanewayError, match="supports 'speech'"):
        await anext(rig.grpc.speak(SpeakRequest(model="m", input="a")))


@pytest.mark.parametrize(
    ("route", "answer", "is_up"),
    [
        ("transcriptions", whole(text=""), True),
        ("transcriptions", failure(500), False),
        ("speech", speech(b"a"), True),
        ("speech", failure(422, "no such voice"), True),
        ("speech", failure(404), False),
    ],
)
async def test_a_server_of_audio_alone_is_judged_by_its_own_route(
    serve, entry, backend, route, answer, is_up
):
    backend.canary = failure(404)
    backend.pages[f"/v1/audio/{route}"] = answer
    assert await (await serve(entry)).metric("backend_up") == is_up


async def test_a_folder_of_recordings_is_a_job(rig, backend, tmp_path):
    (folder := tmp_path / "calls.wav/é").mkdir(parents=True)
    for name, data in {
        "B.WAV": CLIP,
        "a.webm": WEBM,
        "._a.wav": b"x",
        "notes.txt": b"x",
        "c.mp3": b"",
    }.items():
        (folder / name).write_bytes(data)
    commands, out = Commands(rig.address), tmp_path / "out.csv"
    await commands(
        "batch", str(folder.parent), "-o", str(out), "--language", "fr", key="", status=3
    )
    rows = [row[:3] for row in csv.reader(out.read_text().splitlines()[1:])]
    assert rows == [["é/B.WAV", "1", " Hi you"], ["é/a.webm", "2", " Hi you"], ["é/c.mp3", "3", ""]]
    assert {(seen.body["file"][1], seen.body["language"]) for seen in backend.seen} == {
        (CLIP, "fr"),
        (WEBM, "fr"),
    }
    assert await rig.metric("requests_total", class_="batch", outcome="on_target") == 2
    assert "calls.wav/" in await commands("jobs", key="")
    (folder / "c.mp3").unlink()
    await commands("batch", str(folder), "-o", f"{out}.jsonl", "--response-format", "vtt", key="")
    assert "WEBVTT" in out.with_suffix(".csv.jsonl").read_text()
    os.truncate(folder / "B.WAV", 25_000_001)
    assert "B.WAV" in await commands("batch", str(folder), "-o", f"{out}2", key="", status=1)


async def test_the_example_of_a_voice_turn(serve, entry, backend, tmp_path):
    backend.answer(transcript, words("Hello"), speech(b"ID3", b"sound"))
    rig = await serve(entry | {"models": dict.fromkeys(("whisper", "chat", "voice"), "m")})
    (question := tmp_path / "q.wav").write_bytes(CLIP)
    files, env = (question, tmp_path / "a.mp3"), os.environ | {"LANEWAY_ADDRESS": rig.address}
    said = await asyncio.to_thread(
        run, "examples/voice_turn.py", *files, program=sys.executable, env=env
    )
    assert said.stdout == "only heard: Hi you\nThe answer: Hello\n", said.stderr
    assert (files[1].read_bytes(), backend.seen[2].body["input"]) == (b"ID3sound", "Hello")
