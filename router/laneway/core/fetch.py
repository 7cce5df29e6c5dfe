"""Makes one blocking HTTP call inside the network, such as to a trainer or an exporter."""

from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener


class Response(NamedTuple):
    status: int
    body: bytes

    def text(self) -> str:
        """Returns the body of a 200, and raises `OSError` for any other status."""
        if self.status != 200:
            raise OSError(f"it answered with status {self.status}")
        return self.body.decode(errors="replace")


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None


def fetch(
    url: str,
    timeout_s: float,
    max_bytes: int = 4 << 20,
    key: str | None = None,
    json: bytes | None = None,
) -> Response:
    """Sends a GET, or a POST of `json`, and reads at most `max_bytes` of the reply.

    It uses no proxy. It follows a redirect only for a GET with no bearer `key`.
    """
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if json is not None:
        headers["content-type"] = "application/json"
    opener = build_opener(ProxyHandler({}), _NoRedirects if headers else HTTPRedirectHandler)
    try:
        reply = opener.open(Request(url, json, headers), timeout=timeout_s)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return Response(reply.status, reply.read(max_bytes))
