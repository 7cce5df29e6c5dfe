"""Makes one blocking HTTP call inside the network, such as to a trainer or an exporter."""

from typing import NamedTuple
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, Request, UnknownHandler


class Response(NamedTuple):
    status: int
    body: bytes

    def text(self) -> str:
        """Returns the body of a 200, and raises `OSError` for any other status."""
        if self.status != 200:
            raise OSError(f"it answered with status {self.status}")
        return self.body.decode(errors="replace")


def fetch(
    url: str,
    timeout_s: float,
    max_bytes: int = 4 << 20,
    key: str | None = None,
    json: bytes | None = None,
) -> Response:
    """Sends a GET, or a POST of `json`, and reads at most `max_bytes` of the reply.

    It uses no proxy and follows no redirect, so the bearer `key` reaches only `url`.
    """
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if json is not None:
        headers["content-type"] = "application/json"
    opener = OpenerDirector()
    for handler in (HTTPHandler(), HTTPSHandler(), UnknownHandler()):
        opener.add_handler(handler)
    with opener.open(Request(url, json, headers), timeout=timeout_s) as reply:
        return Response(reply.status, reply.read(max_bytes))
