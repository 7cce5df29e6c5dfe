"""A caller cannot have a backend fetch from a private address."""

import socket

import pytest

from laneway.config.media import Media
from laneway.core.errors import InvalidRequest
from laneway.core.request import build_request
from laneway.serving.media import MAX_HOSTS, check_media_urls

NAMES = {"cdn.example": "93.184.216.34", "sly.example": "10.1.2.3"}
PRIVATE = "http://10.1.2.3/a.png"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """No name server is asked. The system still reads the odd spellings of an address."""
    look_up = socket.getaddrinfo

    def offline(host, port, *_, **__):
        return look_up(NAMES.get(host, host), port, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", offline)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


async def is_served(*parts, **settings):
    request = build_request("m", [{"role": "user", "content": list(parts)}], None, None, {})
    try:
        await check_media_urls(request, Media.model_validate(settings))
    except InvalidRequest:
        return False
    return True


@pytest.mark.parametrize(
    "url",
    [
        *("http://127.0.0.1:8000/a", "HTTP://LOCALHOST/a", "http://localhost./a", PRIVATE),
        *("http://169.254.1.1/", "http://100.64.0.1/", "http://0.0.0.0/", "http://224.0.0.1/"),
        *("http://[::1]/", "http://[fd00::1]/", "http://[::ffff:10.0.0.1]/", "http://[::]/"),
        *("http://[64:ff9b::a00:1]/", "http://[2002:a00:1::]/", "http://[fe80::1%25eth0]/"),
        *("http://2130706433/", "http://0x7f.1/", "http://127.1/", "http://0177.0.0.1/"),
        *("http://\N{FULLWIDTH DIGIT ONE}27.0.0.1/", "http://%31%32%37.0.0.1/"),
        *("http://cdn.example@10.0.0.1/", "http://10.0.0.1\\@cdn.example/", f" {PRIVATE}"),
        *("http://store/", "http://store.ns.svc/", "http://a.internal/", "https://sly.example/"),
        *("file:///etc/passwd", "/etc/a.png", "../a.png", "ftp://cdn.example/a", "//10.0.0.1/a"),
    ],
)
async def test_a_url_that_is_private_or_in_doubt_is_refused(url):
    assert not await is_served(image(url))


@pytest.mark.parametrize(
    "url",
    [
        *("data:image/png;base64,AAAA", "/9j/4AAQSkZJRg==", "iVBORw0KGgo="),
        *("https://cdn.example/a b.png?x=@1", "http://93.184.216.34", "https://unknown.example/a"),
    ],
)
async def test_data_and_public_urls_are_served(url):
    assert await is_served(image(url))


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": PRIVATE},
        {"type": "input_image", "image_url": PRIVATE},
        {"type": "video_url", "video_url": {"url": PRIVATE}},
        {"type": "audio_url", "audio_url": {"url": PRIVATE}},
        {"type": "input_audio", "input_audio": {"data": PRIVATE}},
        {"type": "text", "text": "", "uuid": "a", "image_url": PRIVATE},
    ],
)
async def test_every_kind_of_part_is_checked_before_it_is_sent(rig, backend, part):
    result = await rig.ask("http", messages=[{"role": "user", "content": [part]}])
    assert ("media.allowed_hosts" in result.message, backend.seen) == (True, [])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/responses",
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": PRIVATE}]}
                ]
            },
        ),
        (
            "/v1/messages",
            {
                "max_tokens": 9,
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image", "source": {"type": "url", "url": PRIVATE}}],
                    }
                ],
            },
        ),
        ("/tokenize", {"messages": [{"role": "user", "content": [image(PRIVATE)]}]}),
        (
            "/inference/v1/generate",
            {
                "token_ids": [1],
                "sampling_params": {},
                "content_parts": [{"type": "image_url", "url": PRIVATE}],
            },
        ),
    ],
)
async def test_every_api_is_checked(rig, backend, path, fields):
    async with rig.session.post(rig.url + path, json={"model": "m"} | fields) as reply:
        assert "media.allowed_hosts" in await reply.text()
        assert (reply.status, backend.seen) == (400, [])


@pytest.mark.parametrize(
    ("allowed", "url"),
    [
        ("10.0.0.0/8", PRIVATE),
        ("10.1.2.3", "https://sly.example/a"),
        ("Store", "http://store:9000/a"),
        ("http://127.0.0.1:9000", "http://127.0.0.1:9000/a"),
    ],
)
async def test_the_operator_may_allow_a_host(allowed, url):
    assert await is_served(image(url), allowed_hosts=allowed)
    assert not await is_served(image("http://192.168.0.1/"), allowed_hosts=allowed)


async def test_the_operator_may_allow_files():
    assert await is_served(image("file:///data/a.png"), allow_files=True)


async def test_the_hosts_of_one_request_are_bounded():
    parts = [image(f"https://{n}.example/") for n in range(MAX_HOSTS + 1)]
    assert (await is_served(*parts[1:]), await is_served(*parts)) == (True, False)
