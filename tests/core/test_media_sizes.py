"""The size of an image, a recording or a file comes from its header."""

import base64

import pytest

from laneway.core import media_sizes
from laneway.core.request import (
    MAX_REQUEST_BYTES,
    build_generate_request,
    build_request,
    read_prompt,
)
from laneway.scheduling.state.prefixes import hash_prefixes
from tests.support.audio import wav
from tests.support.media import (
    FORMATS,
    claiming,
    data_url,
    encoded,
    image,
    image_part,
    mp4,
    user,
)

PHOTO = image_part(image(2048, 1024))


def prompt(*messages):
    return read_prompt(build_request("m", messages, None, None, {}))


def tokens(*parts):
    return prompt(user(*parts))[2].size // 4


def prefixes(*messages):
    text, _, media = prompt(*messages)
    return hash_prefixes(text, ("", "m"), media)


def with_metadata(jpeg, segments):
    return jpeg[:2] + (b"\xff\xe2\xff\xff" + bytes(0xFFFD)) * segments + jpeg[2:]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in FORMATS),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": b"Exif\0\0II*\0"}),
    ],
)
def test_an_image_counts_by_its_area(form, options):
    assert tokens(image_part(image(1024, 640, form, **options))) == 640


@pytest.mark.parametrize(
    "written",
    [
        encoded,
        lambda data: "DATA:image/jpeg;charset=utf-8;base64," + encoded(data),
        lambda data: data_url(b"") + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    ],
    ids=["bare", "capitals", "wrapped"],
)
@pytest.mark.parametrize("segments", [0, 1, 10])
def test_a_size_is_found_behind_a_cameras_metadata(written, segments):
    url = written(with_metadata(image(1024, 640, "JPEG"), segments))
    assert tokens(image_part(url)) == tokens({"type": "image_url", "image_url": url}) == 640


def test_only_the_start_of_an_image_is_read(monkeypatch):
    decode, lengths = media_sizes.binascii.a2b_base64, []
    part = image_part(image(1024, 640) + bytes(1 << 20))
    monkeypatch.setattr("binascii.a2b_base64", lambda s: lengths.append(len(s)) or decode(s))
    assert (tokens(part), lengths) == (640, [2048])


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (image_part(image(16, 16)), 256),
        (image_part(claiming(3840, 2160)), 8100),
        (image_part(claiming(12_000, 9000)), 16_384),
        (image_part(claiming(3840, 2160), detail="low"), 256),
        (image_part("https://images.invalid/a.png", detail="low"), 256),
        ({"type": "input_audio", "input_audio": {"data": encoded(wav(20)), "format": "wav"}}, 640),
        ({"type": "audio_url", "audio_url": {"url": data_url(wav(20), "audio/wav")}}, 640),
        ({"type": "audio_url", "audio_url": {"url": "https://audio.invalid/a.wav"}}, 960),
        ({"type": "video_url", "video_url": {"url": data_url(mp4(10), "video/mp4")}}, 2560),
        ({"type": "video_url", "video_url": {"url": data_url(mp4(3600))}}, 131_072),
        ({"type": "video_url", "video_url": {"url": data_url(b"x" * 500_000)}}, 512),
        ({"type": "video_url", "video_url": {"url": "https://video.invalid/a.mp4"}}, 7680),
        ({"type": "file", "file": {"file_id": "a"}}, 1000),
    ],
    ids=lambda each: each["type"] if isinstance(each, dict) else None,
)
def test_each_kind_has_its_rate_its_limits_and_its_default(part, expected):
    assert tokens(part) == expected


UNREADABLE = {
    "remote": "https://images.invalid/a.png",
    "empty": "data:",
    "not base64": "data:image/png;base64,é%!",
    "cut short": data_url(image(640, 480)[:20]),
    "absurd": data_url(claiming(2**32 - 1, 2**32 - 1)),
    "no area": data_url(claiming(0, 9)),
    "another format": data_url(image(640, 480, "TIFF")),
    "endless padding": data_url(b"\xff\xd8" + b"\xff" * 100_000 + image(640, 480, "JPEG")[2:]),
    "too much metadata": data_url(with_metadata(image(640, 480, "JPEG"), 13)),
    "null": None,
    "a list": [1],
    "a number": {"url": 1},
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_image_that_cannot_be_read_counts_as_a_megapixel(name):
    assert tokens({"type": "image_url", "image_url": UNREADABLE[name]}) == 1024


@pytest.mark.parametrize("side", [1, 13_000])
def test_countless_images_count_for_little_more_than_the_longest_text(side):
    _, size, media = prompt(user(*[image_part(claiming(side, side))] * 5000))
    assert len(media.spans) == (1000 if side == 1 else 512)
    assert size < 1.05 * MAX_REQUEST_BYTES


def test_a_follow_up_begins_with_the_blocks_of_its_image():
    first = prefixes(user(PHOTO, "What is it?"))
    later = prefixes(user(PHOTO, "What is it?"), {"role": "assistant", "content": "A cat. " * 400})
    assert first[-1][0] > 4 * 2048
    assert later[: len(first)] == first == prefixes(user(PHOTO, "Where is it?"))
    assert not {*first} & {*prefixes(user(image_part(image(2048, 1024, shade=1)), "What is it?"))}


@pytest.mark.parametrize("text_bytes", range(484, 516))
def test_every_block_has_its_own_hash_wherever_an_image_begins(text_bytes):
    other = image_part(image(2048, 1024, shade=1))
    ones, others = (prefixes(user("x" * text_bytes, each, each)) for each in (PHOTO, other))
    assert len({key for _, key in ones}) == len(ones) >= 2
    assert all(end == 512 for end, _ in {*ones} & {*others})


def test_a_cache_mark_that_moves_changes_no_block():
    assert prefixes(user(PHOTO | {"cache_control": {"type": "ephemeral"}})) == prefixes(user(PHOTO))


def test_the_same_token_ids_with_another_image_are_another_prompt():
    def generate(shade):
        parts = [{"type": "image_url", "url": data_url(image(2048, 1024, shade=shade))}]
        return read_prompt(build_generate_request("m", [1, 2], {}, {"content_parts": parts}))

    (text, _, media), (other_text, *_) = generate(0), generate(1)
    assert (media.size // 4, text == other_text) == (2048, False)
