"""Makes one blocking HTTP call, such as to a trainer, an exporter or an issuer of tokens."""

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
    is_external: bool = False,
) -> Response:
    """Sends a GET, or a POST of `json`, and reads at most `max_bytes` of the reply.

    Only an external call goes through the environment's proxy. Only an internal GET with no bearer
    `key` follows a redirect.
    """
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if json is not None:
        headers["content-type"] = "application/json"
    redirects = _NoRedirects if headers or is_external else HTTPRedirectHandler
    opener = build_opener(ProxyHandler(None if is_external else {}), redirects)
    opener.addheaders = [("user-agent", "laneway")]  # Cloudflare refuses urllib's own by default.
    try:
        reply = opener.open(Request(url, json, headers), timeout=timeout_s)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return Response(reply.status, reply.read(max_bytes))
