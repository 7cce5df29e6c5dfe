"""Refuses the requests that a web page has a browser send to a port that asks for no key."""

import re
from collections.abc import Collection

from laneway.core.errors import Forbidden, quote
from laneway.servers.http.exchange import Exchange

# The hosts that no stranger's DNS can answer for: addresses, and names that are reserved.
_LOCAL_HOST = re.compile(
    r"(\[[\da-f:.]+\]|\d+(\.\d+){0,3}|([\w.-]+\.)?localhost\.?|host\.(docker|containers)\.internal|)"
    r"(:\d*)?",
    re.ASCII,
)
_DEFAULT_PORT = re.compile(r":(80|443)$")


def refuse_other_sites(exchange: Exchange, origins: Collection[str]) -> None:
    """Raises `Forbidden` if a page whose origin is not among `origins` may have sent the request.

    Programs send neither `origin` nor `sec-fetch-site`, and a page can neither forge nor omit them.
    """
    if "*" in origins:
        return
    headers, peer = exchange.headers, exchange.peer
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    # A page can have its own name resolve to this machine (DNS rebinding), unless there is TLS.
    may_be_rebound = not (peer.has_tls or _LOCAL_HOST.fullmatch(host))
    if may_be_rebound and peer.is_local and not any(_is_at(each, host) for each in origins):
        raise Forbidden(
            f"this port listens on loopback, and does not answer for the host {quote(host)}; "
            "call it as localhost, or list that host's origin in `cors.origins`"
        )
    if origin in origins:
        return
    if site := headers.get("sec-fetch-site"):
        is_link = exchange.method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_own = site in ("same-origin", "none") or is_link
    else:
        is_own = origin is None or _is_at(origin, host)
    # A proxy's page has the proxy's port. One with this port's number has had its name rebound.
    if may_be_rebound and exchange.method != "GET" and host.endswith(f":{peer.server_port}"):
        is_own &= origin != f"http://{host}"
    if not is_own:
        page = f"the origin {quote(origin)}" if origin else "another origin"
        raise Forbidden(f"a page of {page} may call this port only if `cors.origins` lists it")


def _is_at(origin: str, host: str) -> bool:
    return bool(host) and origin.partition("://")[2] == _DEFAULT_PORT.sub("", host)
