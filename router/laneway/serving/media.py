"""Keeps a caller from having a backend fetch an image, audio or video from a private address."""

import asyncio
import re
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from laneway.config.media import Media
from laneway.core.errors import InvalidRequest, Unavailable, quote
from laneway.core.hosts import address_of, is_private
from laneway.core.request import Request

MAX_HOSTS = 32
MAX_URL_CHARACTERS = 16_384
LOOKUP_TIMEOUT_S = 5.0

# Slow name servers must not hold up the lookups of backends, which use the loop's own threads.
_LOOKUPS = ThreadPoolExecutor(16, "media-hosts")
# Libraries disagree on the host of a URL that has any other character before its path.
_PLAIN_URL = re.compile(r"https?://([\w.~!$&*+,;=:%-]+@)?[\w.:\[\]-]+([/?#]|\Z)", re.IGNORECASE)
# llama.cpp and SGLang take an image as bare base64. A JPEG's begins with a slash, as a path does.
_BASE64 = re.compile(r"(/9j/|[A-Za-z0-9+])[A-Za-z0-9+/=\r\n]*")
_URL_KEYS = ("url", "image_url", "audio_url", "video_url", "file_url", "document_url")
# Speech engines fetch a sample of the voice to imitate, from fields such as these.
_VOICE_KEYS = ("ref_audio", "audio_path")


async def check_media_urls(request: Request, settings: Media) -> None:
    """Raises unless each URL in a request holds its own data, is public, or is allowed."""
    hosts = {host for url in _urls(request) if (host := _host(url, settings))}
    if len(hosts) > MAX_HOSTS:
        cause = f"a request's media may come from at most {MAX_HOSTS} hosts"
        raise InvalidRequest(cause, field="messages")
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            for host in sorted(hosts):
                await _check_host(host, settings)
    except TimeoutError:
        raise Unavailable("a media URL's host could not be looked up", retry_after_s=2) from None


def _urls(request: Request) -> Iterator[str]:
    """Yields the URLs of every part, whatever its `type`, since vLLM may go by its keys alone."""
    if request.audio:
        yield from _urls_in(request.audio.fields)
    contents = [message.get("content") for message in request.messages]
    for content in (*contents, request.parameters.get("content_parts")):
        for part in content if isinstance(content, list) else ():
            yield from _urls_in(part)


def _urls_in(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _urls_in(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _urls_in(each, key)
    elif isinstance(value, str):
        is_link = key == "data" and value[:4].lower() == "http"
        if is_link or key in _URL_KEYS or key.startswith(_VOICE_KEYS):
            yield value


def _host(url: str, settings: Media) -> str:
    """Returns the host that a backend would connect to for a URL, if it would to any."""
    if not url or url[:5].lower() == "data:":
        return ""
    if _PLAIN_URL.match(url) and len(url) <= MAX_URL_CHARACTERS:
        try:
            if host := (urlsplit(url).hostname or "").encode("idna").decode():
                return host
        except ValueError:
            pass
    elif _BASE64.fullmatch(url) or (settings.allow_files and url.startswith(("file:", "/"))):
        return ""
    cause = f"a media URL must be a `data:` URL, or an http or https one, and not {quote(url)}"
    raise InvalidRequest(cause, field="messages")


async def _check_host(host: str, settings: Media) -> None:
    if settings.allows(host):
        return
    addresses = [host]
    if not (is_private(host) or address_of(host)):
        addresses = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, _look_up, host)
    if any(is_private(each) and not settings.allows(each) for each in addresses):
        cause = (
            f"media may not be fetched from {quote(host)}, which is on a private network; send a "
            "`data:` URL, or have the operator add the host to `media.allowed_hosts`"
        )
        raise InvalidRequest(cause, field="messages")


def _look_up(host: str) -> list[str]:
    """Returns a name's addresses. With none, the backend decides: it may reach more than we can."""
    try:
        return [str(permit[4][0]) for permit in socket.getaddrinfo(host, None)]
    except OSError:
        return []
